"""Norms. ENN's need every weight, as a constant; the core decomposes those that are refused."""

import math

import numpy as np

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_enn.dtypes import LARGEST
from offramp_enn.visitors.common import as_image, assign, weights


def _vectors(graph: Builder, x: Value, size: Dim, **operands: Value | None) -> list[Value]:
    """The operands as flat constants. A missing weight is ones, and a missing bias zeros."""
    weights(graph, **operands)
    return [
        graph.constant(np.full(int(size), name == "weight"), x.dtype)
        if value is None
        else graph.reshape(value, [size])
        for name, value in operands.items()
    ]


def _rows(graph: Builder, node: ops.LayerNorm | ops.RmsNorm) -> Value:
    """The input with the normalized axes made one, since ENN normalizes only the last."""
    shape, first = node.input.shape, node.axes[0]
    return graph.reshape(node.input, (*shape[:first], math.prod(shape[first:])))


@register_node_visitor
def batch_norm(node: ops.BatchNorm, graph: Builder) -> None:
    # The decomposition folds the variance into a scale, which half precision can hold.
    variance = weights(graph, variance=node.variance)[0].data
    graph.require(
        np.all((variance <= LARGEST) & (variance + node.eps >= 2**-18)),
        "a variance is beyond half precision's range",
    )
    x = as_image(graph, node.input)
    vectors = _vectors(
        graph,
        x,
        x.shape[1],
        weight=node.weight,
        bias=node.bias,
        mean=node.mean,
        variance=node.variance,
    )
    result = graph.emit("BatchNormalization", [x, *vectors], x.shape, epsilon=float(node.eps))
    assign(graph, result, node.output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = as_image(graph, node.input)
    vectors = _vectors(graph, x, x.shape[1], weight=node.weight, bias=node.bias)
    result = graph.emit(
        "GROUPNORM", [x, *vectors], x.shape, num_groups=node.groups, epsilon=float(node.eps)
    )
    assign(graph, result, node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    x = _rows(graph, node)
    vectors = _vectors(graph, x, x.shape[-1], weight=node.weight, bias=node.bias)
    result = graph.emit("LAYERNORM", [x, *vectors], x.shape, epsilon=float(node.eps))
    assign(graph, result, node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x = _rows(graph, node)
    inputs = [x, *_vectors(graph, x, x.shape[-1], weight=node.weight)]
    result = graph.emit(
        "RMSNORM",
        inputs,
        x.shape,
        normalize_shape=x.shape[-1:],
        param_num=2,
        epsilon=float(node.eps),
    )
    assign(graph, result, node.output)
