"""The SDK's `Tensor`, recording ENN's operators directly, and helpers that visitors share."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from offramp import sdk
from offramp.sdk import Builder, Dim, Sym, Value, ops
from offramp_enn.validation.dtypes import FLOATS
from offramp_enn.validation.shapes import dims

BINARY = {
    "add": "ELTSUM",
    "sub": "SUB",
    "mul": "ELTMUL",
    "div": "ELTDIV",
    "maximum": "MAXIMUM",
    "minimum": "MIN",
    "pow": "POW",
}


class Tensor(sdk.Tensor):
    """A tensor whose numbers are floats, and whose binary operands have one rank."""

    @classmethod
    def scalar(cls, graph: Builder, number: float | Sym, dtype: str) -> Self:
        graph.require(
            dtype in FLOATS, f"{dtype}: ENN computes this in floats, and not in exact integers"
        )
        return super().scalar(graph, number, dtype)

    def write(self, view: ops.View) -> None:
        add = self.graph.add
        match view:
            case ops.Reshape():
                add("RESHAPE", [view.input], [view.output], new_shape=dims(view.output))
            case ops.Binary():
                # All but scalars get one rank, and so one layout: the compiler may reorder NCHW.
                pair = Tensor(self.graph, view.left), Tensor(self.graph, view.right)
                operands = [(x.with_rank(view.output.rank) if x.rank else x).value for x in pair]
                add(BINARY[view.function], operands, [view.output])
            case ops.Gather():
                add("GATHER", [view.input, view.indices], [view.output], axis=view.axis)
            case ops.Concat():
                found = [i for i, x in enumerate(view.inputs) if x.is_constant]
                constant = {"constant_index": found[0]} if found else {}
                add("CONCAT", view.inputs, [view.output], axis=view.axis, **constant)
            case _:
                super().write(view)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`parts` joined, in steps if need be: one CONCAT takes at most one constant."""
    if len(parts) > 1 and all(part.is_constant for part in parts):
        graph, dtype, values = parts[0].graph, parts[0].dtype, [part.value for part in parts]
        shape = parts[0].resized(axis, sum(part.shape[axis] for part in parts))
        joined = graph.derive(lambda *data: np.concatenate(data, axis), values, shape, dtype)
        return Tensor(graph, joined)
    pending: list[Tensor] = []
    for part in parts:
        if part.is_constant and any(earlier.is_constant for earlier in pending):
            if len(pending) == 1:
                pending = [concat([*pending, part], axis)]
                continue
            pending = [Tensor.concat(pending, axis)]
        pending.append(part)
    return Tensor.concat(pending, axis)


def weights(graph: Builder, **operands: Value | None) -> list[Value]:
    """The operands that are present. ENN takes them only as constants."""
    present = {name: value for name, value in operands.items() if value is not None}
    for name, value in present.items():
        graph.require(value.is_constant, f"{name} is computed at run time: ENN needs a constant")
    return list(present.values())


def window(
    graph: Builder, padding: Sequence[tuple[int, int]], **pairs: Sequence[Dim]
) -> dict[str, Any]:
    """The parameters of a 2-D window: `stride=(2, 1)` gives `stride_h` and `stride_w`."""
    graph.require(len(padding) == 2, f"{len(padding)} spatial axes: ENN has only 2-D windows")
    (top, bottom), (left, right) = padding
    return {
        **{
            f"{name}_{axis}": size
            for name, sizes in pairs.items()
            for axis, size in zip("hw", sizes, strict=True)
        },
        "padding": "EXPLICIT",
        "explicit_padding": (top, left, bottom, right),
    }
