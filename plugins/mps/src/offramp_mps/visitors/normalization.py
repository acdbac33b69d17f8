"""Batch, layer, group and RMS normalization."""

import math
from collections.abc import Sequence

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor


def _rows(graph: Builder, value: Value, first_axis: int) -> Tensor:
    """The input as a matrix, each of whose rows is normalized."""
    shape = math.prod(value.shape[:first_axis]), math.prod(value.shape[first_axis:])
    return Tensor.floating(graph, value).reshape(shape)


def _normalized(
    rows: Tensor, eps: float, *, instance: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized rows, their means and their variances."""
    mean = rows.reduce("mean", (1,))
    # The mean of the offsets is the first mean's rounding error, which `eps` would magnify.
    offsets = rows - mean
    error = offsets.reduce("mean", (1,))
    variance = offsets.op("variance", error, shape=mean.shape, axes=(1,))
    # If the variance overflows, PyTorch gives NaN at most widths, but 0 in instance norm.
    if not instance:
        variance = variance.masked_fill(variance.unary("isinf"), math.nan)
    return offsets.op("normalization", error, variance, epsilon=float(eps)), mean, variance


def _affine(x: Tensor, weight: Value | None, bias: Value | None, shape: Sequence[Dim]) -> Tensor:
    if weight is not None:
        x = x * Tensor.floating(x.graph, weight).reshape(shape)
    if bias is not None:
        x = x + Tensor.floating(x.graph, bias).reshape(shape)
    return x


@register_node_visitor
def batch_norm(node: ops.BatchNorm, graph: Builder) -> None:
    batch, channels, *spatial = node.input.shape
    x = Tensor.floating(graph, node.input).reshape((batch, channels, math.prod(spatial)))
    per_channel = (1, channels, 1)
    mean, variance = (
        Tensor.floating(graph, v).reshape(per_channel) for v in (node.mean, node.variance)
    )
    x = x.op("normalization", mean, variance, epsilon=float(node.eps))
    _affine(x, node.weight, node.bias, per_channel).store(node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    rows = _rows(graph, node.input, node.axes[0])
    x, mean, variance = _normalized(rows, node.eps)
    _affine(x, node.weight, node.bias, rows.shape[1:]).store(node.output)
    if node.mean_output is not None:
        mean.store(node.mean_output)
    if node.rstd_output is not None:
        (variance + node.eps).unary("rsqrt").store(node.rstd_output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    batch, channels, *spatial = node.input.shape
    area = math.prod(spatial)
    rows = Tensor.floating(graph, node.input)
    rows = rows.reshape((batch * node.groups, channels // node.groups * area))
    x, _, _ = _normalized(rows, node.eps, instance=node.groups == channels)
    x = x.reshape((batch, channels, area))
    _affine(x, node.weight, node.bias, (channels, 1)).store(node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    rows = _rows(graph, node.input, node.axes[0])
    x = rows * ((rows * rows).reduce("mean", (1,)) + node.eps).unary("rsqrt")
    _affine(x, node.weight, None, rows.shape[1:]).store(node.output)
