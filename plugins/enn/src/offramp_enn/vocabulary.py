"""Samsung's operators: the shape rule, operands and parameters of each.

Samsung publishes no list. These names, operands and parameters are the ones that its backend in
ExecuTorch 1.6 sends to the same compiler. Only SOFTMAX's `attention` is ours, for the simulator.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from offramp_enn.validation import shapes
from offramp_enn.validation.shapes import Shape

# A parameter is of a type, is a list of one (`[int]`), or is one of a tuple of values.
Kind: TypeAlias = type | list[type] | tuple[Any, ...]


@dataclass(frozen=True)
class Operator:
    """`operands` has the allowed counts. With `weighted`, all but the first are constants."""

    shapes: Callable[..., list[Shape]]
    required: Mapping[str, Kind] = field(default_factory=dict)
    optional: Mapping[str, Kind] = field(default_factory=dict)
    operands: Collection[int] = (1,)
    weighted: bool = False


def _ints(*names: str) -> dict[str, Kind]:
    return dict.fromkeys(names, int)


_PADDING: dict[str, Kind] = {"padding": ("EXPLICIT",), "explicit_padding": [int]}
_ZERO_PADDING: dict[str, Kind] = {**_PADDING, "padding_type": ("CONSTANT",)}
_WINDOW = _ints("kernel_h", "kernel_w", "stride_h", "stride_w")
_DILATION = _ints("dilation_h", "dilation_w")
_CHANNELS = _ints("in_channels", "out_channels")


def _convolution(*, depthwise: bool, transposed: bool) -> Operator:
    return Operator(
        partial(shapes.convolution, depthwise=depthwise, transposed=transposed),
        {**_WINDOW, **_DILATION, **_ZERO_PADDING, **_CHANNELS, "groups": int},
        {"activation": ("RELU", "RELU6")},
        operands=(2, 3),
        weighted=True,
    )


def _norm(rule: Callable[..., list[Shape]], operands: int, **more: Kind) -> Operator:
    return Operator(rule, {"epsilon": float, **more}, operands=(operands,), weighted=True)


_UNARY = Operator(shapes.same)
_BINARY = Operator(shapes.broadcast, operands=(2,))
_CONVERSION = Operator(shapes.same, {"scales": [float], "zero_points": [int]})
_REDUCE = Operator(shapes.reduce, {"axis": [int], "keep_dims": bool})
_RESIZE = Operator(
    shapes.resize, {"align_corners": bool, "half_pixel_centers": bool, "upsampling_factor": [float]}
)

OPERATORS: Mapping[str, Operator] = {
    "CONV2D": _convolution(depthwise=False, transposed=False),
    "DWCONV2D": _convolution(depthwise=True, transposed=False),
    "DECONV2D": _convolution(depthwise=False, transposed=True),
    "AVGPOOL2D": Operator(shapes.pool, {**_WINDOW, **_PADDING, "count_include_pad": bool}),
    "MAXPOOL2D": Operator(shapes.pool, {**_WINDOW, **_PADDING, **_DILATION}),
    "FC": Operator(shapes.fully_connected, _CHANNELS, operands=(2, 3), weighted=True),
    "BATCH_MATMUL": Operator(shapes.batch_matmul, operands=(2,)),
    **dict.fromkeys(["ELTSUM", "SUB", "ELTMUL", "ELTDIV", "MAXIMUM", "MIN", "POW"], _BINARY),
    **dict.fromkeys(["RELU", "GELU", "HARDSWISH", "HardSigmoid", "SIGMOID", "TANH"], _UNARY),
    **dict.fromkeys(["SQRT", "RSQRT", "LOG", "Sin", "Cos", "Exp", "Neg", "Silu"], _UNARY),
    "LeakyRelu": Operator(shapes.same, {"alpha": float}),
    "CLIP": Operator(shapes.same, {"minimum": float, "maximum": float}),
    "PRELU": Operator(shapes.prelu, operands=(2,), weighted=True),
    "SOFTMAX": Operator(shapes.softmax, {"axis": int}, {"attention": (True,)}),
    "LOGSOFTMAX": Operator(shapes.softmax, {"axis": int}),
    "BatchNormalization": _norm(shapes.batch_norm, 5),
    "LAYERNORM": _norm(shapes.layer_norm, 3),
    "GROUPNORM": _norm(shapes.group_norm, 3, num_groups=int),
    "RMSNORM": _norm(shapes.rms_norm, 2, normalize_shape=[int], param_num=(2,), axis=[int]),
    "REDUCEMEAN": _REDUCE,
    "REDUCESUM": _REDUCE,
    "ReduceMax": Operator(partial(shapes.reduce, name="axes"), {"axes": [int], "keep_dims": bool}),
    "RESHAPE": Operator(shapes.reshape, {"new_shape": [int]}),
    "TRANSPOSE": Operator(shapes.transpose, {"perm": [int]}),
    "CONCAT": Operator(shapes.concat, {"axis": int}, {"constant_index": int}, range(2, 2**31)),
    "STRIDEDSLICE": Operator(
        shapes.strided_slice,
        {"begin": [int], "end": [int], "strides": [int]},
        {"shrink_axis_mask": int},
    ),
    "SPLIT": Operator(shapes.split, {"axis": int, "point": [int]}),
    "PAD": Operator(shapes.pad, _ZERO_PADDING),
    "Pad": Operator(
        partial(shapes.pad, name="pads"),
        {"pads": [int], "mode": ("constant",), "constant_value": float},
    ),
    "ReverseV2": Operator(shapes.reverse, operands=(2,), weighted=True),
    "GATHER": Operator(shapes.gather, {"axis": int}, operands=(2,)),
    "DEPTH_TO_SPACE": Operator(shapes.depth_to_space, {"block_size": int, "mode": ("CRD",)}),
    "SPACE_TO_DEPTH": Operator(shapes.space_to_depth, {"block_size": int, "mode": ("CRD",)}),
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE,
    "TopK": Operator(
        shapes.top_k, {"k_dims": int, "axis": int, "output": ("value", "index", "both")}
    ),
    "CAST": Operator(shapes.same, {"out_dtype": ("FLOAT32", "FLOAT16", "INT32")}),
    "QUANTIZE": _CONVERSION,
    "DEQUANTIZE": _CONVERSION,
}
