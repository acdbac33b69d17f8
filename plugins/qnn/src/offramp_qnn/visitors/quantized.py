"""Integer kernels: 8- or 16-bit activations with one scale each, and 8-bit weights."""

import math

import numpy as np

from offramp.sdk import Builder, Quantization, Value, ops, register_node_visitor
from offramp_qnn.visitors import convolution, movement, pooling
from offramp_qnn.visitors.tensor import SAFE_RANK, Tensor, native_type, real_range, require_float

_ACTIVATIONS = ("int8", "uint8", "uint16")
_FUNCTIONS = ("add", "sub", "mul", "sigmoid", "gelu", "tanh", "hardswish")


def _qparams(graph: Builder, value: Value) -> Quantization:
    if value.quantization is None:
        graph.refuse("QNN's integer kernels need every operand and the result quantized")
    return value.quantization


def _require_activations(graph: Builder, *values: Value) -> None:
    for value in values:
        qparams = _qparams(graph, value)
        graph.require(
            value.dtype in _ACTIVATIONS and qparams.is_per_tensor,
            f"{value.dtype} activations: only int8, uint8 and uint16, with one scale",
        )
        graph.require(value.dtype == values[0].dtype, "the activations have different dtypes")
        graph.require(value.rank <= SAFE_RANK, "integer kernels stop at rank 4")


def _bias(graph: Builder, node: ops.Conv | ops.Linear) -> Value:
    """Check a layer's types, and give its bias as integers."""
    _require_activations(graph, node.input, node.output)
    weight, qparams = node.weight, _qparams(graph, node.weight)
    symmetric = qparams.is_per_channel(0) and not qparams.zero_point.any()
    graph.require(
        weight.is_constant
        and {"int8": symmetric, "uint8": qparams.is_per_tensor}.get(weight.dtype),
        "the weight must be a constant: symmetric int8, or uint8 with one scale",
    )
    return graph.integer_bias(node.bias, node.input, weight)


def _requantized(graph: Builder, x: Value, other: Value) -> Value:
    have, want = _qparams(graph, x), _qparams(graph, other)
    if (have.scale.item(), have.zero_point.item()) == (want.scale.item(), want.zero_point.item()):
        return x
    graph.add("Convert", [x], [result := other.like(x.fixed_shape)])
    return result


def _write(
    graph: Builder, result: Value, output: Value, low: float = -math.inf, high: float = math.inf
) -> None:
    """Bring `result` to the output's scale, limits and shape, clamped to `low` and `high`."""
    want, full = _qparams(graph, output), np.iinfo(output.dtype)
    x = Tensor(graph, _requantized(graph, result, output))
    # The compiler drops a ReluMinMax that follows a kernel with the same scale.
    for function, real, unlimited in (("maximum", low, full.min), ("minimum", high, full.max)):
        limit = want.quantize(np.full(want.scale.shape, real), output.dtype).item()
        if limit != unlimited:
            x = x.binary(function, x.quantized_scalar(limit))
    x.copy_to(output)


def _compute(
    graph: Builder, type: str, inputs: list[Value], output: Value, **params: object
) -> None:
    """One op from activations to activations."""
    _require_activations(graph, *inputs, output)
    result = output.like(output.fixed_shape)
    graph.add(type, inputs, [result], **params)
    _write(graph, result, output)


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    require_float(graph, node.input)
    _require_activations(graph, node.output)
    result = node.output.like(node.output.fixed_shape)
    graph.add("Quantize", [node.input], [result])
    _write(graph, result, node.output)


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    _require_activations(graph, node.input)
    require_float(graph, node.output)
    # The compiler drops a Quantize and a Dequantize that meet, and with them the rounding.
    graph.add("Dequantize", [Tensor(graph, node.input).unfused().value], [node.output])


@register_node_visitor(channels_last=True, quantized=True)
def conv(node: ops.Conv, graph: Builder) -> None:
    _write(graph, convolution.convolve(graph, node, _bias(graph, node)).value, node.output)


@register_node_visitor(quantized=True)
def linear(node: ops.Linear, graph: Builder) -> None:
    bias, (*batch, features) = _bias(graph, node), node.input.fixed_shape
    rows = graph.reshape(node.input, (math.prod(batch), features))
    result = node.output.like((math.prod(batch), node.weight.fixed_shape[0]))
    graph.add("FullyConnected", [rows, node.weight, bias], [result])
    _write(graph, result, node.output)


@register_node_visitor(quantized=True)
def matmul(node: ops.MatMul, graph: Builder) -> None:
    graph.require(node.left.rank == node.right.rank, "the operands have different ranks")
    sides = [node.left, node.right]
    _compute(graph, "MatMul", sides, node.output, transpose_in1=node.transpose_right)


@register_node_visitor(quantized=True)
def binary(node: ops.Binary, graph: Builder) -> None:
    graph.require(node.function in _FUNCTIONS, f"{node.function}: no integer kernel")
    _compute(graph, native_type(node.function), [node.left, node.right], node.output)


@register_node_visitor(quantized=True)
def unary(node: ops.Unary, graph: Builder) -> None:
    graph.require(node.function in _FUNCTIONS, f"{node.function}: no integer kernel")
    _compute(graph, native_type(node.function), [node.input], node.output)


@register_node_visitor(quantized=True)
def clamp(node: ops.Clamp, graph: Builder) -> None:
    _require_activations(graph, node.input, node.output)
    low = -math.inf if node.minimum is None else node.minimum
    high = math.inf if node.maximum is None else node.maximum
    _write(graph, node.input, node.output, low, high)


@register_node_visitor(quantized=True)
def mean(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function == "mean", f"{node.function}: no integer kernel")
    _compute(graph, "ReduceMean", [node.input], node.output, axes=node.axes, keep_dims=node.keepdim)


@register_node_visitor(quantized=True)
def concat(node: ops.Concat, graph: Builder) -> None:
    _require_activations(graph, *node.inputs, node.output)
    # The native op copies integers, whatever their scales.
    inputs = [_requantized(graph, value, node.output) for value in node.inputs]
    _compute(graph, "Concat", inputs, node.output, axis=node.axis)


@register_node_visitor(channels_last=True, quantized=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    _require_activations(graph, node.input, node.output)
    _write(graph, pooling.max_pooled(graph, node).value, node.output)


@register_node_visitor(quantized=True)
def pad(node: ops.Pad, graph: Builder) -> None:
    _require_activations(graph, node.input, node.output)
    low, high = real_range(node.input)
    graph.require(low <= node.value <= high, f"value={node.value}: beyond the input's range")
    _write(graph, movement.padded(graph, node).value, node.output)


@register_node_visitor(quantized=True)
def permute(node: ops.Permute, graph: Builder) -> None:
    _require_activations(graph, node.input, node.output)
    x = Tensor(graph, node.input).op("Transpose", shape=node.output.shape, perm=node.axes or (0,))
    _write(graph, x.value, node.output)


@register_node_visitor(quantized=True)
def reshape(node: ops.Reshape, graph: Builder) -> None:
    _require_activations(graph, node.input, node.output)
    _write(graph, node.input, node.output)
