"""Which mixes of types each operation takes, and how a value of each type is defined.

| kind | value |
|---|---|
| f32, bool | plain. XNNPACK sees a bool as a quantized byte |
| qs8, qu8 | int8 or uint8, with one scale and zero point |
| qc8 | a symmetric int8 weight, with a scale per output channel |
| qc4, qb4 | a matrix as `pack_int4` stores it, with a scale per row or per block of a row |
| qc32 | an int32 bias |
"""

import ctypes
from ctypes import c_void_p

import numpy as np

from offramp.sdk import Array, Op, Value
from offramp_xnnpack import binding
from offramp_xnnpack.binding import DATATYPE
from offramp_xnnpack.runtime.nodes import BIASED, Shape

_CONVERSIONS = [{"f32", "bool"}, {"f32", "qs8"}, {"qs8", "qu8"}]
_ON_INTEGERS = {
    *("add", "subtract", "multiply", "reduce_mean", "reduce_sum", "clamp", "max_pooling_2d"),
    *("gelu", "approxgelu", "hardswish", "sigmoid", "tanh", "static_resize_bilinear_2d"),
    *("static_reshape", "static_transpose", "static_slice", "static_constant_pad", "concatenate"),
}
# (whether `dynamic`, the input and output, the weight, the bias)
_CONVOLUTIONS: set[tuple[object, ...]] = {
    (False, "f32", "f32", "f32"),
    (False, "qs8", "qc8", "qc32"),
    (True, "f32", "qc8", "f32"),
}
_LINEAR = _CONVOLUTIONS | {
    (False, "f32", "qc8"),
    (False, "f32", "qc4"),
    (True, "f32", "qc4", "f32"),
    (True, "f32", "qb4", "f32"),
}


def kind_of(value: Value) -> str | None:
    """As an activation."""
    how = value.quantization
    if how is None:
        return {"float32": "f32", "bool": "bool"}.get(value.dtype)
    return {"int8": "qs8", "uint8": "qu8"}.get(value.dtype) if how.is_per_tensor else None


def parameter_kind(value: Value) -> str | None:
    """As a weight or a bias."""
    how = value.quantization
    if how is None or not value.rank:
        return kind_of(value)
    if (value.dtype, how.bits, value.rank) == ("uint8", 4, 2) and np.all(how.zero_point == 8):
        blocks = how.scale.shape[1]
        if blocks == 1:
            return "qc4"
        return "qb4" if 2 * value.shape[1] % (blocks * binding.BLOCK_MULTIPLE) == 0 else None
    symmetric = how.is_per_channel(0) and not how.zero_point.any()
    return {"int8": "qc8", "int32": "qc32"}.get(value.dtype) if symmetric else None


def is_packed(value: Value) -> bool:
    return value.dtype == "uint8" and value.is_constant and parameter_kind(value) in ("qc4", "qb4")


def is_well_typed(op: Op) -> bool:
    """For an operation with inputs and one output."""
    if op.type in BIASED:
        x, *parameters = op.inputs
        found = op.attributes.get("dynamic") is True, kind_of(x), *map(parameter_kind, parameters)
        mixes = _LINEAR if op.type == "fully_connected" else _CONVOLUTIONS
        return kind_of(x) == kind_of(op.outputs[0]) and any(m[: len(found)] == found for m in mixes)
    values = (*op.inputs, *op.outputs)
    kinds = set(map(kind_of, values))
    if op.type == "convert":
        return kinds in _CONVERSIONS and not any(map(is_packed, values))
    return kinds == {"f32"} or (kinds == {"qs8"} and op.type in _ON_INTEGERS)


class Definer:
    """Defines values in a subgraph. Keep it until the runtime exists: it holds their scales."""

    def __init__(self, library: ctypes.CDLL, subgraph: c_void_p) -> None:
        self._library = library
        self._subgraph = subgraph
        self._scales: list[Array] = []

    def activation(
        self, value: Value, shape: Shape, external: int = binding.NO_VALUE, flags: int = 0
    ) -> int:
        how, kind = value.quantization, str(kind_of(value))
        address = value.data.ctypes.data if value.is_constant else None
        tensor = len(shape), binding.size_array(shape), address, external, flags
        if kind == "f32":
            return self._define("tensor_value", DATATYPE[kind], *tensor)
        steps = (0, 1.0) if how is None else (how.zero_point.item(), how.scale.item())
        return self._define("quantized_tensor_value", DATATYPE[kind], *steps, *tensor)

    def parameter(self, value: Value, shape: Shape, data: Array) -> int:
        how, kind = value.quantization, str(parameter_kind(value))
        rest = binding.size_array(shape), data.ctypes.data, binding.NO_VALUE, 0
        if how is None:
            return self._define("tensor_value", DATATYPE[kind], len(shape), *rest)
        rows = how.scale.reshape(len(how.scale), -1)
        scale = np.ascontiguousarray(np.broadcast_to(rows, (shape[0], rows.shape[1])))
        if kind == "qb4":
            scale = ((scale.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)  # To bfloat16.
        self._scales.append(scale)
        first = DATATYPE[kind], how.zero_point.item(0), scale.ctypes.data, len(shape), 0
        if kind == "qb4":
            block = shape[1] // rows.shape[1]
            return self._define("blockwise_quantized_tensor_value", *first, block, *rest)
        return self._define("channelwise_quantized_tensor_value_v2", *first, *rest)

    def rounded(self, source: int, shape: Shape, axes: int) -> int:
        """`source` in 8 bits, over a range that each call finds for the last `axes` axes."""
        tensor = len(shape), axes, binding.size_array(shape), binding.NO_VALUE, 0
        result = self._define("dynamically_quantized_tensor_value", DATATYPE["qd8"], *tensor)
        convert = binding.UNARY["convert"]
        self._library.xnn_define_unary(self._subgraph, convert, None, source, result, 0)
        return result

    def _define(self, function: str, *arguments: object) -> int:
        new_id = ctypes.c_uint32()
        define = getattr(self._library, f"xnn_define_{function}")
        define(self._subgraph, *arguments, ctypes.byref(new_id))
        return new_id.value
