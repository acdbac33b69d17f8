"""Shape ops, padding and look-ups."""

from typing import Literal

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import elementwise, require_float

_NUMPY_PAD_MODES: dict[str, Literal["reflect", "edge"]] = {
    "reflect": "reflect",
    "replicate": "edge",
}
_CHANNELS_SLOWEST = 1


def _require_movable(graph: Builder, value: Value) -> None:
    if value.dtype != "bool":
        emit.require_number(graph, value)


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    _require_movable(graph, node.input)
    emit.copy(graph, node.input, node.output)


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    _require_movable(graph, node.input)
    graph.add("Transpose", [node.input], [node.output], perm=node.axes or (0,))


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    _require_movable(graph, node.input)
    emit.copy(graph, emit.expand(graph, node.input, node.output.fixed_shape), node.output)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    emit.require_number(graph, node.input)
    kept = emit.every(node.step, node.output.fixed_shape[node.axis], int(node.start))
    emit.strided_slice(graph, node.input, {node.axis: kept}, node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    """Join the source on behind the input, and pick each position from the one or the other."""
    require_float(graph, node.input)
    emit.require_in_range(graph, node.input, node.source)
    axis, shape = node.axis, list(node.input.fixed_shape)
    size, count = shape[axis], node.source.fixed_shape[axis]
    shape[axis] += count
    joined = graph.value(shape, node.input.dtype)
    graph.visit(ops.Concat(inputs=(node.input, node.source), axis=axis, output=joined))
    picks = np.arange(size)
    picks[emit.every(node.step, count, int(node.start))] = size + np.arange(count)
    graph.visit(
        ops.Gather(
            input=joined, indices=graph.constant(picks, "int32"), axis=axis, output=node.output
        )
    )


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    emit.require_number(graph, node.input)
    backwards = {axis: range(size)[::-1] for axis, size in enumerate(node.input.fixed_shape)}
    picks = {axis: run for axis, run in backwards.items() if axis in node.axes}
    emit.strided_slice(graph, node.input, picks, node.output)


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    _require_movable(graph, node.output)
    emit.require_in_range(graph, *node.inputs)
    *parts, last = node.inputs
    fills = last.is_constant and last.dtype in emit.FLOATS and last.data.min() == last.data.max()
    if not (fills and node.axis == last.rank - 1):
        graph.add("Concat", node.inputs, [node.output], axis=node.axis)
        return
    # The compiler would turn this into the padding that it gets wrong.
    *leading, width = node.output.fixed_shape
    extra = last.fixed_shape[-1]
    x = (
        graph.emit("Concat", parts, (*leading, width - extra), axis=node.axis)
        if parts[1:]
        else parts[0]
    )
    padding = [*[(0, 0)] * len(leading), (0, extra)]
    emit.copy(graph, emit.pad(graph, x, padding, float(last.data.flat[0])), node.output)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    require_float(graph, node.input)
    if node.mode == "constant":
        emit.require_in_range(graph, graph.constant(node.value))
    emit.copy(graph, padded(graph, node), node.output)


def padded(graph: Builder, node: ops.Pad) -> Value:
    """The padded input, of the input's own type."""
    x, padding = node.input, [(int(before), int(after)) for before, after in node.padding]
    if node.mode == "constant":
        return emit.pad(graph, x, padding, node.value)
    # The native edge mode reads stray memory on the last axis, so both modes are look-ups.
    for axis, ends in enumerate(padding):
        if any(ends):
            picks = np.pad(np.arange(x.fixed_shape[axis]), ends, _NUMPY_PAD_MODES[node.mode])
            x = emit.take(graph, x, picks, axis)
    return x


@register_node_visitor(channels_last=True)
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    require_float(graph, node.input)
    block = (node.factor, node.factor)
    graph.add("DepthToSpace", [node.input], [node.output], block_size=block, mode=_CHANNELS_SLOWEST)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    require_float(graph, node.input)
    # On any axis but the first of a matrix, the native op often picks the wrong entries.
    table = emit.around(graph, node.input, node.axis)
    outer, size, inner = table.fixed_shape
    count = int(node.indices.numel)
    indices = _indices(graph, node.indices, size, node.wraps, (count,))
    table = graph.permute(table, (1, 0, 2)) if outer > 1 else table
    operands = [graph.reshape(table, (size, outer * inner)), indices]
    rows = graph.emit("Gather", operands, (count, outer * inner), axis=0)
    if outer > 1:
        rows = graph.permute(graph.reshape(rows, (count, outer, inner)), (1, 0, 2))
    emit.copy(graph, rows, node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(
        0 < node.input.rank == node.indices.rank <= emit.SAFE_RANK, "only operands of rank 1 to 4"
    )
    indices = _indices(
        graph, node.indices, node.input.fixed_shape[node.axis], False, node.indices.fixed_shape
    )
    used = {axis: range(size) for axis, size in enumerate(indices.fixed_shape) if axis != node.axis}
    table = emit.strided_slice(graph, node.input, used)
    graph.add("GatherElements", [table, indices], [node.output], axis=node.axis)


def _indices(
    graph: Builder, indices: Value, size: int, wraps: bool, shape: tuple[int, ...]
) -> Value:
    """`indices` as QNN takes them: int32, and not negative."""
    if indices.is_constant:
        return graph.reshape(graph.constant_indices(indices, size, wraps=wraps), shape)
    start = -size if wraps else 0
    # The NPU does not notice every index that is out of range: see `offramp_qnn.indices`.
    narrow = graph.value(shape, "int32")
    if indices.dtype == "int64":
        cast = graph.value(indices.shape, "int32")
        graph.add("Cast", [indices], [cast], _index_range=(start, size))
        emit.copy(graph, cast, narrow)
    else:
        graph.add("Reshape", [indices], [narrow], _index_range=(start, size))
    if not wraps:
        return narrow
    negative = elementwise(graph, "Less", narrow, 0)
    wrapped = elementwise(graph, "Add", narrow, size)
    return elementwise(graph, "Select", negative, wrapped, narrow)
