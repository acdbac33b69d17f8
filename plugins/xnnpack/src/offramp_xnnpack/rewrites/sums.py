"""Long sums in stages. XNNPACK adds in sequence, so its rounding error grows with the count.

The adapter does this, and not the serializer, since it depends on the sizes of a call.
"""

import math
from collections.abc import Mapping, Sequence

from offramp.sdk import Dim, Op, Subgraph, Value, evaluate
from offramp_xnnpack.binding import MAX_RANK
from offramp_xnnpack.rewrites.writer import Writer, replace_ops

_SUMS = ("reduce_sum", "reduce_mean", "reduce_sum_squared", "reduce_mean_squared")
# Maximum terms per stage. Along the last axis, vector kernels keep many partial sums.
_STRIDED_TERMS, _CONTIGUOUS_TERMS = 256, 4096
_SOFTMAX_TERMS = 1 << 15
# PyTorch's own matmul adds in sequence too, except for a matrix of few columns. Splitting a wide
# constant weight means copying it on each call, so it has the highest threshold.
_FEW_COLUMNS = 16
_NARROW_DEPTH, _WIDE_DEPTH, _CONSTANT_DEPTH = 1 << 12, 1 << 14, 1 << 16

Shapes = Sequence[tuple[Dim, ...]]


class _Stages(Writer):
    def __init__(self, op: Op, contiguous: int) -> None:
        super().__init__(op)
        self._contiguous = contiguous

    def max_terms(self, shape: Sequence[Dim], axes: Sequence[int]) -> int:
        trailing = min(axes) == len(shape) - len(axes)
        return self._contiguous if trailing else _STRIDED_TERMS


def stage_sums(graph: Subgraph, sizes: Mapping[str, int]) -> Subgraph:
    """`graph` must have been validated at these sizes."""

    def staged(op: Op) -> list[Op] | None:
        if op.type not in _STAGERS or 0 in evaluate(op.outputs[0].shape, sizes):
            return None
        return in_stages(op, [evaluate(value.shape, sizes) for value in op.inputs])

    return replace_ops(graph, staged)


def in_stages(op: Op, shapes: Shapes, contiguous: int = _CONTIGUOUS_TERMS) -> list[Op] | None:
    """What replaces `op` if it sums many terms, and their count is fixed in its inputs' `shapes`.

    One stage adds at most `contiguous` terms along the last axis.
    """
    if op.type not in _STAGERS or any(value.quantization for value in op.inputs):
        return None
    if any(0 in shape for shape in shapes):
        return None
    writer = _Stages(op, contiguous)
    _STAGERS[op.type](writer, shapes)
    return writer.finish() if writer.ops else None


def _exceeds(count: Dim, limit: int) -> bool:
    return isinstance(count, int) and count > limit


def _in_blocks(
    writer: _Stages, x: Value, shape: Sequence[Dim], axis: int, max_length: int
) -> tuple[Value, int, int]:
    """`x` padded with zeros on `axis` to whole blocks, the number of those, and their length."""
    size = int(shape[axis])
    length = next((n for n in range(max_length, max_length // 8, -1) if size % n == 0), max_length)
    if spare := -size % length:
        after = tuple(spare * (i == axis) for i in range(len(shape)))
        padded = [n + extra for n, extra in zip(shape, after, strict=True)]
        padding = {"before": (0,) * len(shape), "after": after, "value": 0.0}
        x = writer.emit("static_constant_pad", [x], padded, **padding)
    return x, (size + spare) // length, length


def _sum(
    writer: _Stages, x: Value, shape: Sequence[Dim], axes: Sequence[int], name: str = "reduce_sum"
) -> Value:
    """The axes stay, with size 1."""
    result = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if not _exceeds(math.prod(shape[axis] for axis in axes), writer.max_terms(shape, axes)):
        return writer.emit(name, [x], result, axes=tuple(axes), keep_dims=True)
    if len(axes) > 1:
        x = _sum(writer, x, shape, axes[1:], name)
        return _sum(writer, x, x.shape, axes[:1])
    (axis,) = axes
    x, count, length = _in_blocks(writer, x, shape, axis, writer.max_terms(shape, axes) // 4)
    after = [math.prod(shape[axis + 1 :])] if shape[axis + 1 :] else []
    blocks = math.prod(shape[:axis]), count, length, *after
    x = _sum(writer, writer.reshape(x, blocks), blocks, [2], name)
    return writer.reshape(_sum(writer, x, x.shape, [1]), result)


def _reduction(writer: _Stages, shapes: Shapes) -> None:
    op, (shape,) = writer.op, shapes
    axes = op.attributes["axes"]
    count = math.prod(shape[axis] for axis in axes)
    if _exceeds(count, writer.max_terms(shape, axes)):
        x = _sum(writer, op.inputs[0], shape, axes, op.type.replace("mean", "sum"))
        if "mean" in op.type:
            x = writer.emit("divide", [x, writer.number(int(count))])
        if x.rank != op.outputs[0].rank:
            writer.reshape(x, op.outputs[0].shape)


def _softmax(writer: _Stages, shapes: Shapes) -> None:
    """The kernel's inexact sum scales a whole row, so the row is normalized again."""
    (shape,) = shapes
    if _exceeds(shape[-1], _SOFTMAX_TERMS):
        rough = writer.emit("softmax", writer.op.inputs)
        writer.emit("divide", [rough, _sum(writer, rough, shape, [len(shape) - 1])])


def _matmul(writer: _Stages, shapes: Shapes) -> None:
    """Split-K: a batch of matmuls over blocks of the inner dimension, then their sum."""
    op, (left, right, *_) = writer.op, shapes
    transposed = bool(op.attributes.get("transpose_b", True))
    depth, columns = left[-1], right[-1 - transposed]
    if not _exceeds(depth, _NARROW_DEPTH) or op.outputs[0].rank >= MAX_RANK:
        return
    rows = left[-2] if len(left) > 1 else 1
    narrowest = min((n for n in (rows, columns) if isinstance(n, int)), default=_WIDE_DEPTH)
    if op.inputs[1].is_constant and _exceeds(columns, _FEW_COLUMNS):
        threshold = _CONSTANT_DEPTH
    else:
        threshold = _WIDE_DEPTH if narrowest > _FEW_COLUMNS else _NARROW_DEPTH
    # The partial products then take about as much memory as an operand.
    max_length = max(_STRIDED_TERMS, narrowest)
    if not _exceeds(depth, max(threshold, max_length)):
        return

    def batched(x: Value, shape: tuple[Dim, ...], axis: int) -> Value:
        x, count, length = _in_blocks(writer, x, shape, len(shape) + axis, max_length)
        *batch, height, width = shape if len(shape) > 1 else (1, *shape)
        if axis == -2:
            return writer.reshape(x, (*batch, count, length, width))
        x, n = writer.reshape(x, (*batch, height, count, length)), len(batch)
        return writer.transpose(x, (*range(n), n + 1, n, n + 2))

    a, b = batched(op.inputs[0], left, -1), batched(op.inputs[1], right, -1 if transposed else -2)
    partial = *op.outputs[0].shape[:-2], a.shape[-3], rows, columns
    x = writer.emit("batch_matrix_multiply", [a, b], partial, transpose_b=transposed)
    x = writer.reshape(_sum(writer, x, partial, [len(partial) - 3]), op.outputs[0].shape)
    for bias in op.inputs[2:]:
        writer.emit("add", [x, bias])


_STAGERS = {
    **dict.fromkeys(_SUMS, _reduction),
    "softmax": _softmax,
    "fully_connected": _matmul,
    "batch_matrix_multiply": _matmul,
}
