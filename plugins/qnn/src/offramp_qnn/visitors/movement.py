"""Shape ops, slices, concatenation and padding."""

from typing import Literal

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors.tensor import (
    FLOATS,
    Tensor,
    every,
    require_float,
    require_in_range,
    require_number,
)

_NUMPY_PAD_MODES: dict[str, Literal["reflect", "edge"]] = {
    "reflect": "reflect",
    "replicate": "edge",
}
_CHANNELS_SLOWEST = 1


def _require_movable(graph: Builder, value: Value) -> Tensor:
    return Tensor(graph, value) if value.dtype == "bool" else require_number(graph, value)


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    _require_movable(graph, node.input).copy_to(node.output)


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    _require_movable(graph, node.input)
    graph.add("Transpose", [node.input], [node.output], perm=node.axes or (0,))


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    _require_movable(graph, node.input).expand(node.output.shape).copy_to(node.output)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    x = require_number(graph, node.input)
    kept = every(node.step, node.output.fixed_shape[node.axis], int(node.start))
    x.strided_slice({node.axis: kept}).store(node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    """Concatenate the input and the source, and gather each position from one of them."""
    x = require_float(graph, node.input)
    require_in_range(graph, node.input, node.source)
    axis = node.axis
    size, count = x.sizes[axis], node.source.fixed_shape[axis]
    joined = Tensor.concat([x, Tensor(graph, node.source)], axis).value
    picks = np.arange(size)
    picks[every(node.step, count, int(node.start))] = size + np.arange(count)
    indices = graph.constant(picks, "int32")
    graph.visit(ops.Gather(input=joined, indices=indices, axis=axis, output=node.output))


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    x = require_number(graph, node.input)
    x.strided_slice({axis: range(x.sizes[axis])[::-1] for axis in node.axes}).store(node.output)


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    _require_movable(graph, node.output)
    require_in_range(graph, *node.inputs)
    *parts, last = node.inputs
    fills = last.is_constant and last.dtype in FLOATS and last.data.min() == last.data.max()
    if not (fills and node.axis == last.rank - 1):
        graph.add("Concat", node.inputs, [node.output], axis=node.axis)
        return
    # The compiler would turn this into the padding that it gets wrong.
    *leading, width = node.output.fixed_shape
    extra = last.fixed_shape[-1]
    x, *others = (Tensor(graph, part) for part in parts)
    if others:
        x = x.op("Concat", *others, shape=(*leading, width - extra), axis=node.axis)
    x.pad([*[(0, 0)] * len(leading), (0, extra)], float(last.data.flat[0])).copy_to(node.output)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    require_float(graph, node.input)
    if node.mode == "constant":
        require_in_range(graph, graph.constant(node.value))
    padded(graph, node).copy_to(node.output)


def padded(graph: Builder, node: ops.Pad) -> Tensor:
    """The padded input, with the input's dtype and qparams."""
    x = Tensor(graph, node.input)
    padding = [(int(before), int(after)) for before, after in node.padding]
    if node.mode == "constant":
        return x.pad(padding, node.value)
    # The native edge mode reads stray memory on the last axis, so both modes are gathers.
    for axis, ends in enumerate(padding):
        if any(ends):
            picks = np.pad(np.arange(x.sizes[axis]), ends, _NUMPY_PAD_MODES[node.mode])
            x = x.take(picks, axis)
    return x


@register_node_visitor(channels_last=True)
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    require_float(graph, node.input)
    block = (node.factor, node.factor)
    graph.add("DepthToSpace", [node.input], [node.output], block_size=block, mode=_CHANNELS_SLOWEST)
