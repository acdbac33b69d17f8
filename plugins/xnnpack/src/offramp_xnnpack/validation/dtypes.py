"""Which combinations of dtypes each operation takes.

| kind | value |
|---|---|
| f32, f16, bool | plain. XNNPACK sees a bool as a quantized byte |
| qs8, qu8 | int8 or uint8, with one scale and zero point |
| qc8 | a symmetric int8 weight, with a scale per output channel |
| qc4, qb4 | a matrix as `pack_int4` stores it, with a scale per row or per block of a row |
| qc32 | an int32 bias |
"""

import numpy as np

from offramp.sdk import Array, Op, Quantization, Value
from offramp_xnnpack import binding
from offramp_xnnpack.validation.shapes import BIASED

_CONVERSIONS = [{"f32", "bool"}, {"f32", "f16"}, {"f32", "qs8"}, {"qs8", "qu8"}]
_ON_INTEGERS = {
    *("add", "subtract", "multiply", "reduce_mean", "reduce_sum", "clamp", "max_pooling_2d"),
    *("gelu", "approxgelu", "hardswish", "sigmoid", "tanh", "static_resize_bilinear_2d"),
    *("static_reshape", "static_transpose", "static_slice", "static_constant_pad", "concatenate"),
}
_ON_FP16 = {
    *("add", "clamp", "hardswish", "max_pooling_2d", "concatenate"),
    *("static_reshape", "static_transpose", "static_slice"),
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
    """The kind of an activation, or None if XNNPACK has none for it."""
    qparams = value.quantization
    if qparams is None:
        return {"float32": "f32", "float16": "f16", "bool": "bool"}.get(value.dtype)
    return {"int8": "qs8", "uint8": "qu8"}.get(value.dtype) if qparams.is_per_tensor else None


def parameter_kind(value: Value) -> str | None:
    """The kind of a weight or a bias, or None if XNNPACK has none for it."""
    qparams = value.quantization
    if qparams is None or not value.rank:
        return kind_of(value)
    if (value.dtype, qparams.bits, value.rank) == ("uint8", 4, 2) and np.all(
        qparams.zero_point == 8
    ):
        blocks = qparams.scale.shape[1]
        if blocks == 1:
            return "qc4"
        return "qb4" if 2 * value.shape[1] % (blocks * binding.BLOCK_MULTIPLE) == 0 else None
    symmetric = qparams.is_per_channel(0) and not qparams.zero_point.any()
    return {"int8": "qc8", "int32": "qc32"}.get(value.dtype) if symmetric else None


def is_packed(value: Value) -> bool:
    return value.dtype == "uint8" and value.is_constant and parameter_kind(value) in ("qc4", "qb4")


def channel_scales(qparams: Quantization, channels: int, kind: str | None) -> Array:
    """A weight's scales as XNNPACK reads them: (channels, blocks), in bfloat16 for qb4."""
    rows = qparams.scale.reshape(len(qparams.scale), -1)
    scale = np.ascontiguousarray(np.broadcast_to(rows, (channels, rows.shape[1])))
    return ((scale.view(np.uint32) + 0x8000) >> 16).astype(np.uint16) if kind == "qb4" else scale


def is_well_typed(op: Op) -> bool:
    """For an operation with inputs and one output."""
    if op.type in BIASED:
        x, *parameters = op.inputs
        found = op.attributes.get("dynamic") is True, kind_of(x), *map(parameter_kind, parameters)
        mixes = _LINEAR if op.type == "fully_connected" else _CONVOLUTIONS
        if kind_of(x) == "f16":
            stored = "f32" if op.type == "deconvolution_2d" else "f16"
            mixes = {(False, "f16", stored, stored)}
        return kind_of(x) == kind_of(op.outputs[0]) and any(m[: len(found)] == found for m in mixes)
    values = (*op.inputs, *op.outputs)
    kinds = set(map(kind_of, values))
    if op.type == "convert":
        return kinds in _CONVERSIONS and not any(map(is_packed, values))
    if kinds == {"f16"}:
        return op.type in _ON_FP16
    return kinds == {"f32"} or (kinds == {"qs8"} and op.type in _ON_INTEGERS)
