// The program's structure: bodies of steps, and the edges between the steps of each body.
// A step is a partition, or control flow with bodies of its own.

const CONTROLS = {
  cond: "one branch runs",
  while_loop: "repeats while the condition holds",
  map: "repeats for each row",
  scan: "repeats for each row, with a carry",
};

// An edge has the tensors that go from one step to another. Null is the body's entry or exit.
function linked({ steps: listed, outputs }, parent, name) {
  const body = { parent, name, edges: [] };
  body.steps = listed.map((entry) => {
    const step = Object.assign(entry.kind ? entry : partitions[entry], { body, arriving: [], leaving: [] });
    if (step.kind) step.bodies = step.bodies.map((inner, i) => linked(inner, step, plan.bodies[step.kind][i]));
    return step;
  });
  const connect = (from, to, tensors) => {
    const edge = { from, to, tensors, nbytes: sum(tensors, (tensor) => tensor.nbytes) };
    body.edges.push(edge);
    from?.leaving.push(edge);
    to?.arriving.push(edge);
  };
  const writer = new Map(body.steps.flatMap((step) => step.outputs.map((tensor) => [tensor.id, step])));
  const read = new Set(body.steps.flatMap((step) => step.inputs.map((tensor) => tensor.id)));
  const returned = outputs && new Set(outputs.map((tensor) => tensor.id));
  for (const step of body.steps) {
    for (const [from, tensors] of groups(step.inputs, (t) => writer.get(t.id) ?? null)) connect(from, step, tensors);
    const results = step.outputs.filter(({ id }) => (returned ? returned.has(id) : !read.has(id)));
    if (results.length) connect(step, null, results);
  }
  return body;
}

// The main body of each variant.
const mains = variants.map((variant) =>
  linked(variant.flow ?? plan.flow ?? { steps: variant.partitions.map(({ index }) => index) }, null, variant.label));
const bodiesIn = (body) => [body, ...body.steps.flatMap((step) => (step.bodies ?? []).flatMap(bodiesIn))];
const edges = mains.flatMap(bodiesIn).flatMap((body) => body.edges);
const crossingTotal = sum(edges.filter((edge) => edge.from && edge.to), (edge) => edge.nbytes);
// Such as ["map body", "cond if true"], outermost first.
const nesting = ({ body }) => (body.parent ? [...nesting(body.parent), `${body.parent.kind} ${body.name}`] : []);
