// The totals, each backend's share, and what was quantized.

const ENGINES = {
  simulator: "runs on a simulator here",
  emulator: "runs on the emulator here",
  unavailable: "cannot run here",
};

redraws.push(() => {
  fill($("totals"), [
    [
      count(nodes.length, "node"),
      count(partitions.length, "partition"),
      `${bytes(sum(edges.filter((edge) => edge.from && edge.to), (edge) => edge.nbytes))} crossing`,
      timed && `${duration(plan.seconds)} a call`,
    ].filter(Boolean).join(" · "),
  ]);
  for (const each of measures) each.button.ariaPressed = each === measure;

  const owned = groups(nodes, (node) => node.partition.backend);
  const rows = backends.map((name) => [name, owned.get(name) ?? []]);
  fill($("shares"), rows.map(([name, own]) =>
    coloured(element("div", { title: name }), name, { flexGrow: (1000 * weight(own)) / measure.total })));
  fill($("legend"), rows.map(([name, own]) => {
    const parts = partitions.filter((partition) => partition.backend === name);
    const facts = `${count(own.length, "node")} in ${count(parts.length, "partition")}`;
    const engine = ENGINES[plan.backends[name].engine];
    return element("div", {}, backendName(name), element("b", {}, shareOf(own)),
      element("span", { className: "quiet" }, ` of the ${measure.name}`),
      element("small", {}, engine ? `${facts}; ${engine}` : facts));
  }));
});

for (const each of measures) {
  const onclick = () => {
    measure = each;
    for (const draw of redraws) draw();
  };
  $("measures").append((each.button = element("button", { onclick }, each.name)));
}

if (plan.quantization) {
  const { scheme, layers, float_layers: kept, error, max_error: budget } = plan.quantization;
  const names = kept.map((name) => nodeNamed.get(name)?.module || name);
  $("quantization").hidden = false;
  fill($("quantization"), [
    element("b", {}, `Quantized to ${scheme}`),
    `: ${count(layers, "layer")}`,
    error && `, error ${error} on the calibration data`,
    budget && ` (budget ${budget})`,
    kept.length && element("p", { className: "quiet" },
      `${kept.length} in float, most sensitive first: ${names.join(", ")}`),
  ]);
}
