// The module tree as rows of cells. Each is as wide as its share, above the cells that it holds.

const ROW = 24;
const [THINNEST_CELL, LETTER] = [4, 7];

const newModule = (name, parent) => ({ name, parent, children: new Map(), nodes: [] });
const root = newModule("(model)", null);
for (const node of nodes) {
  let at = root;
  for (const name of node.module ? node.module.split(".") : []) {
    at.nodes.push(node);
    if (!at.children.has(name)) at.children.set(name, newModule(name, at));
    at = at.children.get(name);
  }
  at.nodes.push(node);
  at.children.set(node, { ...newModule(shortOp(node.op), at), nodes: [node], node });
}
// A module that holds only another shares its row.
(function join(module) {
  for (let only; module.children.size === 1 && !([only] = module.children.values(), only.node);) {
    module.name = module.parent || module.joined ? `${module.name}.${only.name}` : only.name;
    Object.assign(module, { children: only.children, joined: true });
  }
  for (const child of module.children.values()) join(Object.assign(child, { parent: module }));
})(root);

let focused = root;
const lineage = (module) => (module.parent ? [...lineage(module.parent), module] : [module]);

function describe(module) {
  const { node } = module;
  const path = lineage(module).filter((m) => m.parent || m.joined).map((m) => m.name).join(".");
  const owners = [...groups(module.nodes, (each) => each.partition.backend)].map(([name, own]) =>
    `${name}: ${count(own.length, "node")}, ${shareOf(own)} of the ${measure.name}`);
  return [
    node ? `${node.op} (${node.name}) in partition ${node.partition.index}` : path || module.name,
    node?.module, node?.source, measure.show(weight(module.nodes)), ...owners,
  ].filter(Boolean).join("\n");
}

function drawTree() {
  const pixels = $("tree").clientWidth;
  const whole = weight(focused.nodes) || 1;
  const cells = [];
  let rows = 0;

  (function draw(module, start, row) {
    const size = weight(module.nodes);
    const share = module === focused ? 1 : size / whole;
    if (share * pixels < THINNEST_CELL) return share;
    const fills = [...groups(module.nodes, (node) => node.partition.backend)]
      .sort((a, b) => backends.indexOf(a[0]) - backends.indexOf(b[0]))
      .map(([name, own]) => coloured(element("i", {}), name, { flexGrow: 1 + (1e4 * weight(own)) / (size || 1) }));
    const letters = (share * pixels) / LETTER - 1;
    const figure = letters > module.name.length + 8 && ` · ${shareOf(module.nodes)}`;
    const cell = element("button", { className: "cell", ariaLabel: module.name }, ...fills,
      letters >= Math.min(module.name.length, 4) && element("span", {}, module.name, figure));
    cell.onmouseenter = () => (cell.title = describe(module));
    cell.onclick = () => (module.node ? reveal(module.node.partition) : zoom(module === focused ? module.parent ?? root : module));
    Object.assign(cell.style, { left: `${100 * start}%`, width: `${100 * share}%`, top: `${row * ROW}px` });
    cells.push(cell);
    rows = Math.max(rows, row + 1);
    for (const child of module.children.values()) start += draw(child, start, row + 1);
    return share;
  })(focused, 0, 0);

  fill($("tree"), cells);
  $("tree").style.height = `${rows * ROW}px`;
  $("crumbs").hidden = focused === root;
  fill($("crumbs"), lineage(focused).flatMap((module) =>
    (module === focused ? [module.name] : [link(module.name, () => zoom(module)), " › "])));
  const silent = new Set(partitions.filter((p) => p.estimated && p.calls).map((p) => p.backend));
  fill($("modules-hint"), [
    `sized by ${measure.name}; click one to zoom in`,
    measure.name === "time" && silent.size &&
      `. With no operator times from ${[...silent].join(", ")}, time there is shared out by compute`,
  ]);
}

function zoom(module) {
  focused = module;
  drawTree();
}

$("modules").hidden = !nodes.length;
redraws.push(drawTree);
addEventListener("resize", drawTree);
