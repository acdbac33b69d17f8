"""Convolutions, avoiding the arguments for which the native ops are wrong or crash."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors.tensor import Padding, Tensor, every, require_float

# Strided convolutions of this many channels or fewer are often wrong, so they get twice as many.
_FEW_CHANNELS = 4


@register_node_visitor(channels_last=True)
def convolution(node: ops.Conv, graph: Builder) -> None:
    require_float(graph, node.input)
    _finish(graph, node, convolve(graph, node, _constant_bias(graph, node)))


def convolve(graph: Builder, node: ops.Conv, bias: Value) -> Tensor:
    """The convolution with a constant `bias`, with the output's dtype and qparams."""
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D convolutions")
    padding, stride, dilation = node.padding, node.stride, node.dilation
    x = Tensor(graph, node.input)
    weight = Tensor(graph, node.weight).permute((*range(2, x.rank), 1, 0))
    spans = _spans(weight.sizes[:-2], dilation)
    if any(max(ends) > span // 2 for ends, span in zip(padding, spans, strict=True)):
        x, padding = x.pad_image(padding), ((0, 0),) * len(spans)
    if not _strides_natively(node):
        stride = (1,) * len(spans)
    if node.groups == 1 and x.sizes[-1] <= _FEW_CHANNELS and max(node.stride) > 1:
        x, weight = _widen(x, -1), _widen(weight, -2)
    result = _native(x, weight, bias, node.output, stride, padding, dilation)
    if stride != node.stride:
        picks = map(every, node.stride, node.output.fixed_shape[1:-1])
        result = result.strided_slice(dict(enumerate(picks, start=1)))
    return result


def _strides_natively(node: ops.Conv) -> bool:
    """If not, every position is computed and a slice keeps those wanted."""
    kernel = node.weight.fixed_shape[2:]
    short = all(step <= min(taps, 2) for step, taps in zip(node.stride, kernel, strict=True))
    return (node.groups == 1 or short) and 1 in (max(node.stride), max(node.dilation))


def _widen(x: Tensor, axis: int) -> Tensor:
    """Put channels of zeros in front, along `axis`."""
    padding, shape = [(0, 0)] * x.rank, x.resized(axis, 2 * _FEW_CHANNELS)
    padding[axis] = (2 * _FEW_CHANNELS - x.sizes[axis], 0)
    if not x.is_constant:
        return x.op("Pad", shape=shape, scheme=0, pad_amount=padding, pad_constant_value=0.0)
    qparams = x.value.quantization
    zero = qparams.zero_point.flat[0] if qparams else 0
    widen = partial(np.pad, pad_width=padding, constant_values=zero)
    return Tensor(x.graph, x.graph.derive(widen, [x.value], shape, x.dtype, quantization=qparams))


def _native(
    x: Tensor,
    weight: Tensor,
    bias: Value,
    output: Value,
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int],
) -> Tensor:
    """`weight` is (*kernel, inputs / groups, outputs). The result is quantized like `output`."""
    (batch, *sizes, channels), (*kernel, inputs, outputs) = x.sizes, weight.sizes
    windows = zip(sizes, padding, _spans(kernel, dilation), stride, strict=True)
    counts = [(size + sum(ends) - span) // step + 1 for size, ends, span, step in windows]
    if math.prod(kernel) == 1 and channels <= _FEW_CHANNELS:
        # Read straight from a graph's input, a long row or column can come out scrambled.
        x = x.unfused()
    type, params = f"Conv{len(kernel)}d", {"group": channels // inputs}
    if len(kernel) == 2 and inputs == 1 < channels == outputs:
        type, params = "DepthWiseConv2d", {}
    operands, result = [x.value, weight.value, bias], output.like((batch, *counts, outputs))
    x.graph.add(
        type, operands, [result], stride=stride, pad_amount=padding, dilation=dilation, **params
    )
    return Tensor(x.graph, result)


@register_node_visitor(channels_last=True)
def transposed_convolution(node: ops.ConvTranspose, graph: Builder) -> None:
    x = require_float(graph, node.input)
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D transposed convolutions")
    bias, axes = _constant_bias(graph, node), len(node.stride)
    if _transposes_natively(node):
        result = x.op(
            "TransposeConv2d",
            Tensor(graph, node.weight).permute((2, 3, 0, 1)),
            Tensor(graph, bias),
            shape=node.output.shape,
            stride=node.stride,
            pad_amount=node.padding,
            output_padding=node.output_padding,
        )
    else:
        operands = _zero_stuffed(x, node), _flipped_weight(graph, node), bias
        result = _native(*operands, node.output, (1,) * axes, ((0, 0),) * axes, node.dilation)
    _finish(graph, node, result)


def _transposes_natively(node: ops.ConvTranspose) -> bool:
    """If not, it becomes an ordinary convolution of the input with zeros between its elements."""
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


def _zero_stuffed(x: Tensor, node: ops.ConvTranspose) -> Tensor:
    """The input's elements `stride` apart, among as many zeros as the output needs."""
    x = x.pad_image([(0, 1)] * len(node.stride))
    spans = _spans(node.weight.fixed_shape[2:], node.dilation)
    for axis, (span, step, ends) in enumerate(
        zip(spans, node.stride, node.padding, strict=True), 1
    ):
        size = node.input.fixed_shape[axis]
        cells, gaps = np.divmod(np.arange(1 - span, node.output.fixed_shape[axis]) + ends[0], step)
        picks = np.where((gaps == 0) & (cells >= 0) & (cells < size), cells, size)
        x = x.take(picks, axis)
    return x


def _flipped_weight(graph: Builder, node: ops.ConvTranspose) -> Tensor:
    """The weight of the ordinary convolution: flipped, with input and output channels swapped."""
    inputs, outputs, *kernel = node.weight.fixed_shape
    groups, taps = node.groups, math.prod(kernel)
    weight = Tensor(graph, node.weight).reshape((groups, inputs // groups, outputs, taps))
    weight = weight.permute((3, 1, 0, 2))
    if weight.is_constant:
        weight = Tensor(graph, graph.derive(lambda data: data[::-1], [weight.value], weight.shape))
    else:
        weight = weight.strided_slice({0: range(taps)[::-1]})
    return weight.reshape((*kernel, inputs // groups, groups * outputs))


def _spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]


def _constant_bias(graph: Builder, node: ops.Conv | ops.ConvTranspose) -> Value:
    if node.bias and node.bias.is_constant:
        return node.bias
    return graph.constant(np.zeros(node.output.fixed_shape[-1]))


def _finish(graph: Builder, node: ops.Conv | ops.ConvTranspose, result: Tensor) -> None:
    if node.bias and not node.bias.is_constant:
        result = result + Tensor(graph, node.bias)
    result.copy_to(node.output)
