"""Convolutions, steered round the arguments for which QNN's own compute wrongly or crash."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import require_float

# Strided convolutions of this many channels or fewer are often wrong, so they get twice as many.
_FEW_CHANNELS = 4


@register_node_visitor(channels_last=True)
def convolution(node: ops.Conv, graph: Builder) -> None:
    require_float(graph, node.input)
    _finish(graph, node, convolve(graph, node, _constant_bias(graph, node)))


def convolve(graph: Builder, node: ops.Conv, bias: Value) -> Value:
    """The convolution with a constant `bias`, as a new value of the output's type."""
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D convolutions")
    x, padding, stride, dilation = node.input, node.padding, node.stride, node.dilation
    weight = graph.permute(node.weight, (*range(2, x.rank), 1, 0))
    spans = _spans(weight.fixed_shape[:-2], dilation)
    if any(max(ends) > span // 2 for ends, span in zip(padding, spans, strict=True)):
        x, padding = emit.pad_image(graph, x, padding), ((0, 0),) * len(spans)
    if not _strides_natively(node):
        stride = (1,) * len(spans)
    if node.groups == 1 and x.fixed_shape[-1] <= _FEW_CHANNELS and max(node.stride) > 1:
        x, weight = _widen(graph, x, -1), _widen(graph, weight, -2)
    result = _native(graph, [x, weight, bias], node.output, stride, padding, dilation)
    if stride != node.stride:
        picks = map(emit.every, node.stride, node.output.fixed_shape[1:-1])
        result = emit.strided_slice(graph, result, dict(enumerate(picks, start=1)))
    return result


def _strides_natively(node: ops.Conv) -> bool:
    """If not, every position is computed and a slice keeps those wanted."""
    kernel = node.weight.fixed_shape[2:]
    short = all(step <= min(taps, 2) for step, taps in zip(node.stride, kernel, strict=True))
    return (node.groups == 1 or short) and 1 in (max(node.stride), max(node.dilation))


def _widen(graph: Builder, value: Value, axis: int) -> Value:
    """Put channels of zeros in front, along `axis`."""
    padding, shape = [(0, 0)] * value.rank, list(value.fixed_shape)
    padding[axis], shape[axis] = (2 * _FEW_CHANNELS - shape[axis], 0), 2 * _FEW_CHANNELS
    if not value.is_constant:
        return emit.record(
            graph, "Pad", [value], shape, scheme=0, pad_amount=padding, pad_constant_value=0.0
        )
    how = value.quantization
    widen = partial(np.pad, pad_width=padding, constant_values=how.zero_point.flat[0] if how else 0)
    return graph.derive(widen, [value], shape, value.dtype, quantization=how)


def _native(
    graph: Builder,
    operands: Sequence[Value],
    model: Value,
    stride: Sequence[int],
    padding: emit.Padding,
    dilation: Sequence[int],
) -> Value:
    """The operands are the input, a (*kernel, inputs / groups, outputs) weight and the bias.

    The result has the dtype and scale of `model`.
    """
    x, weight, _ = operands
    (batch, *sizes, channels), (*kernel, inputs, outputs) = x.fixed_shape, weight.fixed_shape
    windows = zip(sizes, padding, _spans(kernel, dilation), stride, strict=True)
    counts = [(size + sum(ends) - span) // step + 1 for size, ends, span, step in windows]
    if math.prod(kernel) == 1 and channels <= _FEW_CHANNELS:
        # Read straight from a graph's input, a long row or column can come out scrambled.
        operands = [emit.unfused(graph, x), *operands[1:]]
    type, params = f"Conv{len(kernel)}d", {"group": channels // inputs}
    if len(kernel) == 2 and inputs == 1 < channels == outputs:
        type, params = "DepthWiseConv2d", {}
    result = model.like((batch, *counts, outputs))
    graph.add(
        type, operands, [result], stride=stride, pad_amount=padding, dilation=dilation, **params
    )
    return result


@register_node_visitor(channels_last=True)
def transposed_convolution(node: ops.ConvTranspose, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D transposed convolutions")
    bias, axes = _constant_bias(graph, node), len(node.stride)
    if _transposes_natively(node):
        result = graph.emit(
            "TransposeConv2d",
            [node.input, graph.permute(node.weight, (2, 3, 0, 1)), bias],
            node.output.shape,
            stride=node.stride,
            pad_amount=node.padding,
            output_padding=node.output_padding,
        )
    else:
        operands = [_spread(graph, node), _mirrored(graph, node), bias]
        result = _native(graph, operands, node.output, (1,) * axes, ((0, 0),) * axes, node.dilation)
    _finish(graph, node, result)


def _transposes_natively(node: ops.ConvTranspose) -> bool:
    """If not, it becomes an ordinary convolution of the input with zeros between its cells."""
    axes = zip(
        node.weight.fixed_shape[2:], node.stride, node.padding, node.output_padding, strict=True
    )
    return (
        all(
            step <= taps and extra <= min(ends) and max(ends) < taps
            for taps, step, ends, extra in axes
        )
        and node.dilation == (1, 1)
        and node.groups == 1
    )


def _spread(graph: Builder, node: ops.ConvTranspose) -> Value:
    """The input's cells `stride` apart, among as many zeros as the output needs."""
    x = emit.pad_image(graph, node.input, [(0, 1)] * len(node.stride))
    spans = _spans(node.weight.fixed_shape[2:], node.dilation)
    for axis, (span, step, ends) in enumerate(
        zip(spans, node.stride, node.padding, strict=True), 1
    ):
        size = node.input.fixed_shape[axis]
        cells, gaps = np.divmod(np.arange(1 - span, node.output.fixed_shape[axis]) + ends[0], step)
        picks = np.where((gaps == 0) & (cells >= 0) & (cells < size), cells, size)
        x = emit.take(graph, x, picks, axis)
    return x


def _mirrored(graph: Builder, node: ops.ConvTranspose) -> Value:
    """The weight of the ordinary convolution: reversed, with each group's two sides swapped."""
    inputs, outputs, *kernel = node.weight.fixed_shape
    groups, taps = node.groups, math.prod(kernel)
    weight = graph.reshape(node.weight, (groups, inputs // groups, outputs, taps))
    weight = graph.permute(weight, (3, 1, 0, 2))
    if weight.is_constant:
        weight = graph.derive(lambda data: data[::-1], [weight], weight.shape)
    else:
        weight = emit.strided_slice(graph, weight, {0: range(taps)[::-1]})
    return graph.reshape(weight, (*kernel, inputs // groups, groups * outputs))


def _spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]


def _constant_bias(graph: Builder, node: ops.Conv | ops.ConvTranspose) -> Value:
    if node.bias and node.bias.is_constant:
        return node.bias
    return graph.constant(np.zeros(node.output.fixed_shape[-1]))


def _finish(graph: Builder, node: ops.Conv | ops.ConvTranspose, result: Value) -> None:
    if node.bias and not node.bias.is_constant:
        result = emit.elementwise(graph, "Add", result, node.bias)
    emit.copy(graph, result, node.output)
