// The partitions section: the diagram, the strip above it, and the selected partition's details.

const MOST_TO_SHOW_WHOLE = 24;
const MOST_LISTED = 8;
// As in the style sheet.
const narrow = matchMedia("(max-width: 700px)");

// What a compiler or `verify` had to say, other than that all is well, is shown unasked.
let selected = partitions.find((p) => p.notes.some((note) => !note.startsWith("verified"))) ?? null;

// Control flow has the last lane, since what is inside it may be any backend's.
const lanes = backends.filter((name) => mains[0].steps.some((step) => step.backend === name));
fill($("lanes"), [...lanes.map(backendName), plan.flow && quiet("control flow")].map((name) => name && element("div", {}, name)));
// Several variants lie one above another, each in a single row.
$("lanes").hidden = several;
const laneOf = (step) => (step.kind ? lanes.length : lanes.indexOf(step.backend));

function drawFlow() {
  const flow = $("flow");
  const { scrollLeft, scrollTop } = flow;
  const room = (flow.clientWidth - GAP) / Math.max(...variants.map((each) => each.partitions.length)) - GAP;
  const width = Math.floor(Math.min(WIDEST, Math.max(NARROWEST, room)));
  fill(flow, mains.flatMap((main) => {
    const view = element("div", { className: "main" });
    return [
      several && element("h3", {}, main.name),
      narrow.matches ? listBody(main, view) : drawBody(main, view, width, several ? undefined : laneOf).view,
    ];
  }));
  flow.scrollTo(scrollLeft, scrollTop);

  // The strip shows them all, and marks those that are scrolled into view.
  const crowded = partitions.length > MOST_TO_SHOW_WHOLE;
  const marks = partitions.map((partition) => coloured(
    element("div", { title: `#${partition.index} ${partition.backend}`, onclick: () => reveal(partition) }),
    partition.backend,
    {
      flexGrow: 1 + (2 * partitions.length * partitionWeight(partition)) / (partitionTotal() || 1),
      marginRight: crowded ? 0 : "2px",
    }));
  fill($("strip"), marks);
  $("strip").hidden = flow.scrollWidth <= flow.clientWidth && flow.scrollHeight <= flow.clientHeight;
  flow.onscroll = () => {
    const port = flow.getBoundingClientRect();
    const seen = partitions.map(({ block }) => block.getBoundingClientRect()).map((box) =>
      box.right > port.left && box.left < port.right && box.bottom > port.top && box.top < port.bottom);
    marks.forEach((mark, index) => mark.classList.toggle("seen", seen[index]));
  };
  flow.onscroll();
  fill($("partitions-hint"), [
    "in the order they run, with the bytes that cross between them",
    several && !byTime() && ". Shares are of each method or variant",
    plan.flow && !byTime() && ". Shares count every branch, and a loop's body once",
  ]);
  select(selected);
}

function reveal(partition) {
  jump(() => {
    select(partition);
    const [box, port] = [partition.block, $("flow")].map((each) => each.getBoundingClientRect());
    $("flow").scrollBy((box.left + box.right - port.left - port.right) / 2, (box.top + box.bottom - port.top - port.bottom) / 2);
    $("partitions").scrollIntoView({ block: "nearest" });
  }, () => partition.block);
}
function partitionLink(partition, key, text = `#${partition.index} ${partition.backend}`) {
  return link(text, () => reveal(partition), `${key} #${partition.index}`);
}

// The first few items, and a link that shows the rest and takes the focus to them.
function abridged(parent, items, most, draw) {
  const shown = items.length > most + 1 ? most : items.length;
  for (const item of items.slice(0, shown)) parent.append(draw(item));
  if (shown === items.length) return parent;
  const tag = parent.firstChild.tagName;
  const more = element(tag, {}, link(`${items.length - shown} more`, () => {
    const [first, ...rest] = items.slice(shown).map(draw);
    keepingFocus(() => {
      more.replaceWith(first);
      for (const item of rest) parent.append(item);
    });
    focusOn(first.querySelector("button") ?? Object.assign(first, { tabIndex: -1 }));
  }));
  parent.append(more);
  return parent;
}

function select(partition) {
  selected = partition;
  for (const each of partitions) each.block.ariaPressed = each === partition;
  for (const edge of edges) {
    edge.path?.classList.toggle("lit", Boolean(partition) && [edge.from, edge.to].includes(partition));
  }
  $("detail").hidden = !partition;
  if (!partition) return fill($("detail"), []);

  const list = (title, items) => items.length && element("div", {}, element("h3", {}, title),
    abridged(element("ul", {}), items, MOST_LISTED, (parts) => element("li", {}, ...parts)));
  const place = (step, side) => {
    if (step && !step.kind) return partitionLink(step, side);
    return `the ${(step ?? partition.body.parent)?.kind ?? "caller"}`;
  };
  const tensors = (some, side) => some.flatMap((edge) => edge.tensors.map((tensor) => [
    element("code", {}, tensor.type), ` ${bytes(tensor.nbytes)} ${side} `, place(edge[side], side),
  ]));
  const reasons = groups(explained.filter(({ node }) => node.partition === partition),
    ({ backend, reason }) => `${backend}: ${reason}`);
  const inside = nesting(partition).join(" › ");
  fill($("detail"), [
    element("p", {}, backendName(partition.backend),
      ` partition ${partition.index}${several ? ` of ${partition.variant.label}` : ""}: ${count(partition.nodes.length, "node")}`,
      timed && `, ${duration(partition.seconds)} in ${count(partition.calls, "call")}`,
      inside && `, inside ${inside}`),
    ...partition.notes.map((note) => element("p", { className: "quiet" }, note)),
    list("Operators", commonestOps(partition.nodes).map((op) =>
      [op.text, element("small", {}, ` ${measure.show(weight(op.nodes))}`)])),
    list("Why here", [...reasons].map(([text, same]) => [text, element("small", {}, ` ${count(same.length, "node")}`)])),
    list("Inputs", tensors(partition.arriving, "from")),
    list("Outputs", tensors(partition.leaving, "to")),
  ]);
}

$("partitions").hidden = !mains.some((main) => main.steps.length);
redraws.push(drawFlow);
