"""Convolutions, steered round the shapes for which QNN's own compute wrongly."""

import numpy as np

from offramp.sdk import Array, Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import dims, require_float

# Strided convolutions of at most this many channels are often wrong; of twice as many, never.
_FEW_CHANNELS = 4


@register_node_visitor(channels_last=True)
def convolution(node: ops.Conv, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D convolutions")
    x, stride, kernel = node.input, node.stride, dims(node.weight)[2:]
    weight = graph.permute(node.weight, (*range(2, x.rank), 1, 0))
    channels = dims(x)[-1]
    type, params = f"Conv{len(kernel)}d", {"group": node.groups}
    if len(kernel) == 2 and 1 < node.groups == channels == dims(node.output)[-1]:
        type, params = "DepthWiseConv2d", {}
    if not _strides_natively(node):
        stride = (1,) * len(kernel)
    elif node.groups == 1 and channels <= _FEW_CHANNELS and max(stride) > 1:
        extra = (0, 2 * _FEW_CHANNELS - channels)
        x, weight = _widen(graph, x, -1, extra), _widen(graph, weight, -2, extra)
    sizes = [
        (size + sum(ends) - dilation * (taps - 1) - 1) // step + 1
        for size, ends, dilation, taps, step in zip(
            dims(x)[1:-1], node.padding, node.dilation, kernel, stride, strict=True
        )
    ]
    result = graph.emit(
        type,
        [x, weight, _constant_bias(graph, node)],
        (x.shape[0], *sizes, node.output.shape[-1]),
        stride=stride,
        pad_amount=node.padding,
        dilation=node.dilation,
        **params,
    )
    if stride != node.stride:
        picks = map(emit.every, node.stride, dims(node.output)[1:-1])
        result = emit.strided_slice(graph, result, dict(enumerate(picks, start=1)))
    _finish(graph, node, result)


def _strides_natively(node: ops.Conv) -> bool:
    """If not, every position is computed and a slice keeps those wanted."""
    if max(node.stride) > 1 and max(node.dilation) > 1:
        return False
    kernel = dims(node.weight)[2:]
    return node.groups == 1 or all(
        step <= min(taps, 2) for step, taps in zip(node.stride, kernel, strict=True)
    )


def _widen(graph: Builder, value: Value, axis: int, extra: tuple[int, int]) -> Value:
    """Pad one axis with zeros."""
    padding = [(0, 0)] * value.rank
    padding[axis] = extra
    if not value.is_constant:
        return emit.pad(graph, value, padding)
    shape = [size + sum(ends) for size, ends in zip(dims(value), padding, strict=True)]
    return graph.derive(lambda data: np.pad(data, padding), [value], shape)


@register_node_visitor(channels_last=True)
def transposed_convolution(node: ops.ConvTranspose, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(node.input.rank in (4, 5), "only 2-D and 3-D transposed convolutions")
    weight = graph.permute(node.weight, (*range(2, node.input.rank), 0, 1))
    if node.groups > 1 or max(node.dilation) > 1:
        weight = _dense_kernel(graph, weight, node.dilation, node.groups)
    result = graph.emit(
        f"TransposeConv{node.input.rank - 2}d",
        [node.input, weight, _constant_bias(graph, node)],
        node.output.shape,
        stride=node.stride,
        pad_amount=node.padding,
        output_padding=node.output_padding,
    )
    _finish(graph, node, result)


def _dense_kernel(graph: Builder, weight: Value, dilation: tuple[int, ...], groups: int) -> Value:
    """Spell out dilation and groups as zeros in a (*kernel, in, out / groups) weight."""
    *kernel, inputs, outputs = dims(weight)
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    shape = (*spans, inputs, outputs * groups)

    def spread(data: Array) -> Array:
        dense = np.zeros(shape, np.float32)
        taps = dense[tuple(slice(None, None, step) for step in dilation)]
        for group, rows in enumerate(np.split(np.arange(inputs), groups)):
            taps[..., rows, group * outputs : (group + 1) * outputs] = data[..., rows, :]
        return dense

    return graph.derive(spread, [weight], shape)


def _constant_bias(graph: Builder, node: ops.Conv | ops.ConvTranspose) -> Value:
    if node.bias and node.bias.is_constant:
        return node.bias
    return graph.constant(np.zeros(dims(node.output)[-1]))


def _finish(graph: Builder, node: ops.Conv | ops.ConvTranspose, result: Value) -> None:
    if node.bias and not node.bias.is_constant:
        result = emit.elementwise(graph, "Add", result, node.bias)
    emit.copy(graph, result, node.output)
