"""Where the time of a call went: as a table, as plain data and as a Chrome trace."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from offramp._format.container import PathLike
from offramp._format.kinds import TRACE
from offramp._ir.executable import FORWARD
from offramp._ir.summary import PlanNode, Summary
from offramp._plugin.delegate import OpTime
from offramp._tools.report.data import engines_here
from offramp._tools.report.files import write_text
from offramp._tools.report.text import counted, one_line, stand_ins
from offramp._tools.report.units import duration

_MAX_ROWS = 8


class Span(NamedTuple):
    """One run of a partition. `start` is in seconds from the start of the call."""

    partition: int
    start: float
    seconds: float


@dataclass(frozen=True)
class PartitionTime:
    """`plan.partitions[partition]`, over all the `calls` that control flow made of it.

    With several methods or variants, it counts from the first partition of the one that ran.
    `backend` is its backend's name, and `engine` is "native", "simulator" or "emulator". `seconds`
    is the total of the calls.
    """

    partition: int
    backend: str
    engine: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class OperatorTime:
    """One of an engine's operations, over all its calls.

    Attributes:
        partition: Its partition's position in `plan.partitions`.
        type: The engine's name for it.
        node: The node that it serves, or None if there is no one node.
        seconds: The total of the calls. Operators are timed in calls of their own. If those of a
            partition add up to more than the partition took, they are scaled down to fit it.
    """

    partition: int
    type: str
    node: PlanNode | None
    seconds: float


class NodeTime(NamedTuple):
    """An operator's time, or an estimate where the engine reports none and `type` is None.

    Every view of a profile sums these, so all give a module the same time.
    """

    partition: int
    type: str | None
    node: PlanNode | None
    seconds: float


class Profile:
    """The times of one call. `print` it for the slowest partitions, modules and operators.

    Attributes:
        seconds: The whole call, without the checks of its arguments.
        partitions: In the plan's order.
        operators: In each partition's order, for the engines that report them.
    """

    def __init__(
        self,
        summary: Summary,
        seconds: float,
        spans: Sequence[Span],
        reported: Sequence[tuple[int, Sequence[OpTime]]],
    ) -> None:
        self._summary, self._spans = summary, spans
        self.seconds = seconds

        engines = engines_here(summary)
        runs: defaultdict[int, list[float]] = defaultdict(list)
        for span in spans:
            runs[span.partition].append(span.seconds)
        self.partitions = [
            PartitionTime(i, part.backend, engines[part.backend], len(runs[i]), sum(runs[i], 0.0))
            for i, part in enumerate(summary.partitions)
        ]

        nodes = {node.name: node for part in summary.partitions for node in part.nodes}
        totals: defaultdict[tuple[int, int, str, str], float] = defaultdict(float)
        for partition, times in reported:
            for position, op in enumerate(times):
                totals[partition, position, op.type, op.origin] += float(op.seconds)
        measured: defaultdict[int, float] = defaultdict(float)
        for (partition, *_), total in totals.items():
            measured[partition] += total
        scales = {i: min(1.0, self.partitions[i].seconds / (t or 1)) for i, t in measured.items()}
        self.operators = [
            OperatorTime(partition, kind, nodes.get(origin), total * scales[partition])
            for (partition, _, kind, origin), total in sorted(totals.items())
        ]

        self._estimated = [p for p in self.partitions if p.calls and p.partition not in measured]
        self._times = [NodeTime(o.partition, o.type, o.node, o.seconds) for o in self.operators]
        for part in self._estimated:
            own = summary.partitions[part.partition].nodes
            rate = part.seconds / (sum(max(node.flops, 1) for node in own) or 1)
            self._times += [NodeTime(part.partition, None, n, rate * max(n.flops, 1)) for n in own]

    @property
    def modules(self) -> dict[str, float]:
        """The seconds of each module's own operators, slowest first. The model itself is "".

        Where an engine reports no operators, its partition's time is divided by compute.
        """
        totals: defaultdict[str, float] = defaultdict(float)
        for time in self._times:
            totals[time.node.module if time.node else ""] += time.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_dict(self) -> dict[str, Any]:
        """All the times as plain data, for JSON."""
        return {
            "method": self._summary.method,
            "sizes": dict(self._summary.sizes),
            "seconds": self.seconds,
            "partitions": [dataclasses.asdict(partition) for partition in self.partitions],
            "operators": [dataclasses.asdict(op) for op in self.operators],
            "modules": self.modules,
        }

    def to_trace(self, path: PathLike | None = None) -> str:
        """The call in Chrome's trace format, which Perfetto opens. Also written to `path`."""
        text = json.dumps({"displayTimeUnit": "ms", "traceEvents": list(self._events())})
        if path is not None:
            write_text(path, text, TRACE)
        return text

    def _events(self) -> Iterator[dict[str, Any]]:
        def event(name: str, kind: str, start: float, seconds: float, **args: str) -> Any:
            # Whole nanoseconds, or a viewer's own rounding makes neighbours overlap.
            begin, end = round(start * 1e9), round((start + seconds) * 1e9)
            times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
            return {"name": name, "cat": kind, "ph": "X", "pid": 1, "tid": 1, **times, "args": args}

        inside: defaultdict[int, list[NodeTime]] = defaultdict(list)
        for time in self._times:
            inside[time.partition].append(time)
        yield event("call", "call", 0, self.seconds)
        for index, start, seconds in self._spans:
            part = self.partitions[index]
            yield event(f"partition {index}: {_place(part)}", "partition", start, seconds)
            # Engines give durations only, from another run, so they are laid end to end.
            for _, kind, node, total in inside[index]:
                length = total * seconds / part.seconds if part.seconds else 0
                name, about = kind or "", {"module": ""}
                if node:
                    name = f"{node.module}: " * bool(node.module) + (kind or node.op)
                    about = {"module": node.module, "node": node.name, "op": node.op}
                    about["source"] = node.source
                yield event(
                    name, "estimate" if kind is None else "operator", start, length, **about
                )
                start += length

    def __str__(self) -> str:
        count = counted(len(self.partitions), "partition")
        label = self._summary.label
        lines = [
            f"Profile{f' of {label}' * (label != FORWARD)}: {duration(self.seconds)} in {count}"
        ]
        lines += stand_ins({p.backend: p.engine for p in self.partitions}, timed=True)
        partitions = [
            (f"{p.partition} {_place(p)}" + f", {p.calls:,} calls" * (p.calls != 1), p.seconds)
            for p in self.partitions
        ]
        counts = Counter((self.partitions[op.partition].backend, op.type) for op in self.operators)
        kinds = dict.fromkeys(counts, 0.0)
        for op in self.operators:
            kinds[self.partitions[op.partition].backend, op.type] += op.seconds
        operators = [(f"{b} {kind} x{counts[b, kind]}", t) for (b, kind), t in kinds.items()]
        modules = [(name or "(the model itself)", t) for name, t in self.modules.items()]

        lines += _table("Partitions", partitions, self.seconds)
        whole = sum(time.seconds for time in self._times)
        lines += [*_table("Modules", modules, whole), *_table("Operators", operators, whole)]
        if self._times:
            lines += [f"Module and operator shares are of the {duration(whole)} spent in operators"]
        if self._estimated:
            names = ", ".join(sorted({p.backend for p in self._estimated}))
            lines += [
                f"No operator times from {names}: module times there are estimated by compute"
            ]
        return "\n".join(map(one_line, lines))

    __repr__ = __str__


def _place(part: PartitionTime) -> str:
    return part.backend if part.engine == "native" else f"{part.backend} ({part.engine})"


def _table(title: str, rows: Sequence[tuple[str, float]], whole: float) -> Iterator[str]:
    ranked = sorted(rows, key=lambda row: -row[1])
    shown, rest = ranked[:_MAX_ROWS], ranked[_MAX_ROWS:]
    if rest:
        shown.append((f"... and {len(rest):,} more", sum(seconds for _, seconds in rest)))
    if shown:
        yield f"{title}, slowest first:"
    for name, seconds in shown:
        yield f"  {duration(seconds):>10} {seconds / (whole or 1):6.1%}  {name}"
