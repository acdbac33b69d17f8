// Draws a body: left to right with its edges, or as a list on a narrow screen.

// As in the style sheet: the room above a block, a block's height, and the height of a frame's title.
const [GUTTER, BLOCK, TITLE] = [24, 44, 26];
const LANE = GUTTER + BLOCK;
const [GAP, NARROWEST, WIDEST] = [64, 160, 300];
// Inside a frame: the room beside the bodies, between them, and below them.
const [FORK, BETWEEN, BELOW] = [28, 22, 10];

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) made.append(child);
  return made;
}
function placed(made, box) {
  for (const [name, pixels] of Object.entries(box)) made.style[name] = `${pixels}px`;
  return made;
}
const curve = (x, y, toX, toY) => `C${(x + toX) / 2},${y} ${(x + toX) / 2},${toY} ${toX},${toY}`;
const largestEdge = edges.reduce((most, edge) => Math.max(most, edge.nbytes), 1);
// A saved program does not know the example size of every dynamic tensor.
const size = (nbytes) => (nbytes ? bytes(nbytes) : "");

function blockOf(partition) {
  const onclick = () => keepingFocus(() => select(selected === partition ? null : partition));
  const idle = timed && !partition.calls && (byTime() || partition.variant.partitions.some((p) => p.calls));
  const calls = timed && partition.calls > 1 && `${count(partition.calls, "call")} · `;
  const share = several && !byTime()
    ? percent(partitionWeight(partition), partition.variant.totals[measure.name] ??= sum(partition.variant.partitions, partitionWeight))
    : partitionShare([partition]);
  partition.block = element("button", { className: idle ? "block idle" : "block", onclick, key: partition },
    element("span", {}, element("b", {}, idle ? "not run" : share),
      ` · #${partition.index} ${partition.backend}`),
    element("small", {}, calls, commonestOps(partition.nodes).map((op) => op.text).join(", ")));
  return coloured(partition.block, partition.backend);
}

const frameOf = ({ kind }) => element("div", { className: `frame ${kind === "cond" ? "choice" : "loop"}`, role: "group", ariaLabel: kind },
  element("p", { className: "title" }, element("b", {}, kind), ` ${CONTROLS[kind]}`));
const bodyOf = (body) => element("div", { className: "body", role: "group", ariaLabel: body.name },
  element("p", { className: "name" }, body.name),
  !body.steps.length && element("p", { className: "nothing" }, "no operators"));

// Each of the next two gives a view, its size, and the height at which edges meet it.

// The branches of a cond lie one above another. A loop's bodies lie in a row, with an arrow back.
function drawControl(control, blockWidth) {
  const view = frameOf(control);
  const bodies = control.bodies.map((body) => drawBody(body, bodyOf(body), blockWidth));
  const marks = [];
  const line = (d) => marks.push(svg("path", { d, class: "control" }));
  let [width, height, middle] = [FORK, TITLE, 0];
  if (control.kind === "cond") {
    const inner = Math.max(...bodies.map((body) => body.width));
    width = inner + 2 * FORK;
    middle = TITLE + bodies[0].height + BETWEEN / 2;
    for (const body of bodies) {
      const y = height + body.middle;
      placed(body.view, { left: FORK, top: height, width: inner });
      line(`M0,${middle} ${curve(0, middle, FORK, y)}`);
      line(`M${FORK + body.width},${y} H${FORK + inner} ${curve(FORK + inner, y, width, middle)}`);
      height += body.height + BETWEEN;
    }
    marks.push(svg("text", { x: width / 2, y: middle + 4, class: "or" }, "or"));
    height += BELOW - BETWEEN;
  } else {
    middle = TITLE + Math.max(...bodies.map((body) => body.middle));
    for (const body of bodies) {
      placed(body.view, { left: width, top: middle - body.middle });
      line(`M${width - FORK},${middle} h${FORK}`);
      width += body.width + FORK;
      height = Math.max(height, middle - body.middle + body.height);
    }
    const [from, to, under] = [width - FORK / 2, FORK / 2, height + BETWEEN / 2 + 2];
    line(`M${width - FORK},${middle} H${width}`);
    marks.push(svg("path", {
      class: "control back",
      d: `M${from},${middle} V${under - 8} q0,8 -8,8 H${to + 8} q-8,0 -8,-8 V${middle + 2} m-4,8 l4,-8 l4,8`,
    }), svg("text", { x: width / 2, y: under + 4 }, "repeat"));
    height += BETWEEN + BELOW - 4;
  }
  view.append(...bodies.map((body) => body.view), svg("svg", { width, height }, marks));
  return { view: placed(view, { width, height }), width, height, middle };
}

