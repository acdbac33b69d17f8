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
const nodes = partitions.flatMap((partition) => partition.nodes);
// A node that is split between backends is listed in each. Its work is where it counts most.
const nodeNamed = new Map([...nodes].sort((a, b) => a.flops - b.flops).map((n) => [n.name, n]));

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
const duration = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]);

function percent(part, whole) {
  const share = (100 * part) / (whole || 1);
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && part < whole ? ">99.9%" : `${share.toFixed(1)}%`;
}

const measures = [
  timed && { name: "time", of: (node) => node.seconds, show: duration },
  {
    name: "compute",
    of: (node) => Math.max(node.flops, 1),
    show: (n) => scaled(n, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]),
  },
  { name: "nodes", of: () => 1, show: (n) => count(n, "node") },
].filter(Boolean);
for (const each of measures) each.total = sum(nodes, each.of);
let measure = measures[0];
const weight = (some) => sum(some, measure.of);
const shareOf = (some) => percent(weight(some), measure.total);

// Strings among the children become text nodes, so nothing from the model is parsed as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
const link = (text, onclick) => element("button", { className: "link", onclick }, text);

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(child);
}

const builtIn = ["host", "torch"];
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
