// The totals, each backend's share, and what was quantized.

const ENGINES = {
  simulator: "runs on a simulator here",
  emulator: "runs on the emulator here",
  unavailable: "cannot run here",
};

redraws.push(() => {
  fill($("totals"), [
    [
      several && count(new Set(variants.map(({ method }) => method)).size, "method"),
      count(nodes.length, "node"),
      count(partitions.length, "partition"),
      `${bytes(crossingTotal)} crossing`,
      timed && `${duration(plan.seconds)} a call`,
    ].filter(Boolean).join(" · "),
  ]);
  for (const each of measures) each.button.ariaPressed = each === measure;

  const owned = groups(partitions, (partition) => partition.backend);
  const rows = backends.map((name) => [name, owned.get(name) ?? []]);
  const between = byTime() && Math.max(0, plan.seconds - sum(partitions, partitionWeight));
  const flexGrow = (amount) => 1 + (1e4 * amount) / (partitionTotal() || 1);
  fill($("shares"), [
    ...rows.map(([name, own]) =>
      coloured(element("div", { title: name }), name, { flexGrow: flexGrow(sum(own, partitionWeight)) })),
    between && element("div", { title: "between partitions", style: `background: var(--line); flex-grow: ${flexGrow(between)}` }),
  ]);
  fill($("legend"), [
    ...rows.map(([name, own]) => {
      const facts = `${count(sum(own, (p) => p.nodes.length), "node")} in ${count(own.length, "partition")}`;
      const engine = ENGINES[plan.backends[name].engine];
      return element("div", {}, backendName(name), element("b", {}, partitionShare(own)),
        quiet(` of the ${measure.name}`),
        element("small", {}, engine ? `${facts}; ${engine}` : facts),
        builtIn.includes(name) && element("small", {}, plan.builtIn[name]));
    }),
    between && element("div", {}, "between partitions",
      element("b", {}, percent(between, plan.seconds)), element("small", {}, duration(between))),
  ]);
});

for (const each of measures) {
  const onclick = () => {
    measure = each;
    redraw();
  };
  $("measures").append((each.button = element("button", { onclick }, each.name)));
}

if (plan.quantization) {
  const { scheme, layers, float_layers: kept, error, max_error: budget, score, float_score: best, max_drop: drop } = plan.quantization;
  const names = kept.map((name) => nodeNamed.get(name)?.module || name);
  $("quantization").hidden = false;
  fill($("quantization"), [
    element("b", {}, `Quantized to ${scheme}`),
    `: ${count(layers, "layer")}`,
    error && `, error ${error} on the calibration data`,
    budget && ` (budget ${budget})`,
    score && `, metric ${score}, and ${best} in float (max_drop ${drop})`,
    kept.length && element("p", { className: "quiet" },
      `${kept.length} in float, most sensitive first: ${names.join(", ")}`),
  ]);
}
