// The module tree as rows of cells, each above the cells that it holds, and the ranked modules.

const ROW = 24;
const [THINNEST_CELL, LETTER] = [8, 7];
const RANKED = 8;

const newModule = (name, parent) => ({ name, parent, children: new Map(), nodes: [] });
const root = newModule("(model)", null);
for (const node of [...nodes, ...extras]) {
  let at = root;
  for (const name of node.module ? node.module.split(".") : []) {
    at.nodes.push(node);
    if (!at.children.has(name)) at.children.set(name, newModule(name, at));
    at = at.children.get(name);
  }
  at.nodes.push(node);
  node.leaf = { ...newModule(shortOp(node.op), at), nodes: [node], node };
  at.children.set(node, node.leaf);
}
// A module that holds only another shares its row.
(function join(module) {
  for (let only; module.children.size === 1 && !([only] = module.children.values(), only.node);) {
    module.name = module.parent || module.joined ? `${module.name}.${only.name}` : only.name;
    Object.assign(module, { children: only.children, joined: true });
  }
  for (const child of module.children.values()) join(Object.assign(child, { parent: module }));
})(root);

let zoomed = root;
const lineage = (module) => (module.parent ? [...lineage(module.parent), module] : [module]);
const counted = (some) => (byTime() ? some : some.filter((node) => !node.extra));

function describe(module) {
  const { node } = module;
  const path = lineage(module).filter((m) => !m.merged && (m.parent || m.joined)).map((m) => m.name).join(".");
  const owners = [...groups(counted(module.nodes), (each) => each.partition.backend)].map(([name, own]) =>
    `${name}: ${count(own.filter((each) => !each.extra).length, "node")}, ${shareOf(own)}`);
  const what = node
    ? [`${node.op} (${node.name ?? "the engine's own"})`, `#${node.partition.index} ${node.partition.backend}`, node.module, node.source]
    : [module.merged && `${module.children.size} small cells`, path || root.name];
  return [...what, measure.show(weight(module.nodes)), ...(node ? [shareOf([node])] : owners)].filter(Boolean);
}

// Divides `pixels` among a module's children by weight, but gives none less than the thinnest cell.
// If that would take over half the room, the smallest share a cell, which a click opens.
function divide(module, pixels) {
  const children = [...module.children.values()].filter((child) => byTime() || !child.node?.extra);
  const whole = weight(module.nodes);
  const ideal = children.map((child) => pixels * (whole ? weight(child.nodes) / whole : 1 / children.length));
  let cells;
  for (let least = 0; ; least = 2 * least || THINNEST_CELL) {
    let open = null;
    cells = [];
    children.forEach((child, i) => {
      const small = ideal[i] < least;
      const cell = (small && open) || { members: [], width: 0 };
      if (!cell.members.length) cells.push(cell);
      cell.members.push(child);
      cell.width += ideal[i];
      if (small) open = cell.width < least ? cell : null;
    });
    const thin = cells.filter((cell) => cell.width < THINNEST_CELL).length;
    if (cells.length <= 1 || Math.max(2 * thin, cells.length) * THINNEST_CELL <= pixels) break;
  }
  // From the thinnest up, each takes its share of the room that is left.
  let [room, wanted] = [pixels, pixels];
  for (const cell of [...cells].sort((a, b) => a.width - b.width)) {
    const width = Math.min(room, Math.max(THINNEST_CELL, (cell.width * room) / wanted || 0));
    [room, wanted, cell.width] = [room - width, wanted - cell.width, width];
  }
  return cells.map(({ members, width }) => [members.length === 1 ? members[0] : merged(members, module), width]);
}

const merged = (members, parent) => ({
  name: `+${members.length}`,
  parent,
  merged: true,
  measure,
  children: new Map(members.map((member) => [member, member])),
  nodes: members.flatMap((member) => member.nodes),
});

