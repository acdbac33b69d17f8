"""Runs a partition in NumPy, for the calls in which `hazards.py` finds extreme values.

NumPy keeps denormal numbers, and these kernels keep NaN and infinity where PyTorch's do. Quantized
operations still run on XNNPACK, one at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from offramp.sdk import Array, InputError, Op, Subgraph, Sym, evaluate, kernels
from offramp_xnnpack.rewrites.winograd import plain_filters
from offramp_xnnpack.runtime.hazards import causal_matmuls, quantizes_input
from offramp_xnnpack.validation.shapes import WINOGRAD

# PyTorch's causal attention takes this many keys at a time, and skips blocks that are all masked.
_KEY_BLOCK = 512


def run_reference(
    graph: Subgraph,
    inputs: Sequence[Array],
    sizes: Mapping[str, int],
    native: Callable[[Subgraph, list[Array]], Sequence[Array]],
) -> list[Array]:
    """`graph` has been checked at these sizes. `native` runs a graph on XNNPACK."""
    causal = causal_matmuls(graph)

    def compute(op: Op, operands: list[Array]) -> Any:
        shape = evaluate(op.outputs[0].shape, sizes)
        if 0 in shape:
            return np.empty(shape, op.outputs[0].dtype)
        if any(value.quantization for value in (*op.inputs, *op.outputs)):
            return _quantized(op, operands, native)
        attributes = {name: _fixed(item, sizes) for name, item in op.attributes.items()}
        low, high = attributes.pop("output_min", -np.inf), attributes.pop("output_max", np.inf)
        attributes.pop("dynamic", None)
        if op in causal and op.attributes == {"transpose_b": False}:
            result = _causal_matmul(*operands)
        else:
            result = _KERNELS[op.type](*operands, **attributes)
        result = np.asarray(result, op.outputs[0].dtype).reshape(shape)
        if (low, high) != (-np.inf, np.inf):
            low, high = np.float32(low), np.float32(high)
            result = np.where(result < low, low, np.where(result > high, high, result))
        return result

    return graph.interpret(inputs, compute)


def _fixed(item: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(item, tuple):
        return tuple(_fixed(part, sizes) for part in item)
    return evaluate(item, sizes) if isinstance(item, Sym) else item


def _quantized(
    op: Op, operands: list[Array], native: Callable[[Subgraph, list[Array]], Sequence[Array]]
) -> Array:
    if quantizes_input(op) and not np.isfinite(operands[0]).all():
        raise InputError(
            f"NaN or an infinity reached the quantized node {op.origin[:80]!r}, and integers hold "
            "neither. Pass finite inputs, or lower the model without quantizing that layer"
        )
    given = {
        value: np.array(array, order="C")
        for value, array in zip(op.inputs, operands, strict=True)
        if not value.is_constant
    }
    return native(Subgraph(tuple(given), op.outputs, (op,)), list(given.values()))[0]


def _causal_matmul(weights: Array, values: Array) -> Array:
    total = _matmul(weights[..., :_KEY_BLOCK], values[..., :_KEY_BLOCK, :])
    for start in range(_KEY_BLOCK, weights.shape[-1], _KEY_BLOCK):
        block = weights[..., start : start + _KEY_BLOCK]
        part = _matmul(block, values[..., start : start + _KEY_BLOCK, :])
        total += np.where(block.any(-1, keepdims=True), part, 0)
    return total


def _matmul(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    return np.asarray(a @ (b.swapaxes(-1, -2) if transpose_b else b))


def _biased(kernel: Callable[..., Array]) -> Callable[..., Array]:
    def run(x: Array, weight: Array, *bias: Array, **attributes: Any) -> Array:
        return sum(bias, kernel(x, weight, **attributes))

    return run


def _on_images(
    kernel: Callable[..., Array], x: Array, /, *others: Array, **attributes: Any
) -> Array:
    """The SDK's kernels take channels first, and padding in pairs."""
    if "padding" in attributes:
        top, right, bottom, left = attributes["padding"]
        attributes["padding"] = (top, bottom), (left, right)
    images = (np.moveaxis(array, 3, 1) for array in (x, *others))
    return np.moveaxis(kernel(*images, **attributes), 1, 3)


