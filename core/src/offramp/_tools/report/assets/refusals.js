// The refusals, and the reasons for nodes on `host`. Those of one line, op and reason share a row.

const PAGE = 25;
const MOST_LINKS = 24;

const explained = [
  ...plan.refusals.map((refusal) => ({ ...refusal, node: nodeNamed.get(refusal.node) })),
  ...[...groups(plan.host, ({ partition, node }) => `${partition} ${node}`).values()].flatMap(
    ([{ partition, node: name, reason }]) =>
      piecesOf(partitions[partition], name).map((node) => ({ backend: "host", reason, node, byDesign: true }))),
];
// So that "x6" finds "×6", and "us" finds "µs".
const searchable = (text) => text.toLowerCase().replaceAll("×", "x").replace(/[µμ]/g, "u");
for (const item of explained) {
  const { op, name, module, source, partition } = item.node;
  item.text = searchable([item.backend, item.reason, op, name, module, source, `#${partition.index}`, partition.backend].join("\n"));
}
const rowKey = ({ backend, reason, node }) => JSON.stringify([backend, reason, node.op, node.source]);
const alike = [...groups(explained, rowKey).values()];

// A cheap node can be costly for the cuts that it makes. Each node is charged an equal part of the
// bytes that enter and leave the partition where it ends up.
const refusedIn = groups(new Set(explained.map(({ node }) => node)), (node) => node.partition);
const crossingBytes = new Map([...refusedIn].map(([partition, some]) =>
  [partition, sum([...partition.inputs, ...partition.outputs], (t) => t.nbytes) / some.length]));

const rankings = {
  cost: (a, b) => b.cost - a.cost || b.crossing - a.crossing,
  crossing: (a, b) => b.crossing - a.crossing || b.cost - a.cost,
};
let ranking = "cost";
let shown = PAGE;

function summed(same) {
  const refused = [...new Set(same.map(({ node }) => node))].sort((a, b) => measure.of(b) - measure.of(a));
  const crossing = sum(refused, (node) => crossingBytes.get(node.partition));
  return { ...same[0], key: rowKey(same[0]), refused, cost: weight(refused), crossing };
}

function modulesOf(some, key) {
  const name = (node) => node.module || node.name;
  if (some.length === 1) return wrapping(name(some[0]));
  const details = element("details", {}, element("summary", { key }, wrapping(name(some[0])), quiet(` and ${some.length - 1} more`)));
  details.addEventListener("toggle", () => {
    for (const node of some) details.append(element("div", {}, wrapping(name(node)), " ", partitionLink(node.partition, key)));
  }, { once: true });
  return details;
}

// Such as "in #2 torch", or "in 3 torch partitions #2 #4 #6".
function partitionsOf(some, key) {
  const homes = [...new Set(some.map((node) => node.partition))].sort((a, b) => a.index - b.index);
  return [...groups(homes, (partition) => partition.backend)].map(([backend, own]) => (own.length === 1
    ? element("small", {}, "in ", partitionLink(own[0], key))
    : element("small", {}, `in ${own.length} ${backend} partitions `, abridged(element("span", {}), own, MOST_LINKS,
      (partition) => element("span", {}, partitionLink(partition, key, `#${partition.index}`), " ")))));
}

function refusalRow({ backend, reason, kind, byDesign, key, refused, cost, crossing }) {
  const [first] = refused;
  const cell = (className, ...children) => element("td", { className }, ...children);
  return element("tr", {},
    cell("cost", element("b", {}, percent(cost, measure.total)), " ", element("small", {}, measure.show(cost))),
    cell("crossing", bytes(crossing), quiet(" crossing")),
    cell("op", element("span", { title: first.op }, shortOp(first.op) + (refused.length > 1 ? ` ×${refused.length}` : "")),
      ...partitionsOf(refused, key).flatMap((part) => [" ", part])),
    cell("why", backendName(backend), quiet(byDesign ? " took it: " : kind === "placed" ? " was not asked: " : " refused: "), reason),
    cell("where", modulesOf(refused, key), element("code", { className: "quiet" }, wrapping(first.source))));
}

// The search reads the row itself, so it knows every word that the row shows.
const wordsOf = (part) => part.data ?? [...part.childNodes].map(wordsOf).join(part.tagName === "TR" || part.tagName === "TD" ? " " : "");
function matching(same, wanted) {
  if (!wanted.length) return same;
  const has = (text) => wanted.every((word) => text.includes(word));
  const own = same.filter(({ text }) => has(text));
  if (own.length) return own;
  same.texts ??= {};
  same.texts[measure.name] ??= [searchable(wordsOf(refusalRow(summed(same)))), ...same.map(({ text }) => text)].join("\n");
  return has(same.texts[measure.name]) ? same : [];
}

const sortButtons = Object.entries({
  cost: "Of the whole model's",
  crossing: "These nodes' part of the bytes that enter and leave their partitions",
}).map(([key, title]) => element("button", {
  key,
  title,
  onclick: () => {
    ranking = key;
    drawRefusals();
  },
}));
fill($("columns"), [
  ...sortButtons.map((button) => element("th", { className: button.key }, button)),
  ...Object.entries({ op: "Operator", why: "Reason", where: "Module and source" }).map(([className, text]) =>
    element("th", { className }, text)),
]);

function drawRefusals() {
  const wanted = searchable($("search").value).split(/\s+/).filter(Boolean);
  const found = alike.map((same) => matching(same, wanted)).filter((same) => same.length);
  const rows = found.map(summed).sort(rankings[ranking]);
  const more = () => {
    const first = shown;
    shown += 4 * PAGE;
    drawRefusals();
    focusOn($("rows").children[first].querySelector("button"));
  };
  fill($("rows"), [
    ...rows.slice(0, shown).map(refusalRow),
    rows.length > shown && element("tr", {}, element("td", { colSpan: 5, className: "more" },
      link(count(rows.length - shown, "more row"), more, "more"))),
  ]);

  for (const button of sortButtons) {
    fill(button, [button.key === "cost" ? `Share of ${measure.name}` : "Crossing"]);
    button.parentNode.ariaSort = button.key === ranking ? "descending" : null;
  }
  $("columns").hidden = !rows.length;
  const tally = (byDesign, all, noun) => {
    const some = found.flat().filter((item) => Boolean(item.byDesign) === byDesign).length;
    return (some < all.length ? `${some.toLocaleString("en")} of ` : "") + count(all.length, noun);
  };
  fill($("refusal-count"), [
    plan.refusals.length ? tally(false, plan.refusals, "refusal") : "none",
    plan.host.length && `; ${tally(true, plan.host, "node")} on host by design`,
  ]);
}

$("search").hidden = !explained.length;
$("search").oninput = drawRefusals;
redraws.push(drawRefusals);
