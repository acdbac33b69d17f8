"""Pieces that visitors of several families build on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offramp.sdk import Builder, Dim, Value, broadcast_shapes
from offramp_enn.dtypes import FLOATS
from offramp_enn.shapes import dims


def assign(graph: Builder, result: Value, output: Value) -> None:
    """Make `result`, in any shape, a node's `output`. The serializer drops needless copies."""
    graph.add("RESHAPE", [result], [output], new_shape=dims(output))


def write(
    graph: Builder,
    type: str,
    inputs: Sequence[Value],
    shape: Sequence[Dim],
    output: Value,
    **parameters: Any,
) -> None:
    """Record an operation whose result, of `shape`, is a node's `output` once reshaped."""
    result = output.like(shape)
    graph.add(type, inputs, [result], **parameters)
    assign(graph, result, output)


def scalar(graph: Builder, number: float, dtype: str) -> Value:
    graph.require(
        dtype in FLOATS, f"{dtype}: ENN computes this in floats, and not in exact integers"
    )
    return graph.constant(number, dtype)


def resized(value: Value, axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    """The shape of `value`, with `sizes` in place of one axis."""
    return (*value.shape[:axis], *sizes, *value.shape[axis + 1 :])


def as_image(graph: Builder, x: Value) -> Value:
    """(N, C, ...) as NCHW, the one layout in which ENN is told where the channels are."""
    return x if x.rank == 4 else graph.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]), 1))


def combine(graph: Builder, type: str, left: Value | float, right: Value | float) -> Value:
    """A binary operator's result. At most one operand is a number."""
    dtype = next(operand.dtype for operand in (left, right) if isinstance(operand, Value))
    operands = [x if isinstance(x, Value) else scalar(graph, x, dtype) for x in (left, right)]
    shape = broadcast_shapes(*(x.shape for x in operands))
    return graph.emit(type, aligned(graph, operands, len(shape)), shape)


def aligned(graph: Builder, operands: Sequence[Value], rank: int) -> list[Value]:
    """All but scalars at one rank, and so in one layout: the compiler may reorder NCHW's axes."""
    return [graph.reshape(x, (1,) * (rank - x.rank) + x.shape) if x.rank else x for x in operands]


def take(graph: Builder, x: Value, axis: int, positions: ArrayLike) -> Value:
    """The entries of `axis` at a fixed list of positions."""
    indices = graph.constant(positions, "int32")
    return graph.emit("GATHER", [x, indices], resized(x, axis, indices.numel), axis=axis)


def concat(graph: Builder, parts: Sequence[Value], axis: int) -> Value:
    """`parts` joined, in steps if need be: one CONCAT takes at most one constant."""
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0], axis, sum(part.shape[axis] for part in parts))
    if all(part.is_constant for part in parts):
        return graph.derive(lambda *data: np.concatenate(data, axis), parts, shape, parts[0].dtype)
    pending: list[Value] = []
    for part in parts:
        if part.is_constant and any(earlier.is_constant for earlier in pending):
            if len(pending) == 1:
                pending = [concat(graph, [*pending, part], axis)]
                continue
            pending = [_concat(graph, pending, axis)]
        pending.append(part)
    return _concat(graph, pending, axis)


def _concat(graph: Builder, parts: Sequence[Value], axis: int) -> Value:
    shape = resized(parts[0], axis, sum(part.shape[axis] for part in parts))
    return graph.emit("CONCAT", parts, shape, **concat_parameters(parts, axis))


def concat_parameters(parts: Sequence[Value], axis: int) -> dict[str, int]:
    constants = [position for position, part in enumerate(parts) if part.is_constant]
    return {"axis": axis, "constant_index": constants[0]} if constants else {"axis": axis}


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
