"""The plan: what runs where, and why."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any

from offramp._errors import OfframpError
from offramp._ir.summary import Partition, QuantizationReport, Refusal, Summary
from offramp._plugin import discovery
from offramp._report.placement import host_reasons
from offramp._report.text import render

if TYPE_CHECKING:
    from offramp._format.container import PathLike
    from offramp._lowering.job import Job
    from offramp._report.profile import Profile
    from offramp._runtime.program import Program


class Plan:
    """What runs where, and why. `print` it for a summary that fits a screen.

    `partition` and `to_pte` return one, and each `Program` has its own.
    """

    def __init__(self, summary: Summary, job: Job | None = None) -> None:
        self._summary = summary
        self._job = job

    @property
    def partitions(self) -> list[Partition]:
        """In the order of execution, each with `.backend`, `.nodes` and `.notes`.

        Both branches of a `cond` are listed, and a loop's body once.
        """
        return list(self._summary.partitions)

    @property
    def refusals(self) -> list[Refusal]:
        """Each with `.node`, `.backend` and `.reason`."""
        return list(self._summary.refusals)

    @property
    def quantization(self) -> QuantizationReport | None:
        """What `quantize=` did: `.scheme`, `.layers`, `.float_layers`, `.error`, `.max_error`."""
        return self._summary.quantization

    def lower(
        self, *, threads: int | None = None, simulate: bool = False, verify: bool | None = None
    ) -> Program:
        """Serialize and compile the partitions. The program takes its own copy of the weights.

        Args:
            threads: For the engines' thread pools. None means one per usable CPU, up to 8.
            simulate: Let calls run on a backend's simulator or emulator where its engine is absent.
            verify: Compare each partition with PyTorch on the example inputs, and move nodes that
                are wrong to the next backend. None leaves it to each backend.
        """
        from offramp._runtime.program import Program

        if self._job is None:
            raise OfframpError(
                "this plan is a program's, and is lowered already; lower the model again"
            )
        return Program(self._job.lower(verify), threads=threads, simulate=simulate)

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as plain data, for JSON."""
        engines = self._engines()
        return {
            "backends": {
                name: {"share": share, "engine": engines[name]}
                for name, share in self._shares().items()
            },
            "partitions": [_plain(partition) for partition in self._summary.partitions],
            "refusals": [_plain(refusal) for refusal in self._summary.refusals],
            "host": [
                {"partition": position, "node": _plain(node), "reason": reason}
                for position, node, reason in host_reasons(self._summary)
            ],
            "flow": _plain(self._summary.flow),
            "quantization": _plain(self._summary.quantization),
        }

    def to_html(self, path: PathLike | None = None, *, profile: Profile | None = None) -> str:
        """The plan as one page that needs no network, which is also written to `path`.

        With what `program.profile(...)` gave, the page sizes and ranks by time as well.
        """
        from offramp._format.kinds import PAGE
        from offramp._report.files import write_text
        from offramp._report.page import page

        text = page(self, profile)
        if path is not None:
            write_text(path, text, PAGE)
        return text

    def _repr_html_(self) -> str:
        from offramp._report.page import framed

        return framed(self.to_html())

    def _shares(self) -> dict[str, float]:
        flops: Counter[str] = Counter()
        for partition in self._summary.partitions:
            flops[partition.backend] += sum(max(node.flops, 1) for node in partition.nodes)
        return {name: count / (flops.total() or 1) for name, count in flops.most_common()}

    def _engines(self) -> dict[str, str]:
        """What a call would run on here: "native", "simulator", "emulator" or "unavailable"."""

        def engine(name: str) -> str:
            try:
                here = discovery.plugin(name).availability()
            except OfframpError:
                return "unavailable"
            return "native" if here.native else here.stand_in or "unavailable"

        return {name: engine(name) for name in self._shares()}

    def __str__(self) -> str:
        shares, packages = self._shares(), {}
        for name in shares:
            with contextlib.suppress(OfframpError):
                packages[name] = discovery.plugin(name).package
        return render(self._summary, shares, self._engines(), packages)

    __repr__ = __str__


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {name: _plain(field) for name, field in vars(item).items() if name[0] != "_"}
    return [_plain(entry) for entry in item] if isinstance(item, tuple) else item
