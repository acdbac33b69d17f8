"""Norms. ENN's need every weight, as a constant; the core decomposes those that are refused."""

import math

import numpy as np

from offramp.sdk import FLOAT16_MAX, Builder, Value, ops, register_node_visitor
from offramp_enn.visitors.tensor import Tensor, weights


def _vectors(x: Tensor, axis: int, **operands: Value | None) -> list[Tensor]:
    """The operands as constants along `axis`. A missing weight is ones, a missing bias zeros."""
    graph, size = x.graph, int(x.shape[axis])
    weights(graph, **operands)
    values = [
        graph.constant(np.full(size, name == "weight"), x.dtype) if value is None else value
        for name, value in operands.items()
    ]
    return [Tensor(graph, value).reshape([size]) for value in values]


def _image(graph: Builder, value: Value) -> Tensor:
    """(N, C, ...) as NCHW, the one layout in which ENN is told where the channels are."""
    x = Tensor(graph, value)
    return x if x.rank == 4 else x.reshape((*x.shape[:2], math.prod(x.shape[2:]), 1))


def _rows(graph: Builder, node: ops.LayerNorm | ops.RmsNorm) -> Tensor:
    """The input with the normalized axes flattened, since ENN normalizes only the last."""
    shape, first = node.input.shape, node.axes[0]
    return Tensor(graph, node.input).reshape((*shape[:first], math.prod(shape[first:])))


@register_node_visitor
def batch_norm(node: ops.BatchNorm, graph: Builder) -> None:
    # The decomposition folds the variance into a scale, which half precision can hold.
    variance = weights(graph, variance=node.variance)[0].data
    graph.require(
        np.all((variance <= FLOAT16_MAX) & (variance + node.eps >= 2**-18)),
        "a variance is beyond half precision's range",
    )
    x = _image(graph, node.input)
    vectors = _vectors(
        x, 1, weight=node.weight, bias=node.bias, mean=node.mean, variance=node.variance
    )
    x.op("BatchNormalization", *vectors, epsilon=float(node.eps)).store(node.output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = _image(graph, node.input)
    vectors = _vectors(x, 1, weight=node.weight, bias=node.bias)
    x.op("GROUPNORM", *vectors, num_groups=node.groups, epsilon=float(node.eps)).store(node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    x = _rows(graph, node)
    vectors = _vectors(x, -1, weight=node.weight, bias=node.bias)
    x.op("LAYERNORM", *vectors, epsilon=float(node.eps)).store(node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x, eps = _rows(graph, node), float(node.eps)
    (weight,) = _vectors(x, -1, weight=node.weight)
    result = x.op("RMSNORM", weight, normalize_shape=x.shape[-1:], param_num=2, epsilon=eps)
    result.store(node.output)
