"""Quantized ops, written as float ops between dequantize and quantize.

OpenVINO's compiler finds those groups, and picks its integer and compressed-weight kernels.
"""

import dataclasses
from typing import Any

import numpy as np

from offramp.sdk import Array, Builder, Quantization, Value, ops, pack_int4, register_node_visitor
from offramp_openvino.visitors.tensor import Tensor

_GROUPS = (
    *(ops.AdaptiveAvgPool, ops.AvgPool, ops.Binary, ops.Clamp, ops.Concat, ops.Conv),
    *(ops.ConvTranspose, ops.Gather, ops.Linear, ops.MaxPool, ops.Pad, ops.Permute, ops.Reduce),
    *(ops.Reshape, ops.Resize, ops.Slice, ops.Unary),
)


def _qparams(graph: Builder, value: Value) -> Quantization:
    assert value.quantization is not None
    graph.require(np.dtype(value.dtype).itemsize <= 2, f"dtype {value.dtype}: at most 16 bits")
    return value.quantization


def _floats(graph: Builder, data: Array) -> Tensor:
    return Tensor(graph, graph.constant(data))


def _weight(graph: Builder, value: Value, on_integers: bool) -> Tensor:
    qparams = _qparams(graph, value)
    is_symmetric = value.dtype == "int8" and not qparams.zero_point.any()
    is_blocked = any(n not in (1, m) for n, m in zip(qparams.scale.shape, value.shape, strict=True))
    graph.require(is_symmetric and not is_blocked, "the weight must be symmetric, without blocks")
    stored = Tensor(graph, graph.derive(np.asarray, [value], value.shape, value.dtype))
    scale = _floats(graph, qparams.scale)
    return stored.op("Weight", scale, dtype="float32", on_integers=on_integers)


def _dequantized(graph: Builder, value: Value) -> Tensor:
    if value.quantization is None:
        return Tensor.of(graph, value)
    qparams, shape, stored = _qparams(graph, value), value.shape, Tensor(graph, value)
    scale, zero = qparams.scale, qparams.zero_point
    if not value.is_constant:
        graph.require(qparams.is_per_tensor, "an activation must have one scale")
    elif any(n not in (1, size) for n, size in zip(scale.shape, shape, strict=True)):
        is_blocked = value.rank == 2 and len(scale) in (1, shape[0])
        graph.require(is_blocked, "blocks: only along the rows of a matrix")
        shape = (shape[0], scale.shape[1], shape[1] // scale.shape[1])
        scale, zero = scale[..., None], zero[..., None]
    if value.is_constant:
        stored = Tensor(graph, graph.derive(np.asarray, [value], shape, value.dtype))
    if value.is_constant and (qparams.bits, value.dtype) == (4, "int8") and shape[-1] % 2 == 0:
        packed = graph.derive(pack_int4, [value], (value.numel // 2,), "uint8")
        x, zero = Tensor(graph, packed).op("Int4", shape=shape, dtype="float32"), zero + 8
    else:
        x = stored.op("Convert", dtype="float32", destination_type="f32")
    x = (x - _floats(graph, zero) if zero.any() else x) * _floats(graph, scale)
    return (
        x.reshape(value.shape) if value.is_constant else stored.op("Dequantize", x, dtype="float32")
    )


def _quantize(x: Tensor, output: Value) -> None:
    graph, qparams = x.graph, _qparams(x.graph, output)
    graph.require(qparams.is_per_tensor, "an activation must have one scale")
    scale, zero, limits = qparams.scale.item(), qparams.zero_point.item(), np.iinfo(output.dtype)
    low, high = qparams.integer_range(output.dtype)
    x = x.op("Finite")
    rounded = ((x * (1 / qparams.scale).item()).unary("round") + zero).clamp(low, high)
    convert = {"destination_type": f"{limits.kind}{limits.bits}"}
    if limits.bits > 8:
        graph.add("Convert", [rounded.value], [output], **convert)
        return
    if (low, high) != (limits.min, limits.max):
        x = x.clamp(scale * (low - zero), scale * (high - zero))
    integers = rounded.op("Convert", dtype=output.dtype, **convert)
    ends = {"low": scale * (limits.min - zero), "high": scale * (limits.max - zero)}
    graph.add("Quantize", [integers.value, x.value], [output], **ends)


def _rounded_by_row(x: Tensor) -> Tensor:
    """Each row, rounded to 8 bits over its own range."""
    low, high = x.reduce("min", [-1]).clamp(maximum=0), x.reduce("max", [-1]).clamp(0)
    scale = ((high - low) / 255).clamp(float(np.finfo(np.float32).tiny))
    zero = (-low / scale).unary("round")
    return ((((x / scale).unary("round") + zero).clamp(0, 255) - zero) * scale).op("Finite")


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    _quantize(Tensor.of(graph, node.input), node.output)


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    _dequantized(graph, node.input).store(node.output)


@register_node_visitor(target=_GROUPS, quantized=True)
def group(node: Any, graph: Builder) -> None:
    def real(name: str, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(real(name, each) for each in item)
        if not isinstance(item, Value) or item.quantization is None or name == "output":
            return item
        # Only matmuls have kernels for compressed weights. OpenVINO would turn a 1x1 convolution
        # into one, and gets the layout wrong.
        if name == "weight" and (node.input.quantization or not isinstance(node, ops.Linear)):
            return _weight(graph, item, node.input.quantization is not None).value
        return _dequantized(graph, item).value

    fields = {f.name: real(f.name, getattr(node, f.name)) for f in dataclasses.fields(node)}
    result = graph.value(node.output.shape) if node.output.quantization else node.output
    if getattr(node, "quantize_input", False):
        graph.require(isinstance(node, ops.Linear), "OpenVINO has no dynamic int8 convolution")
        # OpenVINO's own dynamic quantization rounds differently, and speeds up only 8-bit weights.
        is_native = _qparams(graph, node.weight).bits > 4
        x = Tensor.of(graph, node.input).op("Finite", dynamic=is_native)
        x = x if is_native else _rounded_by_row(x)
        fields |= {"input": x.value, "quantize_input": False}
    graph.visit(type(node)(**fields | {"output": result}))
    if result is not node.output:
        _quantize(Tensor(graph, result), node.output)
