"""Gather, scatter and advanced indexing.

MPSGraph reads zeros at an index that is out of range, where PyTorch raises. So the graph checks
every index, and reports a bad one through an extra output.
"""

import math
from collections.abc import Sequence

from offramp.sdk import Builder, Dim, Value, broadcast_shapes, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import INDEX


def checked_indices(graph: Builder, indices: Value, size: Dim, *, wraps: bool) -> Tensor:
    """The indices as int32, none of them negative."""
    graph.require(indices.dtype in INDEX, f"indices of {indices.dtype}: only int32 and int64")
    if indices.is_constant and isinstance(size, int):
        return Tensor(graph, graph.constant_indices(indices, size, wraps=wraps))
    given = Tensor(graph, indices)
    if wraps:
        given = given.masked_fill(given < 0, given + size)
    safe = given.maximum(0).minimum(size - 1)
    extent = f" for an axis of size {size}" if isinstance(size, int) else ""
    return safe.to("int32").checked(safe.ne(given), f"an index is out of range{extent}")


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    indices = checked_indices(graph, node.indices, node.input.shape[node.axis], wraps=node.wraps)
    Tensor(graph, node.input).take(indices, node.axis).store(node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    x = Tensor(graph, node.input)
    indices = checked_indices(graph, node.indices, x.shape[node.axis], wraps=False)
    for other, size in enumerate(indices.shape):
        if other != node.axis:
            x = x.slice(other, 0, size)
    (x, axis), (indices, _) = x.fit_rank(node.axis), indices.fit_rank(node.axis)
    x.op("gatherAlongAxis", indices, shape=indices.shape, axis=axis).store(node.output)


class _RowIndex:
    """Advanced indexing, as a gather of rows from the input with its indexed axes moved first."""

    def __init__(self, x: Tensor, indices: Sequence[Value | None], wraps: bool = True) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        rest = [x.shape[axis] for axis in others]
        self.order = axes + others
        self.matrix = x.permute(self.order).reshape(
            (math.prod(x.shape[axis] for axis in axes), math.prod(rest))
        )
        self.rows, *later = (
            checked_indices(x.graph, given[a], x.shape[a], wraps=wraps) for a in axes
        )
        for axis, index in zip(axes[1:], later, strict=True):
            self.rows = self.rows * x.shape[axis] + index
        self.shape = (*broadcast_shapes(*(index.shape for index in given.values())), *rest)
        # Adjacent indexed axes keep their place in the result. Others move to its front.
        count, ahead = self.rows.rank, axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.result_order = [
            *range(count, count + ahead),
            *range(count),
            *range(count + ahead, len(self.shape)),
        ]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@register_node_visitor
def index(node: ops.Index, graph: Builder) -> None:
    selection = _RowIndex(Tensor(graph, node.input), node.indices)
    taken = selection.matrix.take(selection.rows, 0).reshape(selection.shape)
    taken.permute(selection.result_order).store(node.output)


def _scatter(x: Tensor, updates: Tensor, rows: Tensor, *, add: bool) -> Tensor:
    """Scatter into rows of `x`. Only for float32: MPSGraph rounds other dtypes through it."""
    count = math.prod(rows.shape)
    updates, rows = updates.reshape(x.resized(0, count)), rows.reshape((count,))
    return x.op("scatter", updates, rows, axis=0, mode="Add" if add else "Set")


@register_node_visitor
def index_put(node: ops.IndexPut, graph: Builder) -> None:
    x = Tensor.floating(graph, node.input)
    selection = _RowIndex(x, node.indices, node.wraps)
    shape = [selection.shape[axis] for axis in selection.result_order]
    values = Tensor.floating(graph, node.values)
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    values = values.permute(_inverse(selection.result_order))
    written = _scatter(selection.matrix, values, selection.rows, add=node.accumulate)
    written = written.reshape([x.shape[axis] for axis in selection.order])
    written.permute(_inverse(selection.order)).store(node.output)


@register_node_visitor(
    target=("aten.scatter.src", "aten.scatter.value", "aten.scatter_add.default")
)
def scatter(node: ops.Call, graph: Builder) -> None:
    x = Tensor.floating(graph, node["self"])
    x = x.with_rank(max(x.rank, 1))
    axis = node["dim"] % x.rank
    indices = checked_indices(graph, node["index"], x.shape[axis], wraps=False).with_rank(x.rank)
    if node.op == "aten.scatter.value":
        updates = x.like(node["value"]).expand(indices.shape)
    else:
        updates = Tensor.floating(graph, node["src"]).with_rank(x.rank)
    flat_indices = indices * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        updates = updates.slice(other, 0, size)
        if other != axis:
            offsets = Tensor.arange(graph, size) * math.prod(x.shape[other + 1 :])
            flat_indices = flat_indices + offsets.reshape((size, *[1] * (x.rank - other - 1)))
    flat = x.reshape((math.prod(x.shape),))
    _scatter(flat, updates, flat_indices, add=node.op == "aten.scatter_add.default").store(
        node.output
    )
