"""Keeps GATHER in range. PyTorch raises for a bad index; nothing says that the NPU would."""

from collections.abc import Sequence

from offramp.sdk import Array, EngineError, InputError, Subgraph, Value
from offramp_enn.validation.shapes import dims


class IndexGuard:
    """Checks the indices of a checked graph before it runs.

    Indices are constants, which validation checks; inputs, which `check` does; or results of
    TopK, perhaps cast to int32: no other operator writes integers. Those cannot be checked at run
    time, so a graph in which they may be out of range is an `EngineError`.
    """

    def __init__(self, graph: Subgraph) -> None:
        bounds: dict[Value, int] = {}
        self._sizes: list[tuple[int, int]] = []
        for op in graph.ops:
            if op.type == "TopK":
                bounds[op.outputs[-1]] = dims(op.inputs[0])[-1]
            elif op.type == "CAST" and op.outputs[0].dtype == "int32":
                bounds[op.outputs[0]] = bounds.get(op.inputs[0], 2**31)
            if op.type != "GATHER":
                continue
            table, indices = op.inputs
            size = dims(table)[op.attributes["axis"]]
            if indices in graph.inputs:
                self._sizes.append((graph.inputs.index(indices), size))
            elif bounds.get(indices, 0) > size:
                raise EngineError(
                    f"positions among {bounds[indices]} elements index an axis of size {size}, "
                    "and ENN cannot report one that is out of range"
                )

    def check(self, inputs: Sequence[Array]) -> None:
        for position, size in self._sizes:
            for index in (inputs[position].min(), inputs[position].max()):
                if not 0 <= index < size:
                    raise InputError(f"index {index} is out of range for an axis of size {size}")
