"""`offramp explain --compare`: how much of a model each backend would take alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import offramp
from offramp._cli.progress import working
from offramp._errors import OfframpError
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH, ConfiguredBackend
from offramp._report.text import one_line

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_FIGURES = "{share:7.1%}  {partitions:10,}  {nodes:6,}  {torch_nodes:13,}  {engine}"


def compare_backends(
    exported: ExportedProgram, backends: Sequence[ConfiguredBackend] | None, **settings: Any
) -> list[dict[str, Any]]:
    """A row for each backend, the best first. One that fails has an `error`, and stops no other."""
    installed = [name for name in discovery.names() if name not in (HOST, TORCH)]
    chosen: Sequence[str | ConfiguredBackend] = backends or installed
    if not chosen:
        raise OfframpError("no backend is installed; install a plugin from plugins/")
    rows = []
    for backend in chosen:
        name = backend if isinstance(backend, str) else backend.name
        try:
            with working(f"Partitioning for {name}"):
                rows.append(_row(name, offramp.partition(exported, backends=[backend], **settings)))
        except OfframpError as error:
            rows.append({"backend": name, "error": str(error)})
        if not isinstance(backend, str):
            defaults = vars(discovery.backend(name).options)
            changed = {k: v for k, v in vars(backend.options).items() if v != defaults[k]}
            rows[-1] |= {"options": changed}
    if all("error" in row for row in rows):
        raise OfframpError(rows[0]["error"])
    return sorted(rows, key=lambda row: (-row.get("share", -1), row.get("partitions", 0)))


def _row(name: str, plan: offramp.Plan) -> dict[str, Any]:
    own = [part for part in plan.partitions if part.backend == name]
    costs: Counter[str] = Counter()
    left = {node.name for part in plan.partitions if part.backend == TORCH for node in part.nodes}
    for refusal in plan.refusals:
        if refusal.backend == name and refusal.node.name in left:
            op, reason = refusal.node.op, refusal.reason
            costs[reason if op in reason else f"{op}: {reason}"] += max(refusal.node.flops, 1)
    here = discovery.plugin(name).availability()
    return {
        "backend": name,
        "share": plan._shares().get(name, 0.0),
        "partitions": len(own),
        "nodes": sum(len(part.nodes) for part in own),
        "torch_nodes": len(left),
        "engine": "native" if here.native else here.stand_in or "unavailable",
        "costliest_refusal": max(costs, key=costs.__getitem__, default=None),
    }


def comparison_text(rows: Sequence[dict[str, Any]]) -> str:
    def label(row: dict[str, Any]) -> str:
        changed = ",".join(f"{key}={value}" for key, value in row.get("options", {}).items())
        return f"{row['backend']}:{changed}".removesuffix(":")

    width = max(len("backend"), *(len(label(row)) for row in rows))
    lines = [f"{'backend':<{width}}  compute  partitions   nodes  left to torch  engine here"]
    for row in rows:
        figures = "{error}" if "error" in row else _FIGURES
        lines.append(f"{label(row):<{width}}  {figures.format_map(row)}")
    refused = [row for row in rows if row.get("costliest_refusal")]
    if refused:
        lines.append("The costliest that each leaves to torch:")
        lines += [f"  {label(row)}: {row['costliest_refusal']}" for row in refused]
    return "\n".join(map(one_line, lines))
