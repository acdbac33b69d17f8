"""Reading and writing by index.

MPSGraph reads zeros at an index that is out of range, where PyTorch raises. So the graph checks
every index, and reports a bad one through a result of its own.
"""

import math
from collections.abc import Sequence

from offramp.sdk import Builder, Dim, Value, broadcast_shapes, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import INDEX


def in_range(graph: Builder, indices: Value, size: Dim, *, wraps: bool) -> Tensor:
    """The indices as int32, none of them negative."""
    graph.require(indices.dtype in INDEX, f"indices of {indices.dtype}: only int32 and int64")
    if indices.is_constant and isinstance(size, int):
        return Tensor(graph, graph.constant_indices(indices, size, wraps=wraps))
    given = Tensor(graph, indices)
    if wraps:
        given = given.unless(given < 0, given + size)
    safe = given.maximum(0).minimum(size - 1)
    extent = f" for an axis of size {size}" if isinstance(size, int) else ""
    return safe.to("int32").guarded(safe.differs(given), f"an index is out of range{extent}")


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    indices = in_range(graph, node.indices, node.input.shape[node.axis], wraps=node.wraps)
    Tensor(graph, node.input).take(indices, node.axis).store(node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    x = Tensor(graph, node.input)
    indices = in_range(graph, node.indices, x.shape[node.axis], wraps=False)
    for other, size in enumerate(indices.shape):
        if other != node.axis:
            x = x.slice(other, 0, size)
    (x, axis), (indices, _) = x.around(node.axis), indices.around(node.axis)
    x.op("gatherAlongAxis", indices, shape=indices.shape, axis=axis).store(node.output)


class _Selection:
    """Advanced indexing, as a choice of rows from the input with its indexed axes first."""

    def __init__(self, x: Tensor, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        rest = [x.shape[axis] for axis in others]
        self.order = axes + others
        self.matrix = x.permute(self.order).reshape(
            (math.prod(x.shape[axis] for axis in axes), math.prod(rest))
        )
        self.rows, *later = (in_range(x.graph, given[a], x.shape[a], wraps=True) for a in axes)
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
    chosen = _Selection(Tensor(graph, node.input), node.indices)
    taken = chosen.matrix.take(chosen.rows, 0).reshape(chosen.shape)
    taken.permute(chosen.result_order).store(node.output)


def _scatter(x: Tensor, updates: Tensor, rows: Tensor, *, add: bool) -> Tensor:
    """Writes over rows of `x`. It is for float32 alone, through which MPSGraph rounds the rest."""
    count = math.prod(rows.shape)
    updates, rows = updates.reshape(x.resized(0, count)), rows.reshape((count,))
    return x.op("scatter", updates, rows, axis=0, mode="Add" if add else "Set")


@register_node_visitor
def index_put(node: ops.IndexPut, graph: Builder) -> None:
    x = Tensor.real(graph, node.input)
    chosen = _Selection(x, node.indices)
    shape = [chosen.shape[axis] for axis in chosen.result_order]
    values = Tensor.real(graph, node.values)
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    values = values.permute(_inverse(chosen.result_order))
    written = _scatter(chosen.matrix, values, chosen.rows, add=node.accumulate)
    written = written.reshape([x.shape[axis] for axis in chosen.order])
    written.permute(_inverse(chosen.order)).store(node.output)


@register_node_visitor(
    target=("aten.scatter.src", "aten.scatter.value", "aten.scatter_add.default")
)
def scatter(node: ops.Call, graph: Builder) -> None:
    x = Tensor.real(graph, node["self"])
    x = x.with_rank(max(x.rank, 1))
    axis = node["dim"] % x.rank
    indices = in_range(graph, node["index"], x.shape[axis], wraps=False).with_rank(x.rank)
    if node.op == "aten.scatter.value":
        updates = x.like(node["value"]).expand(indices.shape)
    else:
        updates = Tensor.real(graph, node["src"]).with_rank(x.rank)
    places = indices * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        updates = updates.slice(other, 0, size)
        if other != axis:
            offsets = Tensor.positions(graph, size) * math.prod(x.shape[other + 1 :])
            places = places + offsets.reshape((size, *[1] * (x.rank - other - 1)))
    flat = x.reshape((math.prod(x.shape),))
    _scatter(flat, updates, places, add=node.op == "aten.scatter_add.default").store(node.output)
