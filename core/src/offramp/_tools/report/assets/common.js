// The plan, the chosen measure, and the helpers that the other scripts share.

const $ = (id) => document.getElementById(id);
const plan = JSON.parse($("plan").textContent);
const partitions = plan.partitions;
const timed = "seconds" in plan;
// Each draws a part of the page, at first and when the measure changes.
const redraws = [];

partitions.forEach((partition, index) => {
  partition.index = index;
  for (const node of partition.nodes) node.partition = partition;
});
const variants = plan.variants;
const several = variants.length > 1;
for (const variant of variants) {
  variant.totals = {};
  variant.partitions = variant.partitions.map((index) => Object.assign(partitions[index], { variant }));
}
const nodes = partitions.flatMap((partition) => partition.nodes);
// A node that is split between backends is listed in each. Its work is where it counts most.
const nodeNamed = new Map([...nodes].sort((a, b) => a.flops - b.flops).map((n) => [n.name, n]));

// An engine's operations that serve no one node, such as layout changes. They have only a time.
const extras = [];
for (const node of nodes) node.seconds = 0;
for (const [index, type, name, seconds] of plan.times ?? []) {
  const partition = partitions[index];
  partition.estimated = type === null;
  if (name === null) {
    extras.push({ op: type, module: "", extra: true, seconds, partition });
  } else {
    const pieces = piecesOf(partition, name);
    for (const piece of pieces) piece.seconds += seconds / pieces.length;
  }
}

// The pieces of a decomposed node share its name.
function piecesOf(partition, name) {
  partition.named ??= groups(partition.nodes, (node) => node.name);
  return partition.named.get(name) ?? [nodeNamed.get(name)];
}

const sum = (items, size) => items.reduce((total, item) => total + size(item), 0);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const shortOp = (op) => op.replace(/^aten\./, "").replace(/\.[^.]*$/, "");

function groups(items, keyOf) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!found.has(key)) found.set(key, []);
    found.get(key).push(item);
  }
  return found;
}

function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[step]}`;
}
const bytes = (n) => scaled(n, ["B", "kB", "MB", "GB", "TB"]);
// With the digits that `print(profile)` gives.
function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds / 1e-3).toFixed(2)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

function percent(part, whole) {
  const share = (100 * part) / (whole || 1);
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && part < whole ? ">99.9%" : `${share.toFixed(1)}%`;
}

const measures = [
  timed && { name: "time", of: (node) => node.seconds, show: duration },
  {
    name: "compute",
    of: (node) => (node.extra ? 0 : Math.max(node.flops, 1)),
    show: (n) => scaled(n, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]),
  },
  { name: "nodes", of: (node) => (node.extra ? 0 : 1), show: (n) => count(n, "node") },
].filter(Boolean);
for (const each of measures) each.total = sum([...nodes, ...extras], each.of);
let measure = measures[0];
const byTime = () => measure.name === "time";
const weight = (some) => sum(some, measure.of);
const shareOf = (some) => percent(weight(some), measure.total);
// A partition's time is measured whole, and is a share of the call.
const partitionWeight = (partition) => (byTime() ? partition.seconds : weight(partition.nodes));
const partitionTotal = () => (byTime() ? plan.seconds : measure.total);
const partitionShare = (some) => percent(sum(some, partitionWeight), partitionTotal());

// Strings among the children become text nodes, so nothing from the model is parsed as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
const link = (text, onclick, key) => element("button", { className: "link", onclick, key }, text);
// A path that wraps after its dots and slashes.
function wrapping(path) {
  const made = element("span", {});
  for (const part of path.split(/(?<=[./])/)) made.append(part, element("wbr", {}));
  return made;
}
const quiet = (...children) => element("span", { className: "quiet" }, ...children);

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(child);
}

const builtIn = Object.keys(plan.builtIn);
const named = new Set([...plan.refusals, ...partitions].map((item) => item.backend));
const vendors = [...named].filter((name) => !builtIn.includes(name));
const backends = [...vendors, ...builtIn].filter((name) => Object.hasOwn(plan.backends, name));

function coloured(made, backend, style = {}) {
  const colour = builtIn.includes(backend) ? backend : `vendor${vendors.indexOf(backend) % 5}`;
  made.style.setProperty("--own", `var(--${colour})`);
  Object.assign(made.style, style);
  return made;
}
const backendName = (name) => coloured(element("span", { className: "backend" }, name), name);

function commonestOps(some) {
  return [...groups(some, (node) => shortOp(node.op))]
    .sort((a, b) => weight(b[1]) - weight(a[1]))
    .map(([op, same]) => ({ text: same.length > 1 ? `${op} ×${same.length}` : op, nodes: same }));
}
