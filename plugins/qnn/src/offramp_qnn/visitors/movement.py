"""Shape ops, padding and look-ups."""

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import dims, elementwise, record, require_float

_NUMPY_PAD_MODES = {"reflect": "reflect", "replicate": "edge"}
_CHANNELS_SLOWEST = 1


def _require_movable(graph: Builder, value: Value) -> None:
    if value.dtype != "bool":
        require_float(graph, value)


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
    shape = (1,) * (node.output.rank - node.input.rank) + dims(node.input)
    multiples = [wanted // size for wanted, size in zip(dims(node.output), shape, strict=True)]
    graph.add("Tile", [graph.reshape(node.input, shape)], [node.output], multiples=multiples or [1])


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    _require_movable(graph, node.input)
    kept = emit.every(node.step, dims(node.output)[node.axis], int(node.start))
    emit.strided_slice(graph, node.input, {node.axis: kept}, node.output)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    require_float(graph, node.input)
    backwards = {axis: range(size)[::-1] for axis, size in enumerate(dims(node.input))}
    picks = {axis: run for axis, run in backwards.items() if axis in node.axes}
    emit.strided_slice(graph, node.input, picks, node.output)


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    _require_movable(graph, node.output)
    emit.require_in_range(graph, *node.inputs)
    graph.add("Concat", node.inputs, [node.output], axis=node.axis)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    require_float(graph, node.input)
    padding = [(int(before), int(after)) for before, after in node.padding]
    if node.mode == "constant":
        emit.require_in_range(graph, graph.constant(node.value))
        emit.pad(graph, node.input, padding, node.value, node.output)
        return
    # The native edge mode reads stray memory on the last axis, so both modes are look-ups.
    graph.require(node.mode in _NUMPY_PAD_MODES, f"mode={node.mode!r}: QNN has no such padding")
    x = node.input
    for axis, ends in enumerate(padding):
        if any(ends):
            picks = np.pad(np.arange(dims(x)[axis]), ends, _NUMPY_PAD_MODES[node.mode])
            x = _take(graph, x, graph.constant(picks, "int32"), axis)
    emit.copy(graph, x, node.output)


@register_node_visitor(channels_last=True)
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    require_float(graph, node.input)
    block = (node.factor, node.factor)
    graph.add("DepthToSpace", [node.input], [node.output], block_size=block, mode=_CHANNELS_SLOWEST)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    require_float(graph, node.input)
    indices = _indices(graph, node.indices, dims(node.input)[node.axis], node.wraps)
    emit.copy(graph, _take(graph, node.input, indices, node.axis), node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(node.input.rank == node.indices.rank > 0, "operands of rank 0")
    indices = _indices(graph, node.indices, dims(node.input)[node.axis], wraps=False)
    used = {axis: range(size) for axis, size in enumerate(dims(indices)) if axis != node.axis}
    table = emit.strided_slice(graph, node.input, used)
    graph.add("GatherElements", [table, indices], [node.output], axis=node.axis)


def _take(graph: Builder, table: Value, indices: Value, axis: int) -> Value:
    shape = (*dims(table)[:axis], *(dims(indices) or (1,)), *dims(table)[axis + 1 :])
    return graph.emit("Gather", [table, indices], shape, axis=axis)


def _indices(graph: Builder, indices: Value, size: int, wraps: bool) -> Value:
    """`indices` as QNN takes them: int32, and not negative."""
    start = -size if wraps else 0
    if indices.is_constant:
        data = indices.data
        graph.require(start <= data.min() and data.max() < size, "an index is out of range")
        return graph.constant(data % size, "int32")
    # No visitor writes integers, so these are a partition's input, which the runtime can check.
    narrow = graph.value(indices.shape, "int32")
    type = "Cast" if indices.dtype == "int64" else "Reshape"
    record(graph, type, [indices], dims(indices), narrow, _index_range=(start, size))
    if not wraps:
        return narrow
    negative = elementwise(graph, "Less", narrow, graph.constant(0, "int32"))
    wrapped = elementwise(graph, "Add", narrow, graph.constant(size, "int32"))
    return elementwise(graph, "Select", negative, wrapped, narrow)
