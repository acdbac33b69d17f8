"""Batch, layer, RMS and group normalization."""

import math
from collections.abc import Sequence

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_xnnpack.visitors.reduction import total
from offramp_xnnpack.visitors.tensor import Tensor


def _inverse_rms(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    return (total(x, "mean_squared", axes) + eps) ** -0.5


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
    mean = total(x, "mean", node.axes)
    centred = x - mean
    scale = _inverse_rms(centred, node.axes, node.eps)
    _affine(centred * scale, node.weight, node.bias).store(node.output)
    for statistic, output in ((mean, node.mean_output), (scale, node.rstd_output)):
        if output is not None:
            statistic.store(output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    _affine(x * _inverse_rms(x, node.axes, node.eps), node.weight).store(node.output)


@register_node_visitor(channels_last=True)
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    batch, *spatial, channels = x.shape
    width = int(channels) // node.groups
    x = x.reshape((batch, math.prod(spatial), channels))

    def per_group(per_channel: Tensor) -> Tensor:
        """Each group's mean, for each of its channels: whole rows broadcast fastest."""
        groups = per_channel.reshape((batch, node.groups, width))
        return total(groups, "mean", [2]).expand(groups.shape).reshape(per_channel.shape)

    centred = x - per_group(total(x, "mean", [1]))
    scale = (per_group(total(centred, "mean_squared", [1])) + node.eps) ** -0.5
    _affine(centred * _affine(scale, node.weight), None, node.bias).store(node.output)
