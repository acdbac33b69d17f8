// A row for each method and variant, with its backends' shares.

$("methods").hidden = !several && (variants[0]?.label ?? "forward") === "forward";

if (!$("methods").hidden) redraws.push(() => fill($("variants"), variants.map(({ label, partitions: own }) => {
  const total = sum(own, partitionWeight);
  const parts = [...groups(own, (partition) => partition.backend)]
    .map(([name, some]) => [name, sum(some, partitionWeight)])
    .sort((a, b) => b[1] - a[1]);
  const idle = byTime() && !total;
  return element("div", {},
    own.length ? partitionLink(own[0], "method", label) : element("span", {}, label),
    element("div", { className: "stack" }, ...parts.map(([name, amount]) =>
      !idle && coloured(element("div", { title: name }), name, { flexGrow: 1 + (1e4 * amount) / (total || 1) }))),
    element("small", {}, idle ? "not in this profile"
      : [...parts.map(([name, amount]) => `${name} ${percent(amount, total)}`), measure.show(total)].join(" · ")));
})));
