"""Norms. The native ones accumulate in more than fp16, where a sum of squares would overflow."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import elementwise, require_float

# So many equal fp16 numbers, of 11 bits each, add up exactly in 24 bits.
_LONGEST_EXACT_SUM = 2**13


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    result = _normalize(
        graph, "LayerNorm", node.input, node.axes[0], node.eps, node.weight, node.bias
    )
    emit.copy(graph, result, node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    result = _normalize(graph, "RmsNorm", node.input, node.axes[0], node.eps, node.weight)
    emit.copy(graph, result, node.output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    batch, channels, *spatial = node.input.fixed_shape
    groups = graph.reshape(
        node.input, (batch, node.groups, node.input.numel // batch // node.groups)
    )
    result = graph.reshape(_normalize(graph, "LayerNorm", groups, 2, node.eps), node.input.shape)
    per_channel = (channels,) + (1,) * len(spatial)
    weight, bias = (v and graph.reshape(v, per_channel) for v in (node.weight, node.bias))
    emit.copy(graph, _affine(graph, result, weight, bias), node.output)


def _normalize(
    graph: Builder,
    type: str,
    x: Value,
    first_axis: int,
    eps: float,
    weight: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Normalize over the axes from `first_axis` on."""
    require_float(graph, x)
    size = math.prod(x.fixed_shape[first_axis:])
    if size == 1:
        # The native norms are wrong over a single element, and two copies of it have its norm.
        pairs = emit.expand(graph, graph.reshape(x, (x.numel, 1)), (int(x.numel), 2))
        pairs = _normalize(graph, type, pairs, 1, eps)
        one = graph.emit("ReduceMax", [pairs], (x.numel, 1), axes=(1,), keep_dims=True)
        return _affine(graph, graph.reshape(one, x.shape), weight, bias)
    rows = graph.reshape(x, (*x.shape[:first_axis], size))
    if rows.rank > emit.SAFE_RANK:
        rows = graph.reshape(rows, (rows.numel // size, size))
    graph.require(eps > 0, "eps=0: the native norms give 0 for 0 / 0")
    if type == "LayerNorm" and size > _LONGEST_EXACT_SUM:
        # Around zero, the rounding of the sum is small beside the spread, and a flat row stays 0.
        last = rows.rank - 1
        mean = graph.emit("ReduceMean", [rows], (*rows.shape[:-1], 1), axes=(last,), keep_dims=True)
        rows = elementwise(graph, "Subtract", rows, mean)
    # Without a weight the op passes the validator and then fails to compile.
    operands = [rows, graph.constant(np.ones(size))]
    if weight and weight.is_constant:
        operands[1], weight = graph.reshape(weight, (size,)), None
    if bias and bias.is_constant and not weight:
        operands, bias = [*operands, graph.reshape(bias, (size,))], None
    result = graph.emit(type, operands, rows.shape, epsilon=float(eps), axes=(rows.rank - 1,))
    return _affine(graph, graph.reshape(result, x.shape), weight, bias)


def _affine(graph: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = elementwise(graph, "Multiply", x, weight) if weight else x
    return elementwise(graph, "Add", x, bias) if bias else x
