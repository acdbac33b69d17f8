"""Linear layers and convolutions with 8- or 4-bit weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from offramp.sdk import Builder, Quantization, Value, ops, pack_int4, register_node_visitor
from offramp_xnnpack.binding import BLOCK_MULTIPLE
from offramp_xnnpack.rewrites.depthwise import MAX_TAPS
from offramp_xnnpack.visitors.convolution import Geometry, sides
from offramp_xnnpack.visitors.quantization import SMALLEST_SCALE, as_int8, real_limits
from offramp_xnnpack.visitors.tensor import Tensor


def _symmetric(weight: Value, graph: Builder, *, blocks: bool = False) -> Quantization:
    qparams = weight.quantization
    if qparams is None or not weight.is_constant or weight.dtype != "int8":
        graph.refuse("the weight must be a constant of 8 or 4 signed bits")
    graph.require(not qparams.zero_point.any(), "the weight's zero point must be 0")
    graph.require(np.all(qparams.scale >= SMALLEST_SCALE), "the weight's scales must be positive")
    graph.require(
        blocks or qparams.is_per_channel(0), "the weight's scales must be per output channel"
    )
    return qparams


def _store_layer(
    name: str,
    x: Tensor,
    weight: Value,
    bias: Value | None,
    output: Value,
    dynamic: bool,
    shape: tuple[Any, ...],
    **attributes: Any,
) -> None:
    """A fully connected or convolution node: int8 to int8, or float to float."""
    graph = x.graph
    graph.require(bias is None or bias.is_constant, "the bias must be a constant")
    if output.quantization is None and not dynamic and bias is not None:
        # XNNPACK's weight-only kernels would multiply a bias by the weight's scale.
        product = x.converted(None).op(name, Tensor(graph, weight), shape=shape)
        (product + Tensor.of(graph, bias)).store(output)
        return
    if output.quantization is None:
        parameters = [weight] if bias is None else [weight, bias]
        operands = [Tensor(graph, value) for value in parameters]
        x.converted(None).op(name, *operands, shape=shape, dynamic=dynamic, **attributes).store(
            output
        )
        return
    qparams = as_int8(output, graph)
    if x.qparams is None or weight.quantization is None:
        graph.refuse("XNNPACK has no kernel from floats to integers")
    graph.require(
        x.qparams.scale.item() * weight.quantization.scale.max() < 255 * qparams.scale.item(),
        "the result's scale is too small for fixed point",
    )
    parameters = [weight, graph.integer_bias(bias, x.value, weight)]
    low, high = real_limits(qparams)
    operands = [Tensor(graph, value) for value in parameters]
    result = x.op(name, *operands, shape=shape, output_min=low, output_max=high, **attributes)
    result.with_qparams(qparams).store(output)


@register_node_visitor(quantized=True)
def linear(node: ops.Linear, graph: Builder) -> None:
    weight, qparams = node.weight, _symmetric(node.weight, graph, blocks=True)
    (rows, columns), blocks = map(int, weight.shape), qparams.scale.shape[1]
    packs = qparams.bits == 4 and columns % 2 == 0 and node.output.quantization is None
    graph.require(
        blocks == 1 or (packs and node.quantize_input and columns // blocks % BLOCK_MULTIPLE == 0),
        f"blocks need 4 bits, a dynamic input, and a size that {BLOCK_MULTIPLE} divides",
    )
    graph.require(len(qparams.scale) in (1, rows), "a scale must not span several rows")
    if packs:
        qparams = replace(qparams, zero_point=np.full((1, 1), 8, np.int32))
        weight = graph.derive(
            pack_int4, [weight], (rows, columns // 2), "uint8", quantization=qparams
        )
    x = Tensor.of(graph, node.input)
    _store_layer(
        "fully_connected", x, weight, node.bias, node.output, node.quantize_input, node.output.shape
    )


def _convolution(
    name: str,
    node: ops.Conv | ops.ConvTranspose,
    weight: Value,
    dynamic: bool,
    graph: Builder,
    **attributes: Any,
) -> None:
    """`weight` is (out, *kernel, in / groups)."""
    graph.require(node.input.rank < 5, "XNNPACK has no 3-D convolution on integers")
    graph.require(
        dynamic or node.output.quantization, "XNNPACK has no convolution from integers to floats"
    )
    _symmetric(weight, graph)
    x, geometry = Tensor.of(graph, node.input), Geometry.of(node)
    if x.rank == 3:
        x, geometry = x.reshape((x.shape[0], 1, *x.shape[1:])), geometry.unsqueezed()
        weight = graph.reshape(weight, (weight.shape[0], 1, *weight.shape[1:]))
    _store_layer(
        name,
        x,
        weight,
        node.bias,
        node.output,
        dynamic,
        (x.shape[0], *geometry.size, weight.shape[0]),
        padding=sides(geometry.padding),
        stride=geometry.stride,
        dilation=geometry.dilation,
        groups=geometry.groups,
        **attributes,
    )


@register_node_visitor(quantized=True, channels_last=True)
def conv(node: ops.Conv, graph: Builder) -> None:
    outputs, inputs, *kernel = map(int, node.weight.shape)
    graph.require(
        not (
            inputs == 1 < outputs == node.groups
            and (node.quantize_input or np.prod(kernel) > MAX_TAPS)
        ),
        f"a depthwise convolution is faster in float if it is dynamic or has over {MAX_TAPS} taps",
    )
    weight = graph.permute(node.weight, (0, *range(2, node.weight.rank), 1))
    _convolution("convolution_2d", node, weight, node.quantize_input, graph)


@register_node_visitor(quantized=True, channels_last=True)
def conv_transpose(node: ops.ConvTranspose, graph: Builder) -> None:
    graph.require(node.groups == 1, "groups: a transposed convolution on integers takes only 1")
    graph.require(
        all(map(int.__lt__, node.output_padding, node.stride)),
        "output_padding: on integers it must be less than the stride",
    )
    weight = graph.permute(node.weight, (*range(1, node.weight.rank), 0))
    adjustment = (0, *node.output_padding)[-2:]
    _convolution("deconvolution_2d", node, weight, False, graph, adjustment=adjustment)
