"""Reshaping, slicing, joining and padding."""

import numpy as np

from offramp.sdk import Builder, Dim, ops, register_node_visitor
from offramp_xnnpack.binding import MAX_CONCATENATED
from offramp_xnnpack.visitors.tensor import Tensor

_MAX_RUNS = 64


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    Tensor.of(graph, node.input).store(node.output)


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    Tensor.of(graph, node.input).permute(node.axes).store(node.output)


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    Tensor.of(graph, node.input).expand(node.output.shape).store(node.output)


@register_node_visitor
def full(node: ops.Full, graph: Builder) -> None:
    graph.require(node.output.dtype == "float32", "XNNPACK fills only with floats")
    Tensor.full(graph, node.output.shape, node.value).store(node.output)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    count = node.output.shape[node.axis]
    Tensor.of(graph, node.input).slice(node.axis, node.start, count, node.step).store(node.output)


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    Tensor.concat([Tensor.of(graph, value) for value in node.inputs], node.axis).store(node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    x, source, axis = Tensor.of(graph, node.input), Tensor.of(graph, node.source), node.axis
    count, step = source.shape[axis], node.step
    span = (count - 1) * step + 1
    if step > 1 and count != 1:
        rows = x.slice(axis, node.start, span).pad({axis: (0, step - 1)}).around(axis, count, step)
        rows = Tensor.concat([source.around(axis, count, 1), rows.slice(2, 1, step - 1)], 2)
        source = rows.reshape(x.resized(axis, count * step)).slice(axis, 0, span)
    end = node.start + span
    parts = x.slice(axis, 0, node.start), source, x.slice(axis, end, x.shape[axis] - end)
    Tensor.concat(parts, axis).store(node.output)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    for axis in node.axes:
        x = flipped(x, axis)
    x.store(node.output)


def flipped(x: Tensor, axis: int) -> Tensor:
    """Reverse a few blocks, then the inside of all of them at once, in log(size) steps."""
    size = int(x.shape[axis])
    if x.is_constant:
        return Tensor.of(x.graph, x.graph.derive(lambda a: np.flip(a, axis), [x.value], x.shape))
    if size <= MAX_CONCATENATED:
        return Tensor.concat([x.slice(axis, i, 1) for i in reversed(range(size))], axis)
    spare = -size % MAX_CONCATENATED
    padded = x.pad({axis: (spare, 0)})
    blocks = padded.around(axis, MAX_CONCATENATED, (size + spare) // MAX_CONCATENATED)
    return flipped(flipped(blocks, 1), 2).reshape(padded.shape).slice(axis, 0, size)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    if node.mode == "constant":
        fill = bool(node.value) if node.output.dtype == "bool" else node.value
        x.pad(dict(enumerate(node.padding)), float(fill)).store(node.output)
        return

    def border(x: Tensor, axis: int, count: Dim, edge: Dim, mirror: Dim) -> list[Tensor]:
        if count == 0:
            return []
        if node.mode == "reflect":
            return [flipped(x.slice(axis, mirror, count), axis)]
        return [x.slice(axis, edge, 1).expand(x.resized(axis, count))]

    for axis, (before, after) in enumerate(node.padding):
        last = x.shape[axis] - 1
        head, tail = border(x, axis, before, 0, 1), border(x, axis, after, last, last - after)
        x = Tensor.concat([*head, x, *tail], axis)
    x.store(node.output)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    """Constant indices, as slices of evenly spaced runs."""
    x, axis = Tensor.of(graph, node.input), node.axis
    indices = graph.constant_indices(node.indices, x.shape[axis], wraps=node.wraps).data.ravel()
    runs: list[Tensor] = []
    while indices.size:
        graph.require(
            len(runs) < _MAX_RUNS, f"the indices must form at most {_MAX_RUNS} evenly spaced runs"
        )
        steps = np.diff(indices)
        step = int(steps[0]) if steps.size else 1
        count = int(np.append(steps != step, True).argmax()) + 1
        if step == 0:
            runs.append(x.slice(axis, int(indices[0]), 1).expand(x.resized(axis, count)))
        else:
            count = 1 if count == 2 and step != 1 else count
            run = x.slice(axis, int(indices[:count].min()), count, abs(step))
            runs.append(run if step > 0 else flipped(run, axis))
        indices = indices[count:]
    Tensor.concat(runs, axis).store(node.output)
