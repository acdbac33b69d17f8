// The partitions in lanes, one for each backend, and the tensors that cross between them.

// As in the style sheet: a lane's height, the room above its blocks, and a block's height.
const [LANE, GUTTER, BLOCK] = [68, 22, 44];
const [GAP, NARROWEST, WIDEST] = [64, 128, 300];
const MOST_TO_SHOW_WHOLE = 24;

// An edge has the tensors that go from one partition to another. Null stands for the caller.
const edges = [];
{
  const writer = new Map(partitions.flatMap((p) => p.outputs.map((tensor) => [tensor.id, p])));
  const read = new Set(partitions.flatMap((p) => p.inputs.map((tensor) => tensor.id)));
  for (const partition of partitions) Object.assign(partition, { arriving: [], leaving: [] });
  const connect = (from, to, tensors) => {
    const edge = { from, to, tensors, nbytes: sum(tensors, (tensor) => tensor.nbytes) };
    edges.push(edge);
    from?.leaving.push(edge);
    to?.arriving.push(edge);
  };
  for (const partition of partitions) {
    for (const [from, tensors] of groups(partition.inputs, (t) => writer.get(t.id) ?? null)) {
      connect(from, partition, tensors);
    }
    const results = partition.outputs.filter((tensor) => !read.has(tensor.id));
    if (results.length) connect(partition, null, results);
  }
}
let selected = null;

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function drawFlow() {
  const room = ($("flow").clientWidth - GAP) / partitions.length - GAP;
  const width = Math.floor(Math.min(WIDEST, Math.max(NARROWEST, room)));
  const left = (partition) => GAP + partition.index * (width + GAP);
  const top = (partition) => backends.indexOf(partition.backend) * LANE + GUTTER;
  const end = GAP + partitions.length * (width + GAP);
  const largest = edges.reduce((most, edge) => Math.max(most, edge.nbytes), 1);
  const [paths, labels] = [[], []];
  const label = (x, y, text) => labels.push(svg("text", { x, y }, text));
  const bend = (x, y, toY) => `C${x + GAP / 2},${y} ${x + GAP / 2},${toY} ${x + GAP},${toY}`;

  for (const edge of edges) {
    const { from, to } = edge;
    const [x1, x2] = [from ? left(from) + width : 0, to ? left(to) : end];
    const [y1, y2] = [top(from ?? to) + BLOCK / 2, top(to ?? from) + BLOCK / 2];
    // An edge that skips partitions runs above the blocks of the lane that it ends in.
    const above = y2 - BLOCK / 2 - 5;
    edge.far = x2 - x1 > GAP;
    const route = edge.far
      ? `M${x1},${from ? y1 : above} ${bend(x1, from ? y1 : above, above)} H${x2 - GAP} ${bend(x2 - GAP, above, to ? y2 : above)}`
      : `M${x1},${y1} ${bend(x1, y1, y2)}`;
    const thickness = 1 + (edge.far ? 2 : 6) * Math.sqrt(edge.nbytes / largest);
    const about = edge.tensors.map((tensor) => `${tensor.type}: ${bytes(tensor.nbytes)}`);
    edge.path = svg("path", { d: route, "stroke-width": thickness, class: edge.far ? "far" : "" },
      svg("title", {}, about.join("\n")));
    paths.push(edge.path);
    if (!edge.far) label(x1 + GAP / 2, (y1 + y2) / 2 + (y1 === y2 ? -8 : 4), bytes(edge.nbytes));
  }

  const blocks = partitions.map((partition) => {
    const earlier = sum(partition.arriving.filter((edge) => edge.far), (edge) => edge.nbytes);
    if (earlier) label(left(partition) + width / 2, top(partition) - 10, `+ ${bytes(earlier)} from earlier`);
    const onclick = () => select(selected === partition ? null : partition);
    partition.block = element("button", { className: "block", onclick },
      element("span", {}, element("b", {}, shareOf(partition.nodes)), ` · ${count(partition.nodes.length, "node")}`),
      element("small", {}, `#${partition.index} `, commonestOps(partition.nodes).map((op) => op.text).join(", ")));
    const place = { left: `${left(partition)}px`, top: `${top(partition)}px`, width: `${width}px` };
    return coloured(partition.block, partition.backend, place);
  });
  const picture = svg("svg", { width: end, height: backends.length * LANE + 6 });
  fill(picture, [...paths, ...labels]);
  fill($("flow"), [picture, ...blocks]);

  // The strip shows them all, and marks those that are scrolled into view.
  const crowded = partitions.length > MOST_TO_SHOW_WHOLE;
  const marks = partitions.map((partition) => coloured(
    element("div", { title: `#${partition.index} ${partition.backend}`, onclick: () => reveal(partition) }),
    partition.backend,
    {
      flexGrow: 1 + (2 * partitions.length * weight(partition.nodes)) / (measure.total || 1),
      marginRight: crowded ? 0 : "2px",
    }));
  fill($("strip"), marks);
  $("strip").hidden = end <= $("flow").clientWidth;
  $("flow").onscroll = () => {
    const { scrollLeft, clientWidth } = $("flow");
    marks.forEach((mark, index) => {
      const x = left(partitions[index]) - scrollLeft;
      mark.classList.toggle("seen", x + width > 0 && x < clientWidth);
    });
  };
  $("flow").onscroll();
  select(selected);
}

function reveal(partition) {
  select(partition);
  $("flow").scrollLeft = partition.block.offsetLeft - ($("flow").clientWidth - partition.block.offsetWidth) / 2;
  $("partitions").scrollIntoView({ block: "nearest" });
}
const partitionLink = (partition) => link(`#${partition.index} ${partition.backend}`, () => reveal(partition));

function select(partition) {
  selected = partition;
  for (const each of partitions) each.block.ariaPressed = each === partition;
  for (const edge of edges) {
    edge.path.classList.toggle("lit", Boolean(partition) && [edge.from, edge.to].includes(partition));
  }
  $("detail").hidden = !partition;
  if (!partition) return;

  function list(title, items) {
    const made = element("ul", {});
    fill(made, items.map((parts) => element("li", {}, ...parts)));
    return element("div", {}, element("h3", {}, title), made);
  }
  const tensors = (some, side) => some.flatMap((edge) => edge.tensors.map((tensor) => [
    element("code", {}, tensor.type), ` ${bytes(tensor.nbytes)} `,
    edge[side] && `${side} `, edge[side] && partitionLink(edge[side]),
  ]));
  const time = timed && `, ${duration(partition.seconds)} in ${count(partition.calls, "call")}`;
  fill($("detail"), [
    element("p", {}, backendName(partition.backend),
      ` partition ${partition.index}: ${count(partition.nodes.length, "node")}`, time),
    ...partition.notes.map((note) => element("p", { className: "quiet" }, note)),
    list("Operators", commonestOps(partition.nodes).map((op) =>
      [op.text, element("small", {}, ` ${measure.show(weight(op.nodes))}`)])),
    list("Inputs", tensors(partition.arriving, "from")),
    list("Outputs", tensors(partition.leaving, "to")),
  ]);
}

fill($("lanes"), backends.map((name) => element("div", {}, backendName(name))));
$("partitions").hidden = !partitions.length;
// What a compiler or `verify` had to say, other than that all is well, is shown unasked.
selected = partitions.find((p) => p.notes.some((note) => !note.startsWith("verified"))) ?? null;
redraws.push(drawFlow);
addEventListener("resize", drawFlow);
