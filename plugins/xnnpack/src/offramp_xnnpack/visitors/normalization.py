"""Batch, layer, RMS and group normalization."""

import math

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import Tensor


def _inverse_std(variance: Tensor, eps: float) -> Tensor:
    """As in PyTorch, a variance that has overflowed gives NaN, and not a plausible zero."""
    return (variance + variance * 0 + eps) ** -0.5


def _affine(x: Tensor, weight: Value | None, bias: Value | None = None) -> Tensor:
    if weight is not None:
        x = x * Tensor.of(x.graph, weight)
    return x if bias is None else x + Tensor.of(x.graph, bias)


@register_node_visitor(channels_last=True)
def batch_norm(node: ops.BatchNorm, graph: Builder) -> None:
    scale = _affine((Tensor.of(graph, node.variance) + node.eps) ** -0.5, node.weight)
    shift = _affine(Tensor.of(graph, node.mean) * scale * -1, None, node.bias)
    (Tensor.of(graph, node.input) * scale + shift).store(node.output)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    mean = x.reduce("mean", node.axes)
    centred = x - mean
    # The rounding error of the mean would be divided by sqrt(eps) in a row of equal numbers.
    centred = centred - centred.reduce("mean", node.axes)
    scale = _inverse_std(centred.reduce("mean_squared", node.axes), node.eps)
    _affine(centred * scale, node.weight, node.bias).store(node.output)
    for statistic, output in ((mean, node.mean_output), (scale, node.rstd_output)):
        if output is not None:
            statistic.store(output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    scale = (x.reduce("mean_squared", node.axes) + node.eps) ** -0.5
    _affine(x * scale, node.weight).store(node.output)


@register_node_visitor(channels_last=True)
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    batch, *spatial, channels = x.shape
    width = int(channels) // node.groups
    if not graph.for_pte or len(spatial) != 2:  # ExecuTorch cannot split a dynamic size again.
        x = x.reshape((batch, math.prod(spatial), channels))
    axes = range(1, x.rank - 1)

    def per_group(per_channel: Tensor) -> Tensor:
        """Each group's mean, for each of its channels: whole rows broadcast fastest."""
        groups = per_channel.reshape((batch, node.groups, width))
        return groups.reduce("mean", [2]).expand(groups.shape).reshape(per_channel.shape)

    centred = x - per_group(x.reduce("mean", axes))
    centred = centred - per_group(centred.reduce("mean", axes))  # As in `layer_norm`.
    variance = per_group(centred.reduce("mean_squared", axes))
    # PyTorch's instance norm has its own kernel, which does give zeros on overflow.
    scale = (variance + node.eps) ** -0.5 if width == 1 else _inverse_std(variance, node.eps)
    _affine(centred * _affine(scale, node.weight), None, node.bias).store(node.output)
