// What `tune` measured: a row for each candidate, with bars for its time and its error.

if (plan.tuning) {
  const { heading, budget, candidates } = plan.tuning;
  const longest = Math.max(...candidates.map(({ seconds }) => seconds ?? 0));
  const largest = Math.max(...candidates.map(({ error }) => error ?? 0));
  // With a budget, errors far beyond it run off the end.
  const widest = budget ? Math.max(1.25 * budget, Math.min(largest, 4 * budget)) : Math.max(largest, 1e-3);
  const share = (part, whole) => `${Math.min(100, (100 * part) / (whole || 1))}%`;

  function bar(name, text, value, whole, limit) {
    const track = element("div", { className: "track" },
      value !== null && element("i", { style: `width: ${share(value, whole)}` }),
      limit && element("u", { style: `left: ${share(limit, whole)}`, title: `max_error ${limit}` }));
    return element("div", { className: "figure", role: "cell" },
      element("span", {}, text && element("small", {}, `${name} `), text), text && track);
  }

  const scored = candidates.some(({ cells }) => cells.score);
  const titles = ["Setting", "Time", budget ? "Error, with a line at the budget" : "Error", scored ? "Size and score" : "Size", "Result"];
  $("tuning").hidden = false;
  $("tuning-hint").append(heading);
  fill($("candidates"), [
    element("div", { role: "row" }, ...titles.map((title) => element("span", { className: "quiet", role: "columnheader" }, title))),
    ...candidates.map(({ cells, result, status, seconds, error }) => {
      const row = element("div", { role: "row" },
        element("code", { role: "cell" }, cells.setting),
        bar("time", cells.time, seconds, longest),
        bar("error", cells.error, error, widest, budget),
        element("span", { role: "cell" }, cells.size, cells.score && element("small", {}, ` score ${cells.score}`)),
        element("span", { role: "cell" }, result));
      row.dataset.status = status;
      return row;
    }),
  ]);
}
