"""Shape operations, padding, `full` and `arange`."""

import numpy as np

from offramp.sdk import Builder, Dim, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor, pad


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    Tensor(graph, node.input).store(node.output)


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    # Not `Tensor.permute`, which would store a transposed copy of a large constant.
    x = Tensor(graph, node.input)
    if list(node.axes) != sorted(node.axes):
        x = x.op("transpose", shape=node.output.shape, permutation=node.axes)
    x.store(node.output)


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    Tensor(graph, node.input).expand(node.output.shape).store(node.output)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    count = node.output.shape[node.axis]
    # A step may be as large as int64, when only one element is taken.
    step = node.step if node.step == 1 or count != 1 else 1
    Tensor(graph, node.input).slice(node.axis, node.start, count, step).store(node.output)


@register_node_visitor
def select(node: ops.Select, graph: Builder) -> None:
    Tensor(graph, node.input).slice(node.axis, node.index, 1).store(node.output)


@register_node_visitor
def split(node: ops.Split, graph: Builder) -> None:
    start: Dim = 0
    for piece in node.outputs:
        Tensor(graph, node.input).slice(node.axis, start, piece.shape[node.axis]).store(piece)
        start += piece.shape[node.axis]


@register_node_visitor
def concatenate(node: ops.Concat, graph: Builder) -> None:
    Tensor.concat([Tensor(graph, value) for value in node.inputs], node.axis).store(node.output)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    x = Tensor(graph, node.input)
    (x.op("reverse", axes=node.axes) if node.axes else x).store(node.output)


@register_node_visitor
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    graph.add("depthToSpace", [node.input], [node.output], blockSize=node.factor)


def _border(x: Tensor, mode: str, axis: int, size: Dim, *, leading: bool) -> Tensor:
    last = x.shape[axis] - 1
    if mode == "replicate":
        return x.slice(axis, 0 if leading else last, 1).expand(x.resized(axis, size))
    return x.slice(axis, 1 if leading else last - size, size).op("reverse", axes=(axis,))


@register_node_visitor
def pad_(node: ops.Pad, graph: Builder) -> None:
    x = Tensor(graph, node.input)
    if node.mode == "constant":
        pad(x, node.padding, node.value).store(node.output)
        return
    for axis, (before, after) in enumerate(node.padding):
        first = [_border(x, node.mode, axis, before, leading=True)] if before != 0 else []
        last = [_border(x, node.mode, axis, after, leading=False)] if after != 0 else []
        x = Tensor.concat([*first, x, *last], axis)
    x.store(node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    x, source, axis = Tensor(graph, node.input), Tensor(graph, node.source), node.axis
    size, count = x.shape[axis], source.shape[axis]
    if node.step == 1:
        end = node.start + count
        result = Tensor.concat(
            [x.slice(axis, 0, node.start), source, x.slice(axis, end, size - end)], axis
        )
    else:
        order = np.arange(int(size))
        order[int(node.start) :: node.step][: int(count)] = int(size) + np.arange(int(count))
        result = Tensor.concat([x, source], axis).take(order, axis)
    result.store(node.output)


@register_node_visitor
def full(node: ops.Full, graph: Builder) -> None:
    Tensor.scalar(graph, node.value, node.output.dtype).expand(node.output.shape).store(node.output)


@register_node_visitor
def arange(node: ops.Arange, graph: Builder) -> None:
    integral = not isinstance(node.start, float) and not isinstance(node.step, float)
    steps = Tensor.arange(graph, node.output.shape[0]).to("int64" if integral else "float32")
    (steps * node.step + node.start).store(node.output)
