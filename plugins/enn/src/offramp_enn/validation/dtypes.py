"""Which dtypes and quantizations ENN's operators take."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offramp.sdk import Op, Value

FLOATS = ("float32", "float16")
INDICES = ("int32", "int64")
# ENN's name for each is the same in upper case.
DTYPES = (*FLOATS, *INDICES, "int8", "uint8", "int16", "uint16")

# ENN's name for affine int8, the one quantization that Samsung's own front end uses.
QUANT_DTYPE = "AINT8"
_WEIGHTED = {"CONV2D", "DWCONV2D", "DECONV2D", "DWDECONV2D", "FC"}
# On integers, these take the parameter `quant_dtype`.
TAKE_QUANT_DTYPE = {
    *_WEIGHTED,
    *("AVGPOOL2D", "MAXPOOL2D", "BATCH_MATMUL", "ELTSUM", "SUB", "ELTMUL", "ELTDIV"),
    *("RELU", "CLIP", "GELU", "HARDSWISH", "HardSigmoid", "SOFTMAX", "REDUCEMEAN"),
    *("CONCAT", "PAD", "RESIZE_BILINEAR", "STRIDEDSLICE", "SPLIT", "ReverseV2"),
    *("SIGMOID", "Silu", "LeakyRelu", "REDUCESUM"),
}
# These only move or select elements, so their results have their input's scale.
KEEP_SCALE = {
    "RESHAPE",
    "TRANSPOSE",
    "STRIDEDSLICE",
    "SPLIT",
    "MAXPOOL2D",
    "PAD",
    "CONCAT",
    "ReverseV2",
}


def qparams(value: Value) -> tuple[list[float], list[int]]:
    """The scales and as many zero points, as ENN lists them. Both are empty if not quantized."""
    if value.quantization is None:
        return [], []
    scales, zero_points = value.quantization.scale, value.quantization.zero_point
    count = max(scales.size, zero_points.size)
    return (
        scales.ravel().tolist() * (count // scales.size),
        zero_points.ravel().tolist() * (count // zero_points.size),
    )


def unsupported(op: Op) -> str | None:
    """Why ENN does not support the dtypes of `op`, or None if it does."""
    tensors = [*op.inputs, *op.outputs]
    if op.type.endswith("QUANTIZE") or any(tensor.quantization for tensor in tensors):
        return _unsupported_quantized(op)
    if op.type == "CAST":
        source = tensors.pop(0)
        if (source.dtype, tensors[0].dtype) == ("int64", "int32"):
            return None
    elif op.type in ("GATHER", "ReverseV2"):
        indices = tensors.pop(1)
        if indices.dtype not in INDICES:
            return f"{indices.dtype} indices: ENN takes int32 and int64"
    elif op.type == "TopK":
        tensors[1:] = [result for result in op.outputs if result.dtype not in INDICES]
    dtypes = sorted({tensor.dtype for tensor in tensors})
    if len(dtypes) > 1 or dtypes[0] not in FLOATS:
        return f"{' and '.join(dtypes)}: ENN computes in one float dtype, and not in exact integers"
    return None


def _unsupported_quantized(op: Op) -> str | None:
    integers, floats = [*op.inputs, *op.outputs], []
    if op.type.endswith("QUANTIZE"):
        floats.append(integers.pop(0 if op.type == "QUANTIZE" else 1))
    elif op.type in _WEIGHTED:
        x, weight, *floats = op.inputs
        integers = [x, *op.outputs]
        if not _is_int8(weight, per_channel=True):
            return f"{op.type} takes int8 weights, with one scale or one for each of the first axis"
    elif op.type == "ReverseV2":
        del integers[1]
    elif op.type not in TAKE_QUANT_DTYPE | KEEP_SCALE:
        return f"ENN is not known to have an integer {op.type}"
    if not all(map(_is_int8, integers)):
        return f"{op.type} takes all its activations as int8, with one scale each, or none"
    if any(value.dtype != "float32" or value.quantization for value in floats):
        return f"{op.type} needs float32 for its unquantized tensors"
    if op.type == "CONCAT" and any(qparams(x) != qparams(op.inputs[0]) for x in op.inputs):
        return "CONCAT takes inputs of one scale"
    return None


def _is_int8(value: Value, *, per_channel: bool = False) -> bool:
    params = value.quantization
    if params is None or value.dtype != "int8" or params.bits != 8:
        return False
    parts = params.scale, params.zero_point
    return params.is_per_tensor or (
        per_channel and all(part.size == len(part) in (1, value.shape[0]) for part in parts)
    )
