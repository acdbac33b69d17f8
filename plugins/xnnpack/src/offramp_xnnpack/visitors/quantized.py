"""Operators on 8-bit activations."""

import numpy as np

from offramp.sdk import Builder, Quantization, Value, ops, register_node_visitor
from offramp_xnnpack.visitors import movement, pooling
from offramp_xnnpack.visitors.integers import signed, unlimited
from offramp_xnnpack.visitors.tensor import Tensor, concatenate

_TABLES = {
    "gelu": "gelu",
    "gelu_tanh": "approxgelu",
    "hardswish": "hardswish",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}


def _how(value: Value, graph: Builder) -> Quantization:
    """The int8 form of an activation, with no limits."""
    return unlimited(signed(value, graph))


def _integers(value: Value, graph: Builder) -> Tensor:
    _how(value, graph)
    return Tensor.of(graph, value)


@register_node_visitor(quantized=True)
def convert(node: ops.Quantize | ops.Dequantize, graph: Builder) -> None:
    Tensor.of(graph, node.input).store(node.output)


@register_node_visitor(quantized=True)
def move(node: ops.Reshape | ops.Permute | ops.Slice, graph: Builder) -> None:
    _how(node.output, graph)
    if isinstance(node, ops.Permute):
        movement.permute(node, graph)
    elif isinstance(node, ops.Slice):
        movement.slice_(node, graph)
    else:
        movement.reshape(node, graph)


@register_node_visitor(quantized=True)
def pad(node: ops.Pad, graph: Builder) -> None:
    x = _integers(node.input, graph).converted(_how(node.output, graph))
    x.pad(dict(enumerate(node.padding)), float(node.value)).store(node.output)


@register_node_visitor(quantized=True)
def concat(node: ops.Concat, graph: Builder) -> None:
    how = _how(node.output, graph)
    parts = [_integers(value, graph).converted(how) for value in node.inputs]
    concatenate(parts, node.axis).rescaled(how).store(node.output)


@register_node_visitor(quantized=True)
def clamp(node: ops.Clamp, graph: Builder) -> None:
    low = -np.inf if node.minimum is None else node.minimum
    high = np.inf if node.maximum is None else node.maximum
    graph.require(low <= high, "minimum: it must not be above the maximum")
    how = _how(node.output, graph)
    _integers(node.input, graph).converted(how).clamp(low, high).rescaled(how).store(node.output)


@register_node_visitor(quantized=True)
def unary(node: ops.Unary, graph: Builder) -> None:
    """XNNPACK makes a table of the 256 results."""
    graph.require(node.function in _TABLES, f"XNNPACK has no {node.function} on integers")
    result = _integers(node.input, graph).apply(_TABLES[node.function])
    result.rescaled(_how(node.output, graph)).store(node.output)


@register_node_visitor(quantized=True)
def binary(node: ops.Binary, graph: Builder) -> None:
    name = {"add": "add", "sub": "subtract", "mul": "multiply"}.get(node.function)
    if name is None:
        graph.refuse(f"XNNPACK has no {node.function} on integers")
    a, b, c = (_how(value, graph).scale.item() for value in (node.left, node.right, node.output))
    ratios, least = ([a * b / c], 2**-16) if name == "multiply" else ([a / c, b / c], 2**-10)
    graph.require(
        all(least <= ratio < 256 for ratio in ratios),
        "the scales of the operands and the result are too far apart for fixed point",
    )
    result = Tensor.of(graph, node.left).op(name, [Tensor.of(graph, node.right)], node.output.shape)
    result.rescaled(_how(node.output, graph)).store(node.output)


def _reduce(name: str, x: Value, axes: tuple[int, ...], output: Value, graph: Builder) -> None:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = _integers(x, graph).op(f"reduce_{name}", [], shape, axes=axes, keep_dims=True)
    result.rescaled(_how(output, graph)).store(output)


@register_node_visitor(quantized=True)
def reduce(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function in ("mean", "sum"), f"XNNPACK has no {node.function} of integers")
    _ = node.keepdim  # The output's shape tells.
    _reduce(node.function, node.input, node.axes, node.output, graph)


@register_node_visitor(quantized=True, channels_last=True)
def average(node: ops.AdaptiveAvgPool, graph: Builder) -> None:
    whole = all(size == 1 for size in node.output.shape[1:-1])
    graph.require(whole, "XNNPACK averages integers only over the whole image")
    _reduce("mean", node.input, tuple(range(1, node.input.rank - 1)), node.output, graph)


@register_node_visitor(quantized=True, channels_last=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    axes = pooling.axes_of(node, graph, node.dilation)
    pooling.pool(_integers(node.input, graph), "max_pooling_2d", axes).store(node.output)


@register_node_visitor(quantized=True, channels_last=True)
def resize(node: ops.Resize, graph: Builder) -> None:
    same = _how(node.input, graph).is_same_as(_how(node.output, graph))
    graph.require(
        node.mode == "linear" and same, "XNNPACK resizes integers bilinearly, at one scale"
    )
    pooling.resize(node, graph)
