"""Reductions, scans and top-k."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import INDEX

_EXTREMES = {"max": "max", "min": "min", "any": "max", "all": "min"}
_TOTALS = {"sum": "reductionSum", "prod": "reductionProduct"}


def scan(x: Tensor, type: str, axis: int) -> Tensor:
    folded, at = x.around(axis)
    return folded.op(type, axis=at).reshape(x.shape)


def _addends(graph: Builder, value: Value) -> Tensor:
    x = Tensor.wide(graph, value)
    graph.require(x.is_float or x.dtype in INDEX, f"MPSGraph's totals of {x.dtype} do not wrap")
    return x


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    _ = node.keepdim  # The output's shape carries it.
    if node.function in _EXTREMES:
        result = Tensor.wide(graph, node.input).extreme(_EXTREMES[node.function], node.axes)
    elif node.function in _TOTALS:
        result = _addends(graph, node.input).reduce(_TOTALS[node.function], node.axes)
    else:
        result = Tensor.real(graph, node.input).reduce("mean", node.axes)
    result.store(node.output)


@register_node_visitor
def arg_reduce(node: ops.ArgReduce, graph: Builder) -> None:
    """The first position that holds the extreme. MPSGraph's own argmax passes over NaN."""
    _ = node.keepdim
    x, axis = Tensor.wide(graph, node.input).reducible().around(node.axis)
    count = x.shape[axis]
    hit = x.equals(x.extreme(node.function, (axis,)))
    if x.is_float:
        hit = hit | x.op("isNaN")
    positions = Tensor.positions(graph, count).reshape((count, *[1] * (x.rank - axis - 1)))
    positions.like(count).unless(hit, positions).extreme("min", (axis,)).store(node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    scan(_addends(graph, node.input), "cumulativeSum", node.axis).store(node.output)


@register_node_visitor(target="aten.cumprod.default")
def cumprod(node: ops.Call, graph: Builder) -> None:
    source, _ = node["self"], node["dtype"]
    x = _addends(graph, Tensor(graph, source).to(node.output.dtype).value)
    x = x.with_rank(max(x.rank, 1))
    scan(x, "cumulativeProduct", node["dim"] % x.rank).store(node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    x = Tensor.real(graph, node.input)
    if node.log:
        shifted = x - x.extreme("max", (node.axis,))
        result = shifted - shifted.op("exponent").reduce("reductionSum", (node.axis,)).op(
            "logarithm"
        )
    else:
        result = scan(x, "softMax", node.axis)
    result.store(node.output)


@register_node_visitor
def top_k(node: ops.TopK, graph: Builder) -> None:
    x, axis = Tensor.wide(graph, node.input).reducible().around(node.axis)
    # PyTorch ranks NaN above infinity. Apple does not say where MPSGraph does, so it sees none.
    keys = x
    if x.is_float:
        # Infinity moves down to the largest float. A row that holds that one is halved first.
        largest = float(np.finfo(np.float32).max)
        crowded = x.equals(largest).extreme("max", (axis,)).to("bool")
        keys = x.unless(crowded, x * 0.5).minimum(largest).unless(x.op("isNaN"), math.inf)
    shape = x.resized(axis, node.k)
    _, places = keys.with_indices("topK" if node.largest else "bottomK", shape, axis=axis)
    x.op("gatherAlongAxis", places, shape=shape, axis=axis).store(node.output)
    if node.indices_output is not None:
        places.store(node.indices_output)
