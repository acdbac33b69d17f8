"""`offramp explain --compare`: how much of a model each backend would take alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import offramp
from offramp._errors import OfframpError
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH, ConfiguredBackend
from offramp._tools.cli.progress import working
from offramp._tools.report.data import changed_options, compute_shares, engine_of
from offramp._tools.report.text import one_line

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# Every row has all of these keys, with None where one does not apply.
_COLUMNS = "share", "partitions", "nodes", "torch_nodes", "engine", "costliest_refusal", "error"
_FIGURES = "{share:7.1%}  {partitions:10,}  {nodes:6,}  {torch_nodes:13,}  {engine}"


def compare_backends(
    exported: Mapping[str, ExportedProgram],
    backends: Sequence[ConfiguredBackend] | None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """A row for each backend, the best first. One that fails gets a row with an `error`."""
    installed = [name for name in discovery.names() if name not in (HOST, TORCH)]
    chosen: Sequence[str | ConfiguredBackend] = backends or installed
    if not chosen:
        raise OfframpError("no backend is installed; install a plugin from plugins/")
    rows: list[dict[str, Any]] = []
    for backend in chosen:
        name, options = (
            (backend, {}) if isinstance(backend, str) else (backend.name, changed_options(backend))
        )
        row = {"backend": name, "options": options, **dict.fromkeys(_COLUMNS)}
        try:
            with working(f"Partitioning for {name}"):
                row |= _columns(name, offramp.partition(exported, backends=[backend], **settings))
        except OfframpError as error:
            row["error"] = str(error)
        rows.append(row)
    failed = [row for row in rows if row["error"]]
    if failed == rows:
        raise OfframpError(rows[0]["error"])
    worked = (row for row in rows if not row["error"])
    return [*sorted(worked, key=lambda row: (-row["share"], row["partitions"])), *failed]


def _columns(name: str, plan: offramp.Plan) -> dict[str, Any]:
    own = [part for part in plan.partitions if part.backend == name]
    costs: Counter[str] = Counter()
    left = {node.name for part in plan.partitions if part.backend == TORCH for node in part.nodes}
    for refusal in plan.refusals:
        if refusal.backend == name and refusal.node.name in left:
            op, reason = refusal.node.op, refusal.reason
            costs[reason if op in reason else f"{op}: {reason}"] += max(refusal.node.flops, 1)
    return {
        "share": compute_shares(plan._summary).get(name, 0.0),
        "partitions": len(own),
        "nodes": sum(len(part.nodes) for part in own),
        "torch_nodes": len(left),
        "engine": engine_of(name),
        "costliest_refusal": max(costs, key=costs.__getitem__, default=None),
    }


def comparison_text(rows: Sequence[dict[str, Any]]) -> str:
    def label(row: dict[str, Any]) -> str:
        changed = ",".join(f"{key}={value}" for key, value in row["options"].items())
        return f"{row['backend']}:{changed}".removesuffix(":")

    width = max(len("backend"), *(len(label(row)) for row in rows))
    lines = [f"{'backend':<{width}}  compute  partitions   nodes  left to torch  engine here"]
    for row in rows:
        figures = "{error}" if row["error"] else _FIGURES
        lines.append(f"{label(row):<{width}}  {figures.format_map(row)}")
    refused = [row for row in rows if row["costliest_refusal"]]
    if refused:
        lines.append("The costliest that each leaves to torch:")
        lines += [f"  {label(row)}: {row['costliest_refusal']}" for row in refused]
    return "\n".join(map(one_line, lines))
