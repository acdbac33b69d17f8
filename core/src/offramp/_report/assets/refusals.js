// The refusals. Those of one line of source, op and reason share a row.

const PAGE = 25;

const refusals = plan.refusals.map((refusal) => {
  const node = nodeNamed.get(refusal.node);
  const words = [refusal.backend, refusal.reason, node.op, node.name, node.module, node.source];
  return { ...refusal, node, text: words.join("\n").toLowerCase() };
});

// A cheap node can be costly for the cuts that it makes. Each refused node is charged an equal part
// of the bytes that enter and leave the partition where it ends up.
const refusedIn = groups(new Set(refusals.map((refusal) => refusal.node)), (node) => node.partition);
const crossingBytes = new Map([...refusedIn].map(([partition, some]) =>
  [partition, sum([...partition.inputs, ...partition.outputs], (t) => t.nbytes) / some.length]));

const rankings = {
  cost: (a, b) => b.cost - a.cost || b.crossing - a.crossing,
  crossing: (a, b) => b.crossing - a.crossing || b.cost - a.cost,
};
let ranking = "cost";
let shown = PAGE;

function where(some) {
  const name = (node) => node.module || node.name;
  if (some.length === 1) return name(some[0]);
  const details = element("details", {},
    element("summary", {}, name(some[0]), element("span", { className: "quiet" }, ` and ${some.length - 1} more`)));
  details.addEventListener("toggle", () => {
    for (const node of some) details.append(element("div", {}, `${name(node)} `, partitionLink(node.partition)));
  }, { once: true });
  return details;
}

function refusalRow({ backend, reason, refused, cost, crossing }) {
  const [first] = refused;
  const cell = (...children) => element("td", {}, ...children);
  const prose = (...children) => element("td", { className: "prose" }, ...children);
  return element("tr", {},
    cell(element("b", {}, percent(cost, measure.total)), element("small", {}, measure.show(cost))),
    cell(bytes(crossing)),
    cell(element("span", { title: first.op }, shortOp(first.op), refused.length > 1 && ` ×${refused.length}`),
      element("small", {}, "in ", partitionLink(first.partition))),
    prose(backendName(backend), " ", reason),
    prose(where(refused), element("code", { className: "quiet" }, first.source)));
}

function drawRefusals() {
  const wanted = $("search").value.toLowerCase().split(/\s+/);
  const found = refusals.filter(({ text }) => wanted.every((word) => text.includes(word)));
  const keyOf = ({ backend, reason, node }) => JSON.stringify([backend, reason, node.op, node.source]);
  const rows = [...groups(found, keyOf).values()].map((same) => {
    const refused = [...new Set(same.map(({ node }) => node))].sort((a, b) => measure.of(b) - measure.of(a));
    const crossing = sum(refused, (node) => crossingBytes.get(node.partition));
    return { ...same[0], refused, cost: weight(refused), crossing };
  }).sort(rankings[ranking]);

  const more = () => {
    shown += 4 * PAGE;
    drawRefusals();
  };
  fill($("rows"), [
    ...rows.slice(0, shown).map(refusalRow),
    rows.length > shown && element("tr", {}, element("td", { colSpan: 5 },
      link(`${count(rows.length - shown, "more row")}`, more))),
  ]);
  const heading = (text, key, title) => {
    const onclick = () => {
      ranking = key;
      drawRefusals();
    };
    return element("th", { title, ariaSort: ranking === key ? "descending" : null }, element("button", { onclick }, text));
  };
  fill($("columns"), rows.length ? [
    heading(`Share of ${measure.name}`, "cost", "Of the whole model's"),
    heading("Crossing", "crossing", "These nodes' part of the bytes that enter and leave their partitions"),
    ...["Operator", "Refused by, and why", "Module and source"].map((text) => element("th", {}, text)),
  ] : []);
  const some = found.length < refusals.length ? `${found.length.toLocaleString("en")} of ` : "";
  fill($("refusal-count"), [refusals.length ? `${some}${count(refusals.length, "refusal")}, costliest first` : "none"]);
}

$("search").hidden = !refusals.length;
$("search").oninput = drawRefusals;
redraws.push(drawRefusals);