function cellOf(module, pixels) {
  const whole = weight(module.nodes);
  const fills = [...groups(counted(module.nodes), (node) => node.partition.backend)]
    .sort((a, b) => backends.indexOf(a[0]) - backends.indexOf(b[0]))
    .map(([name, own]) => coloured(element("i", {}), name, { flexGrow: 1 + (1e4 * weight(own)) / (whole || 1) }));
  const letters = pixels / LETTER - 1;
  const figure = letters > module.name.length + 8 && ` · ${shareOf(module.nodes)}`;
  const className = module.merged ? "cell merged" : "cell";
  const cell = element("button", { className, ariaLabel: module.name, key: module }, ...fills,
    letters >= Math.min(module.name.length + 0.5, 4) && element("span", {}, module.name, figure));
  cell.onmouseenter = () => (cell.title = describe(module).join("\n"));
  cell.onfocus = () => fill($("cell-status"), [describe(module).join(" · ")]);
  cell.onclick = () => {
    if (module.node) reveal(module.node.partition);
    else zoom(module === zoomed ? module.parent ?? root : module);
  };
  return cell;
}

function drawTree() {
  const pixels = $("tree").clientWidth || 1;
  const cells = [];
  let rows = 0;
  (function draw(module, left, width, row) {
    const cell = cellOf(module, width);
    Object.assign(cell.style, { left: `${(100 * left) / pixels}%`, width: `${(100 * width) / pixels}%`, top: `${row * ROW}px` });
    cells.push(cell);
    rows = Math.max(rows, row + 1);
    if (module.merged && row) return;
    for (const [child, own] of divide(module, width)) {
      draw(child, left, own, row + 1);
      left += own;
    }
  })(zoomed, 0, pixels, 0);

  fill($("tree"), cells);
  $("tree").style.height = `${rows * ROW}px`;
  $("crumbs").hidden = zoomed === root;
  fill($("crumbs"), lineage(zoomed).flatMap((module) =>
    (module === zoomed ? [module.name] : [link(module.name, () => zoom(module)), " › "])));
  const silent = new Set(partitions.filter((p) => p.estimated).map((p) => p.backend));
  fill($("modules-hint"), [
    byTime() ? `sized by the ${duration(measure.total)} spent in operators` : `sized by ${measure.name}`,
    "; click one to zoom in",
    byTime() && silent.size && `. No operator times from ${[...silent].join(", ")}: times there are estimated by compute`,
  ]);
}

function zoom(module) {
  keepingFocus(() => {
    zoomed = module;
    drawTree();
  });
  focusOn($("tree").firstChild);
}

let rankedShown = RANKED;
function drawRanking() {
  const own = groups(counted([...nodes, ...extras]), (node) => node.module);
  const ranked = byTime() ? plan.modules : [...own].map(([name, some]) => [name, weight(some)]).sort((a, b) => b[1] - a[1]);
  fill($("ranking-title"), [byTime() ? "Slowest modules " : "Largest modules ",
    element("small", {}, "by their own operators, without their submodules")]);
  fill($("ranking"), ranked.slice(0, rankedShown).map(([name, amount]) => {
    const some = own.get(name);
    const bar = element("span", { className: "stack" }, ...[...groups(some, (node) => node.partition.backend)].map(
      ([backend, part]) => coloured(element("i", { title: backend }), backend, { flexGrow: 1 + (1e4 * weight(part)) / (amount || 1) })));
    bar.style.width = `${(100 * amount) / (ranked[0][1] || 1)}%`;
    const show = () => jump(() => {
      zoomed = some[0].leaf.parent;
      drawTree();
    }, () => $("tree").firstChild);
    return element("li", {}, link(wrapping(name || "(the model itself)"), show, `module ${name}`),
      element("span", {}, measure.show(amount)), element("b", {}, percent(amount, measure.total)),
      element("span", { className: "bar" }, bar));
  }));
  const more = () => {
    const first = rankedShown;
    rankedShown += 4 * RANKED;
    keepingFocus(drawRanking);
    focusOn(buttonsIn($("ranking"))[first]);
  };
  fill($("ranking-more"), [ranked.length > rankedShown && link(count(ranked.length - rankedShown, "more module"), more, "more")]);
}

$("modules").hidden = !nodes.length;
redraws.push(() => {
  // Which cells are merged depends on the measure.
  if (zoomed.merged && zoomed.measure !== measure) zoomed = lineage(zoomed).findLast((module) => !module.merged);
  fill($("cell-status"), []);
  drawTree();
}, drawRanking);
