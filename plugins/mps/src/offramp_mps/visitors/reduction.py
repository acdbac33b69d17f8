"""Reductions, scans and top-k."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import INDEX

_MIN_OR_MAX = {"max": "max", "min": "min", "any": "max", "all": "min"}


def scan(x: Tensor, type: str, axis: int) -> Tensor:
    folded, at = x.fit_rank(axis)
    return folded.op(type, axis=at).reshape(x.shape)


def _sum_operand(graph: Builder, value: Value) -> Tensor:
    x = Tensor.upcast(graph, value)
    graph.require(
        x.is_float or x.dtype in INDEX, f"MPSGraph's sums and products of {x.dtype} do not wrap"
    )
    return x


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    _ = node.keepdim  # The output's shape carries it.
    if node.function in _MIN_OR_MAX:
        result = Tensor.upcast(graph, node.input).reduce(_MIN_OR_MAX[node.function], node.axes)
    elif node.function in ("sum", "prod"):
        result = _sum_operand(graph, node.input).reduce(node.function, node.axes)
    else:
        result = Tensor.floating(graph, node.input).reduce("mean", node.axes)
    result.store(node.output)


@register_node_visitor
def arg_reduce(node: ops.ArgReduce, graph: Builder) -> None:
    """The first index of the maximum or minimum. MPSGraph's own argmax ignores NaN."""
    _ = node.keepdim
    x, axis = Tensor.upcast(graph, node.input).widen_integers().fit_rank(node.axis)
    count = x.shape[axis]
    hit = x.eq(x.reduce(node.function, (axis,)))
    if x.is_float:
        hit = hit | x.unary("isnan")
    positions = Tensor.arange(graph, count).reshape((count, *[1] * (x.rank - axis - 1)))
    positions.where(hit, count).reduce("min", (axis,)).store(node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    # PyTorch's sum starts at +0.0, so it is never -0.0.
    (scan(_sum_operand(graph, node.input), "cumulativeSum", node.axis) + 0).store(node.output)


@register_node_visitor(target="aten.cumprod.default")
def cumprod(node: ops.Call, graph: Builder) -> None:
    source, _ = node["self"], node["dtype"]
    x = _sum_operand(graph, Tensor(graph, source).to(node.output.dtype).value)
    x = x.with_rank(max(x.rank, 1))
    scan(x, "cumulativeProduct", node["dim"] % x.rank).store(node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    x = Tensor.floating(graph, node.input)
    if node.log:
        shifted = x - x.reduce("max", (node.axis,))
        result = shifted - shifted.unary("exp").reduce("sum", (node.axis,)).unary("log")
    else:
        result = scan(x, "softMax", node.axis)
    result.store(node.output)


@register_node_visitor
def top_k(node: ops.TopK, graph: Builder) -> None:
    x, axis = Tensor.upcast(graph, node.input).widen_integers().fit_rank(node.axis)
    # PyTorch sorts NaN above infinity. MPSGraph's order is undocumented, so replace NaN.
    keys = x
    if x.is_float:
        # NaN becomes inf, and inf the largest float. Rows that hold that float are halved first.
        largest = float(np.finfo(np.float32).max)
        has_largest = x.eq(largest).reduce("max", (axis,)).to("bool")
        keys = (
            x.masked_fill(has_largest, x * 0.5)
            .minimum(largest)
            .masked_fill(x.unary("isnan"), math.inf)
        )
    shape = x.resized(axis, node.k)
    _, positions = keys.with_indices("topK" if node.largest else "bottomK", shape, axis=axis)
    x.op("gatherAlongAxis", positions, shape=shape, axis=axis).store(node.output)
    if node.indices_output is not None:
        positions.store(node.indices_output)
