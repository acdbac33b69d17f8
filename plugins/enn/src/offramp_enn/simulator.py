"""A NumPy simulator of ENN's operators. It is not Samsung's, and says nothing about speed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from offramp.sdk import Array, EngineError, Op, Subgraph, Value, kernels
from offramp_enn.validation import shapes
from offramp_enn.validation.shapes import Parameters, dims, padding, pair

# A kernel takes the parameters, then the operands. It gives an array, or a sequence of several.
_Kernel: TypeAlias = Callable[..., Array | Sequence[Array]]


class Simulator:
    """Runs a checked graph in float32. With `fp16`, float tensors are rounded to half precision.

    Quantized operands are dequantized, and results are quantized again.
    """

    def __init__(self, graph: Subgraph, *, fp16: bool) -> None:
        self._graph = graph
        self._fp16 = fp16

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        results = zip(
            self._graph.interpret(inputs, self._compute), self._graph.outputs, strict=True
        )
        return [result.reshape(value.fixed_shape) for result, value in results]

    def _compute(self, op: Op, operands: list[Array]) -> list[Array]:
        operands = list(map(self._operand, op.inputs, operands))
        if self._fp16 and "attention" in op.attributes and _empty_rows(operands[0]).any():
            raise EngineError(
                f"a row of the attention scores of {op.origin} is all -inf in half precision, "
                "perhaps by overflow: move the node to another backend with exclude_ops"
            )
        computed = _KERNELS[op.type](op.attributes, *operands)
        results = computed if isinstance(computed, list | tuple) else [computed]
        return list(map(self._stored, op.outputs, map(np.asarray, results)))

    def close(self) -> None:
        """There is nothing to release."""

    def _rounded(self, array: Array) -> Array:
        return array.astype(np.float16) if self._fp16 and array.dtype == np.float32 else array

    def _stored(self, value: Value, result: Array) -> Array:
        if value.quantization is None:
            return self._rounded(result.astype(value.dtype, copy=False))
        # ENN is told a scale and a zero point, but no narrower range than the dtype's.
        qparams = replace(value.quantization, minimum=None, maximum=None)
        return qparams.quantize(result.reshape(value.fixed_shape), value.dtype)

    def _operand(self, value: Value, array: Array) -> Array:
        if value.quantization:
            return value.quantization.dequantize(array).reshape(dims(value))
        array = self._rounded(array).reshape(dims(value))
        return array.astype(np.float32) if array.dtype == np.float16 else array


def _per_channel(vector: Array) -> Array:
    return vector.reshape(-1, 1, 1)


def _convolution(kernel: Callable[..., Array], weight_axes: tuple[int, ...]) -> _Kernel:
    def run(p: Parameters, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y = kernel(
            x,
            weight.transpose(weight_axes),
            stride=pair(p, "stride"),
            padding=padding(p),
            dilation=pair(p, "dilation"),
            groups=p["groups"],
        )
        if bias is not None:
            y = y + _per_channel(bias)
        return y.clip(0, {"RELU": None, "RELU6": 6}[p["activation"]]) if "activation" in p else y

    return run


def _avg_pool(p: Parameters, x: Array) -> Array:
    return kernels.avg_pool(
        x,
        pair(p, "kernel"),
        stride=pair(p, "stride"),
        padding=padding(p),
        count_padding=p["count_include_pad"],
    )


def _max_pool(p: Parameters, x: Array) -> Array:
    stride, dilation = pair(p, "stride"), pair(p, "dilation")
    return kernels.max_pool(
        x, pair(p, "kernel"), stride=stride, padding=padding(p), dilation=dilation
    )


def _fully_connected(p: Parameters, x: Array, weight: Array, bias: Array | float = 0.0) -> Array:
    rows: Array = x.reshape(-1, p["in_channels"]) @ weight.T + bias
    return rows.reshape(*x.shape[:-1], p["out_channels"])


def _prelu(p: Parameters, x: Array, slope: Array) -> Array:
    return np.where(x > 0, x, x * (_per_channel(slope) if slope.size > 1 else slope))


def _batch_norm(p: Parameters, x: Array, *vectors: Array) -> Array:
    weight, bias, mean, variance = map(_per_channel, vectors)
    return np.asarray((x - mean) / np.sqrt(variance + p["epsilon"]) * weight + bias)


def _group_norm(p: Parameters, x: Array, weight: Array, bias: Array) -> Array:
    groups = kernels.normalize(x.reshape(len(x), p["num_groups"], -1), [2], p["epsilon"])
    return np.asarray(groups.reshape(x.shape) * _per_channel(weight) + _per_channel(bias))


def _strided_slice(p: Parameters, x: Array) -> Array:
    (shape,) = shapes.strided_slice(p, x.shape)
    return x[tuple(map(slice, p["begin"], p["end"], p["strides"]))].reshape(shape)


def _space_to_depth(p: Parameters, x: Array) -> Array:
    (shape,), block = shapes.space_to_depth(p, x.shape), p["block_size"]
    return x.reshape(-1, shape[2], block, shape[3], block).transpose(0, 2, 4, 1, 3).reshape(shape)


def _empty_rows(scores: Array) -> Array:
    return np.asarray(np.isneginf(scores).all(-1, keepdims=True))


def _softmax(p: Parameters, x: Array) -> Array:
    weights = kernels.softmax(x, p["axis"])
    return np.where(_empty_rows(x), 0, weights) if "attention" in p else weights


def _top_k(p: Parameters, x: Array) -> Sequence[Array]:
    values, indices = kernels.top_k(x, p["k_dims"], p["axis"])
    return {"value": [values], "index": [indices], "both": [values, indices]}[p["output"]]


def _resize(kernel: Callable[..., Array]) -> _Kernel:
    def run(p: Parameters, x: Array) -> Array:
        (shape,) = shapes.resize(p, x.shape)
        corners, centers = p["align_corners"], p["half_pixel_centers"]
        return kernel(x, shape[2:], align_corners=corners, half_pixel=centers)

    return run


def _plain(function: Callable[..., Array]) -> _Kernel:
    return lambda p, *operands: function(*operands)


_CONV = _convolution(kernels.conv, (0, 1, 2, 3))

_KERNELS: dict[str, _Kernel] = {
    "CONV2D": _CONV,
    "DWCONV2D": _CONV,
    "DECONV2D": _convolution(kernels.conv_transpose, (1, 0, 2, 3)),
    "AVGPOOL2D": _avg_pool,
    "MAXPOOL2D": _max_pool,
    "FC": _fully_connected,
    "BATCH_MATMUL": _plain(np.matmul),
    "ELTSUM": _plain(np.add),
    "SUB": _plain(np.subtract),
    "ELTMUL": _plain(np.multiply),
    "ELTDIV": _plain(np.divide),
    "MAXIMUM": _plain(np.maximum),
    "MIN": _plain(np.minimum),
    # `np.power` takes a square root for a lone exponent of 0.5, which is wrong at -inf.
    "POW": _plain(np.float_power),
    "RELU": lambda p, x: np.maximum(x, 0),
    "GELU": _plain(kernels.gelu),
    "HARDSWISH": lambda p, x: x * (x + 3).clip(0, 6) / 6,
    "HardSigmoid": lambda p, x: (x + 3).clip(0, 6) / 6,
    "SIGMOID": _plain(kernels.sigmoid),
    "TANH": _plain(np.tanh),
    "SQRT": _plain(np.sqrt),
    "RSQRT": lambda p, x: 1 / np.sqrt(x),
    "LOG": _plain(np.log),
    "Sin": _plain(np.sin),
    "Cos": _plain(np.cos),
    "Exp": _plain(np.exp),
    "Neg": _plain(np.negative),
    "Silu": lambda p, x: x * kernels.sigmoid(x),
    "LeakyRelu": lambda p, x: np.where(x > 0, x, x * p["alpha"]),
    "CLIP": lambda p, x: x.clip(p["minimum"], p["maximum"]),
    "PRELU": _prelu,
    "SOFTMAX": _softmax,
    "LOGSOFTMAX": lambda p, x: kernels.log_softmax(x, p["axis"]),
    "BatchNormalization": _batch_norm,
    "LAYERNORM": lambda p, x, weight, bias: (
        kernels.normalize(x, [-1], p["epsilon"]) * weight + bias
    ),
    "GROUPNORM": _group_norm,
    "RMSNORM": lambda p, x, weight: (
        kernels.normalize(x, p["axis"], p["epsilon"], center=False) * weight
    ),
    "REDUCEMEAN": lambda p, x: x.mean(p["axis"], np.float64, keepdims=p["keep_dims"]),
    "REDUCESUM": lambda p, x: x.sum(p["axis"], np.float64, keepdims=p["keep_dims"]),
    "ReduceMax": lambda p, x: x.max(p["axes"], keepdims=p["keep_dims"]),
    "RESHAPE": lambda p, x: x.reshape(p["new_shape"]),
    "TRANSPOSE": lambda p, x: x.transpose(p["perm"]),
    "CONCAT": lambda p, *parts: np.concatenate(parts, p["axis"]),
    "STRIDEDSLICE": _strided_slice,
    "SPLIT": lambda p, x: np.split(x, np.cumsum(p["point"])[:-1], p["axis"]),
    "PAD": lambda p, x: np.pad(x, padding(p)),
    "Pad": lambda p, x: np.pad(x, padding(p, "pads"), constant_values=p["constant_value"]),
    "ReverseV2": lambda p, x, axes: np.flip(x, axes.tolist()),
    "GATHER": lambda p, x, indices: x.take(indices, p["axis"]),
    "DEPTH_TO_SPACE": lambda p, x: kernels.depth_to_space(x, p["block_size"], pixel_shuffle=True),
    "SPACE_TO_DEPTH": _space_to_depth,
    "RESIZE_BILINEAR": _resize(kernels.resize_linear),
    "RESIZE_NEAREST_NEIGHBOR": _resize(kernels.resize_nearest),
    "TopK": _top_k,
    "CAST": lambda p, x: x.astype(p["out_dtype"].lower()),
    "QUANTIZE": lambda p, x: x,
    "DEQUANTIZE": lambda p, x: x,
}