def _deconvolution(
    x: Array, weight: Array, *, groups: int, adjustment: Sequence[int], **window: Any
) -> Array:
    outputs, inputs, *kernel = weight.shape
    filters = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    filters = filters.reshape(groups * inputs, -1, *kernel)
    return kernels.conv_transpose(x, filters, groups=groups, output_padding=adjustment, **window)


def _winograd(x: Array, transformed: Array) -> Array:
    return _on_images(kernels.conv, x, plain_filters(transformed), padding=(1, 1, 1, 1))


def _reduce(name: str, x: Array, *, axes: tuple[int, ...], keep_dims: bool) -> Any:
    if name in ("max", "min"):
        return getattr(x, name)(axes)
    terms = np.square(x) if name.endswith("_squared") else x
    return getattr(terms, name.removesuffix("_squared"))(axes, np.float64)


def _softmax(x: Array, attention: bool = False) -> Array:
    weights = kernels.softmax(x, axis=-1)
    return np.where(np.isneginf(x).all(-1, keepdims=True), 0, weights) if attention else weights


def _wrap_angle(x: Array) -> Array:
    wide = x.astype(np.float64)
    return np.where(np.abs(x) > 1e9, np.arctan2(np.sin(wide), np.cos(wide)), x)


def _leaky_relu(x: Array, negative_slope: Array | float) -> Array:
    return np.where(x > 0, x, x * negative_slope)


def _slice(x: Array, *, offsets: Sequence[int], sizes: Sequence[int]) -> Array:
    return x[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def _pad(x: Array, *, before: Sequence[int], after: Sequence[int], value: float) -> Array:
    return np.pad(x, list(zip(before, after, strict=True)), constant_values=value)


_SAME_IN_NUMPY = (
    "abs add subtract multiply divide maximum minimum copysign exp floor log square tanh"
)
_REDUCTIONS = "sum sum_squared mean mean_squared max min"
# The caller applies `output_min` and `output_max`, and gives the result its dtype and shape.
_KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"reduce_{name}": partial(_reduce, name) for name in _REDUCTIONS.split()},
    **dict.fromkeys(("clamp", "convert", "static_reshape"), lambda x, **_: x),
    "approxgelu": partial(kernels.gelu, tanh=True),
    "atan2": np.arctan2,
    "bankers_rounding": np.rint,
    "causal_mask": lambda scores, mask: np.where(mask < 0, mask, scores),
    "ceiling": np.ceil,
    "cosine": np.cos,
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": lambda x: np.copysign(kernels.gelu(x), x),
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "leaky_relu": _leaky_relu,
    "modulus": np.fmod,
    "negate": np.negative,
    "pow": np.float_power,
    "select_power": lambda x, chosen: np.where(chosen, x, np.float32(1)),
    "prelu": _leaky_relu,
    "reciprocal_square_root": lambda x: 1 / np.sqrt(x),
    "sigmoid": kernels.sigmoid,
    "sign": lambda x: np.nan_to_num(np.sign(x)),
    "sine": np.sin,
    "softmax": _softmax,
    "square_root": np.sqrt,
    "squared_difference": lambda a, b: np.square(a - b),
    "wrap_angle": _wrap_angle,
    "fully_connected": _biased(partial(_matmul, transpose_b=True)),
    "batch_matrix_multiply": _matmul,
    "convolution_2d": _biased(partial(_on_images, kernels.conv)),
    "deconvolution_2d": _biased(partial(_on_images, _deconvolution)),
    WINOGRAD: _biased(_winograd),
    "average_pooling_2d": partial(_on_images, kernels.avg_pool),
    "max_pooling_2d": partial(_on_images, kernels.max_pool),
    "static_resize_bilinear_2d": partial(
        _on_images, partial(kernels.resize_linear, half_pixel=True)
    ),
    "static_transpose": lambda x, perm: x.transpose(perm),
    "static_slice": _slice,
    "static_constant_pad": _pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
}
