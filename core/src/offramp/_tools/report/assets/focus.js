// Keyboard focus. Each toolbar is one Tab stop, and the arrow keys move within it.

const toolbars = [...document.querySelectorAll('[role="toolbar"]')];
const buttonsIn = (parent) => [...parent.querySelectorAll("button, summary")];

function setTabStop(toolbar, wanted) {
  const buttons = buttonsIn(toolbar);
  const stop = wanted ?? buttons.find((button) => button.key && button.key === toolbar.key) ??
    buttons.find((button) => button.ariaPressed === "true") ?? buttons[0];
  for (const button of buttons) button.tabIndex = button === stop ? 0 : -1;
}

function focusOn(target, options) {
  const toolbar = target?.closest('[role="toolbar"]');
  if (toolbar) setTabStop(toolbar, target);
  target?.focus(options);
}

// Runs `draw`, which may replace the focused button. The new one with the same `key` takes its place.
function keepingFocus(draw) {
  const before = document.activeElement;
  const area = before?.closest('[role="toolbar"], section');
  const position = area && buttonsIn(area).indexOf(before);
  draw();
  for (const toolbar of toolbars) setTabStop(toolbar);
  if (!area) return;
  const buttons = buttonsIn(area);
  const after = before.isConnected ? before : buttons.find((button) => button.key && button.key === before.key);
  focusOn(after ?? buttons[Math.min(position, buttons.length - 1)], { preventScroll: true });
}
const redraw = () => keepingFocus(() => redraws.forEach((draw) => draw()));

// Follows a link to another part of the page. Escape goes back to the link.
let cameFrom = null;
function jump(draw, target) {
  const from = document.activeElement;
  cameFrom = { from, area: from?.closest("section") };
  keepingFocus(draw);
  focusOn(target());
}

for (const toolbar of toolbars) {
  toolbar.addEventListener("focusin", ({ target }) => {
    toolbar.key = target.key;
    if (target.tagName === "BUTTON") setTabStop(toolbar, target);
  });
  toolbar.addEventListener("keydown", (event) => {
    const buttons = buttonsIn(toolbar);
    const at = buttons.indexOf(event.target);
    const [next, previous] = [at + 1, at - 1];
    const to = { ArrowRight: next, ArrowDown: next, ArrowLeft: previous, ArrowUp: previous, Home: 0, End: buttons.length - 1 };
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(to, event.key)) return;
    event.preventDefault();
    focusOn(buttons[to[event.key]]);
  });
}

addEventListener("keydown", (event) => {
  if (event.target === $("search") || event.ctrlKey || event.metaKey) return;
  if (event.key === "/" && !$("search").hidden) {
    event.preventDefault();
    $("search").focus();
  } else if (event.key === "Escape" && cameFrom?.area) {
    const { from, area } = cameFrom;
    focusOn(from.isConnected ? from : buttonsIn(area).find((button) => button.key && button.key === from.key));
    cameFrom = null;
  }
});

// A phone also reports a resize when its address bar or keyboard moves.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  redraw();
});
