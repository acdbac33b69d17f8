"""What `check` found."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offramp._ir.summary import PlanNode
from offramp._tools.report.text import one_line

_MAX_LAYERS = 10


@dataclass(frozen=True)
class LayerDeviation:
    """A quantized layer's relative L2 error against float: `alone`, and with all before it."""

    node: PlanNode
    alone: float
    cumulative: float


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """Whether a program agrees with its model, and if not, where and why.

    `error` is the largest difference over the largest output, or the relative L2 error for a
    program made with `quantize=`. `cause` is None if it is within `tolerance`, and else:

    | cause | meaning |
    |---|---|
    | wrong op | `node` is wrong on `backend`, even given PyTorch's own inputs to it |
    | rounding | no node is wrong, and the error builds up past the tolerance at `node` |
    | quantization | the engine is right, and the layer `node` loses the most on these inputs |
    | state | the program is right, but its state is not the model's |
    | another model | the program has other weights or nodes than this model |
    | export | the exported graph differs from the model, before any backend sees it |
    | unknown | the model could not be lowered again to find out |

    Later releases may add causes.

    `exclusion` holds the arguments of `lower` that work round it. `reproducer` is an exported
    program of `node` alone. `engine` is "native", "simulator" or "emulator".
    """

    error: float
    tolerance: float
    engine: str
    cause: str | None = None
    node: PlanNode | None = None
    backend: str | None = None
    detail: str = ""
    exclusion: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    reproducer: Path | None = None
    layers: tuple[LayerDeviation, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the program agrees with the model. The report itself is true then, too."""
        return self.cause is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no infinity: an error that is not finite is None."""

        def plain(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs
            }

        data = dataclasses.asdict(self, dict_factory=plain)
        path = str(self.reproducer) if self.reproducer else None
        return {"ok": self.ok, **data, "reproducer": path, "layers": list(data["layers"])}

    def __str__(self) -> str:
        where = "" if self.engine == "native" else f" on the {self.engine}"
        verdict = "OK" if self.ok else f"Mismatch ({self.cause})"
        lines = [f"{verdict}{where}: error {self.error:.1e}, tolerance {self.tolerance:.1e}"]
        if self.node:
            inside = f" in {self.node.module}" if self.node.module else ""
            lines += [f"  node {self.node.name}: {self.node.op}{inside}, on {self.backend}"]
            lines += [f"  {self.node.source}"] if self.node.source else []
        lines += [f"  {self.detail}"] if self.detail else []
        lines = list(map(one_line, lines))
        if self.exclusion:
            lines += [
                "To work round it, lower with "
                + ", ".join(f"{k}={v!r}" for k, v in self.exclusion.items())
            ]
        if self.reproducer:
            lines += [f"The node alone is saved as {self.reproducer}"]
        if self.layers:
            worst = sorted(self.layers, key=lambda layer: -layer.alone)[:_MAX_LAYERS]
            lines += [
                f"The {len(worst)} worst of {len(self.layers)} quantized layers:",
                "    alone  cumulative",
            ]
            lines += [
                one_line(f"  {x.alone:7.2%}  {x.cumulative:10.2%}  {x.node.module or x.node.name}")
                for x in worst
            ]
        return "\n".join(lines)
