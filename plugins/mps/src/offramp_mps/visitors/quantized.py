"""Quantized weights, which stay small in the file and become floats inside the graph.

MPSGraph has no integer matmul, so a layer whose activations are quantized runs in float.
"""

import dataclasses

import numpy as np

from offramp.sdk import Array, Builder, Quantization, Value, ops, pack_int4, register_node_visitor
from offramp_mps.visitors.indexing import checked_indices
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import INTEGER


def _qparams(value: Value, graph: Builder) -> Quantization:
    if value.quantization is None:
        graph.refuse("MPSGraph takes quantized weights, with float activations")
    graph.require(value.dtype in INTEGER, f"MPSGraph has no {value.dtype}")
    return value.quantization


def _unpacked(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`, as floats. MPSGraph's own 4-bit types need macOS 15."""
    pairs = packed.to("float32").reshape((*packed.shape, 1))
    high = (pairs * (1 / 16)).unary("floor")
    return Tensor.concat([pairs - high * 16, high], packed.rank) - 8


def _dequantized(value: Value, graph: Builder, rows: Tensor | None = None) -> Tensor:
    """`value` dequantized, or only the given rows of it."""
    qparams = _qparams(value, graph)

    def selected(source: Value) -> Tensor:
        tensor = Tensor(graph, source)
        return tensor if rows is None or source.shape[0] == 1 else tensor.take(rows, 0)

    def apply(x: Tensor, function: str, part: Array) -> Tensor:
        operand = selected(graph.constant(part))
        if all(count in (1, size) for count, size in zip(operand.shape, x.shape, strict=True)):
            return x.binary(function, operand)
        blocks = operand.shape[-1]
        leading = zip(part.shape[:-1], value.shape, strict=False)
        graph.require(all(n in (1, size) for n, size in leading), "blocks only along the last axis")
        blocked = x.reshape((*x.shape[:-1], blocks, x.shape[-1] // blocks))
        return blocked.binary(function, operand.reshape((*operand.shape, 1))).reshape(x.shape)

    stored, is_packed = value, False
    if value.is_constant:
        is_packed = (qparams.bits, value.dtype) == (4, "int8") and value.shape[-1] % 2 == 0
        if is_packed:
            halved = (*value.shape[:-1], value.shape[-1] // 2)
            stored = graph.derive(pack_int4, [value], halved, "uint8")
        else:
            stored = graph.derive(np.asarray, [value], value.shape, value.dtype)
    by_row = value.rank > 1 and qparams.scale.size == qparams.scale.shape[0] == value.shape[0]
    if by_row and rows is None and stored.dtype == "int8" and not qparams.zero_point.any():
        # As one operation, which the compiler can fuse into the matmul that reads it.
        scale = Tensor(graph, graph.constant(qparams.scale.reshape(-1)))
        return Tensor(graph, stored).op("dequantize", scale, dtype="float32")
    x = Tensor(graph, stored) if rows is None else Tensor(graph, stored).take(rows, 0)
    x = _unpacked(x).reshape((*x.shape[:-1], value.shape[-1])) if is_packed else x.to("float32")
    if qparams.zero_point.any():
        x = apply(x, "sub", qparams.zero_point)
    return apply(x, "mul", qparams.scale)


@register_node_visitor(quantized=True)
def layer(node: ops.Linear | ops.Conv | ops.ConvTranspose, graph: Builder) -> None:
    dynamic = not isinstance(node, ops.ConvTranspose) and node.quantize_input
    integers = dynamic or node.input.quantization or node.output.quantization
    graph.require(not integers, "MPSGraph takes quantized weights, with float activations")
    weight = _dequantized(node.weight, graph).to(node.input.dtype)
    graph.visit(dataclasses.replace(node, weight=weight.value))


@register_node_visitor(quantized=True)
def embedding(node: ops.Gather, graph: Builder) -> None:
    table = node.input
    graph.require(table.rank == 2 and node.axis == 0, "only the rows of a quantized matrix")
    graph.require(not node.output.quantization, "a quantized table gives only floats")
    rows = checked_indices(graph, node.indices, table.shape[0], wraps=node.wraps)
    _dequantized(table, graph, rows).store(node.output)


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    _dequantized(node.input, graph).store(node.output)


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    qparams = _qparams(node.output, graph)
    sizes = zip(qparams.scale.shape, qparams.zero_point.shape, node.output.shape, strict=True)
    graph.require(all({a, b} <= {1, size} for a, b, size in sizes), "block-wise activations")
    x = (
        Tensor.floating(graph, node.input) * Tensor(graph, graph.constant(1 / qparams.scale))
    ).unary("round")
    x = x + Tensor(graph, graph.constant(qparams.zero_point))
    low, high = qparams.integer_range(node.output.dtype)
    x.maximum(low).minimum(high).store(node.output)