// `laneOf` gives each step's lane. Without it the steps lie in one row.
function drawBody(body, view, blockWidth, laneOf = () => 0) {
  const boxes = new Map(body.steps.map((step) => [step, step.kind
    ? drawControl(step, blockWidth)
    : { view: placed(blockOf(step), { width: blockWidth }), width: blockWidth, height: BLOCK, middle: BLOCK / 2 }]));
  let [end, height] = [GAP, LANE];
  const tops = [];
  for (const [lane, steps] of groups(body.steps, laneOf)) {
    const middle = steps.reduce((most, step) => Math.max(most, boxes.get(step).middle), 0);
    tops[lane] = lane * LANE + GUTTER;
    for (const step of steps) boxes.get(step).y = tops[lane] + middle;
  }
  for (const box of boxes.values()) {
    Object.assign(box, { left: end, top: box.y - box.middle });
    placed(box.view, { left: box.left, top: box.top });
    end += box.width + GAP;
    height = Math.max(height, box.top + box.height);
  }
  const middle = boxes.values().next().value?.y ?? GUTTER + BLOCK / 2;
  if (!body.steps.length) end = blockWidth + 2 * GAP;

  const [paths, labels] = [[], []];
  const label = (x, y, text) => labels.push(svg("text", { x, y }, text));
  for (const edge of body.edges) {
    const [from, to] = [boxes.get(edge.from), boxes.get(edge.to)];
    const [x1, x2] = [from ? from.left + from.width : 0, to ? to.left : end];
    // An edge that skips steps runs above the lane that it ends in.
    const above = tops[laneOf(edge.to ?? edge.from)] - 5;
    edge.far = x2 - x1 > GAP;
    const [y1, y2] = [from ?? to, to ?? from].map((box) => box.y);
    // The caller's end of such an edge stays above the lane.
    const [start, finish] = [from || body.parent ? y1 : above, to || body.parent ? y2 : above];
    const route = edge.far
      ? `M${x1},${start} ${curve(x1, start, x1 + GAP, above)} H${x2 - GAP} ${curve(x2 - GAP, above, x2, finish)}`
      : `M${x1},${y1} ${curve(x1, y1, x2, y2)}`;
    const thickness = 1 + (edge.far ? 2 : 6) * Math.sqrt(edge.nbytes / largestEdge);
    const about = edge.tensors.map((tensor) => `${tensor.type} ${size(tensor.nbytes)}`);
    edge.path = svg("path", { d: route, "stroke-width": thickness, class: edge.far ? "far" : "" },
      svg("title", {}, about.join("\n")));
    paths.push(edge.path);
    if (!edge.far) label(x1 + GAP / 2, (y1 + y2) / 2 + (y1 === y2 ? -8 : 4), size(edge.nbytes));
  }
  for (const [step, box] of boxes) {
    const earlier = sum(step.arriving.filter((edge) => edge.far), (edge) => edge.nbytes);
    if (earlier) label(box.left + box.width / 2, tops[laneOf(step)] - 10, `+ ${bytes(earlier)} from earlier`);
  }
  if (!body.steps.length) paths.push(svg("path", { d: `M0,${middle} H${end}` }));
  height += BELOW;
  view.prepend(svg("svg", { width: end, height }, paths, labels));
  for (const box of boxes.values()) view.append(box.view);
  return { view: placed(view, { width: end, height }), width: end, height, middle };
}

// From top to bottom, with the bytes that enter each step.
function listBody(body, view) {
  for (const step of body.steps) {
    const entering = sum(step.arriving, (edge) => edge.nbytes);
    view.append(element("p", { className: "enters" }, `↓ ${size(entering)}`));
    const made = view.appendChild(step.kind ? frameOf(step) : blockOf(step));
    step.bodies?.forEach((inner, i) => {
      if (i && step.kind === "cond") made.append(element("p", { className: "or" }, "or"));
      made.append(listBody(inner, bodyOf(inner)));
    });
    if (step.kind && step.kind !== "cond") made.append(element("p", { className: "back" }, "↑ repeat"));
  }
  return view;
}
