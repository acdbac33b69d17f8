"""Batch, layer, group and RMS normalization."""

import math
from collections.abc import Sequence

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor


def _rows(graph: Builder, value: Value, first_axis: int) -> Tensor:
    """The input as a matrix, each of whose rows is normalized."""
    shape = math.prod(value.shape[:first_axis]), math.prod(value.shape[first_axis:])
    return Tensor.real(graph, value).reshape(shape)


def _normalized(
    rows: Tensor, eps: float, *, instance: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized rows, their means and their variances."""
    mean = rows.reduce("mean", (1,))
    # The mean of the offsets is the first mean's rounding error, which `eps` would magnify.
    offsets = rows - mean
    error = offsets.reduce("mean", (1,))
    variance = offsets.op("variance", error, shape=mean.shape, axes=(1,))
    # A variance that overflows gives NaN, as in PyTorch at most widths. Its instance norm gives 0.
    if not instance:
        variance = variance.unless(variance.op("isInfinite"), math.nan)
    return offsets.op("normalization", error, variance, epsilon=float(eps)), mean, variance


def _affine(x: Tensor, weight: Value | None, bias: Value | None, shape: Sequence[Dim]) -> Tensor:
    if weight is not None:
        x = x * Tensor.real(x.graph, weight).reshape(shape)
    if bias is not None:
        x = x + Tensor.real(x.graph, bias).reshape(shape)
    return x


@register_node_visitor
def batch_norm(node: ops.BatchNorm, graph: Builder) -> None:
    batch, channels, *spatial = node.input.shape
    x = Tensor.real(graph, node.input).reshape((batch, channels, math.prod(spatial)))
    each = (1, channels, 1)
    mean, variance = (Tensor.real(graph, v).reshape(each) for v in (node.mean, node.variance))
    x = x.op("normalization", mean, variance, epsilon=float(node.eps))
    _affine(x, node.weight, node.bias, each).store(node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    rows = _rows(graph, node.input, node.axes[0])
    x, mean, variance = _normalized(rows, node.eps)
    _affine(x, node.weight, node.bias, rows.shape[1:]).store(node.output)
    if node.mean_output is not None:
        mean.store(node.mean_output)
    if node.rstd_output is not None:
        (variance + node.eps).op("reverseSquareRoot").store(node.rstd_output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    batch, channels, *spatial = node.input.shape
    cells = math.prod(spatial)
    rows = Tensor.real(graph, node.input)
    rows = rows.reshape((batch * node.groups, channels // node.groups * cells))
    x, _, _ = _normalized(rows, node.eps, instance=node.groups == channels)
    x = x.reshape((batch, channels, cells))
    _affine(x, node.weight, node.bias, (channels, 1)).store(node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    rows = _rows(graph, node.input, node.axes[0])
    x = rows * ((rows * rows).reduce("mean", (1,)) + node.eps).op("reverseSquareRoot")
    _affine(x, node.weight, None, rows.shape[1:]).store(node.output)
