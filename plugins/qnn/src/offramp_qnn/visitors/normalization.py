"""Norms. The native ones accumulate in more than fp16, where a sum of squares would overflow."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors.tensor import SAFE_RANK, Tensor, require_float

# This many equal fp16 numbers, of 11 bits each, add up exactly in 24 bits.
_LONGEST_EXACT_SUM = 2**13


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    x = require_float(graph, node.input)
    _normalize("LayerNorm", x, node.axes[0], node.eps, node.weight, node.bias).copy_to(node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x = require_float(graph, node.input)
    _normalize("RmsNorm", x, node.axes[0], node.eps, node.weight).copy_to(node.output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = require_float(graph, node.input)
    batch, channels, *spatial = x.sizes
    groups = x.reshape((batch, node.groups, node.input.numel // batch // node.groups))
    result = _normalize("LayerNorm", groups, 2, node.eps).reshape(x.shape)
    per_channel = (channels,) + (1,) * len(spatial)
    weight, bias = (v and graph.reshape(v, per_channel) for v in (node.weight, node.bias))
    _affine(result, weight, bias).copy_to(node.output)


def _normalize(
    type: str,
    x: Tensor,
    first_axis: int,
    eps: float,
    weight: Value | None = None,
    bias: Value | None = None,
) -> Tensor:
    """Normalize over the axes from `first_axis` on."""
    graph, numel, size = x.graph, math.prod(x.sizes), math.prod(x.sizes[first_axis:])
    if size == 1:
        # The native norms are wrong over a single element, and two copies of it have its norm.
        pairs = _normalize(type, x.reshape((numel, 1)).expand((numel, 2)), 1, eps)
        return _affine(pairs.reduce("max", [1]).reshape(x.shape), weight, bias)
    rows = x.reshape((*x.shape[:first_axis], size))
    if rows.rank > SAFE_RANK:
        rows = rows.reshape((numel // size, size))
    graph.require(eps > 0, "eps=0: the native norms give 0 for 0 / 0")
    if type == "LayerNorm" and size > _LONGEST_EXACT_SUM:
        # Once centered, the sum's rounding is small beside the variance, and a flat row stays 0.
        rows = rows - rows.reduce("mean", [-1])
    # Without a weight the op passes the validator and then fails to compile.
    affine = [Tensor(graph, graph.constant(np.ones(size)))]
    if weight and weight.is_constant:
        affine, weight = [Tensor(graph, weight).reshape((size,))], None
    if bias and bias.is_constant and not weight:
        affine, bias = [*affine, Tensor(graph, bias).reshape((size,))], None
    result = rows.op(type, *affine, epsilon=float(eps), axes=(rows.rank - 1,))
    return _affine(result.reshape(x.shape), weight, bias)


def _affine(x: Tensor, weight: Value | None, bias: Value | None) -> Tensor:
    x = x * Tensor(x.graph, weight) if weight else x
    return x + Tensor(x.graph, bias) if bias else x
