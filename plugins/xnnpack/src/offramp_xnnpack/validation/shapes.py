"""The payload's vocabulary: how each operation is checked, and which `xnn_define_*` it becomes.

XNNPACK trusts its caller about sizes, and a payload may have been edited. So each function here
takes the operands' shapes and the attributes, raises `ValueError` or `TypeError` unless they make
sense, and works out the shape that the library will really write.

Images are (N, H, W, C), filters (out, H, W, in / groups), and `padding` is
(top, right, bottom, left). With `dynamic`, a float input is first quantized to int8.
"""

import math
from collections.abc import Callable
from ctypes import c_float
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from offramp_xnnpack import binding
from offramp_xnnpack.binding import size_array

Shape = tuple[int, ...]
INF = math.inf
_LARGEST = 2**31 - 1
# Not an XNNPACK node: `rewrites/winograd.py` expands it into nodes when it is loaded.
WINOGRAD = "winograd_convolution"


class Node(NamedTuple):
    """The call `xnn_define_<function>(subgraph, *parameters, *input ids, output id, flags)`."""

    shape: Shape
    function: str
    parameters: tuple[Any, ...] = ()
    flags: int = 0
    # How many pointers the operator keeps in its indirection buffer.
    pointers: int = 0
    # For dynamic quantization, how many of the input's last axes share a range. Otherwise 0.
    dynamic_axes: int = 0


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _integers(numbers: Any, count: int, minimum: int = 0) -> None:
    if len(numbers) != count or not all(
        type(n) is int and minimum <= n <= _LARGEST for n in numbers
    ):
        raise ValueError(f"{numbers!r} should be {count} integers of {minimum} or more")


def _limits(low: float, high: float) -> tuple[float, float]:
    _expect(low <= high, "its lower limit is above its upper one")
    return float(low), float(high)


def _unary(name: str, x: Shape, /) -> Node:
    return Node(x, "unary", (binding.UNARY[name], None))


def _unary_with(name: str, x: Shape, *parameters: float) -> Node:
    return Node(x, "unary", (binding.UNARY[name], (c_float * 2)(*parameters)))


def _clamp(x: Shape, /, *, output_min: float, output_max: float) -> Node:
    return _unary_with("clamp", x, *_limits(output_min, output_max))


def _elu(x: Shape, /, *, alpha: float) -> Node:
    return _unary_with("elu", x, alpha)


def _leaky_relu(x: Shape, /, *, negative_slope: float) -> Node:
    return _unary_with("leaky_relu", x, negative_slope)


def _binary(name: str, a: Shape, b: Shape, /) -> Node:
    shape = a if a == b else np.broadcast_shapes(a, b)
    return Node(shape, "binary", (binding.BINARY[name], None))


def _reduce(name: str, x: Shape, /, *, axes: Shape, keep_dims: bool) -> Node:
    _integers(axes, len(axes))
    _expect(axes and list(axes) == sorted(set(axes)) and axes[-1] < len(x), "bad axes")
    shape = tuple(1 if i in axes else n for i, n in enumerate(x) if keep_dims or i not in axes)
    parameters = binding.REDUCE[name], len(axes), size_array(axes)
    return Node(shape, "static_reduce", parameters, binding.KEEP_DIMS if keep_dims else 0)


def _softmax(x: Shape, /, *, attention: bool = False) -> Node:
    _expect(x, "its input has no axis")
    return Node(x, "softmax")


def _fully_connected(
    x: Shape,
    weight: Shape,
    bias: Shape | None = None,
    /,
    *,
    dynamic: bool = False,
    output_min: float = -INF,
    output_max: float = INF,
) -> Node:
    rows, columns = weight
    _expect(x[-1:] == (columns,) and bias in (None, (rows,)), "its weights do not fit its input")
    limits = _limits(output_min, output_max)
    return Node((*x[:-1], rows), "fully_connected", limits, dynamic_axes=int(dynamic is True))


def _batch_matrix_multiply(a: Shape, b: Shape, /, *, transpose_b: bool) -> Node:
    rows, inner = a[-2:]
    depth, columns = b[:-3:-1] if transpose_b else b[-2:]
    _expect(inner == depth, "its matrices do not fit each other")
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns)
    return Node(shape, "batch_matrix_multiply", (), binding.TRANSPOSE_B if transpose_b else 0)


def _window(
    x: Shape, kernel: Shape, padding: Shape, stride: Shape, dilation: Shape
) -> tuple[Shape, Shape]:
    """The padded image's size, and how many pixels a window spans."""
    _integers(padding, 4)
    for pair in (kernel, stride, dilation):
        _integers(pair, 2, minimum=1)
    _, height, width, _ = x
    top, right, bottom, left = padding
    padded = top + height + bottom, left + width + right
    span = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    _integers(padded + span, 4)
    return padded, span


def _positions(x: Shape, kernel: Shape, padding: Shape, stride: Shape, dilation: Shape) -> Shape:
    padded, span = _window(x, kernel, padding, stride, dilation)
    _expect(span[0] <= padded[0] and span[1] <= padded[1], "its window exceeds the padded image")
    return tuple((n - k) // s + 1 for n, k, s in zip(padded, span, stride, strict=True))


def _channels(x: Shape, weight: Shape, bias: Shape | None, groups: int) -> Shape:
    """The number of groups, and the input and output channels of each."""
    _integers((groups,), 1, minimum=1)
    outputs, _, _, inputs = weight
    _expect(
        x[3:] == (inputs * groups,) and outputs % groups == 0 and bias in (None, (outputs,)),
        "its weights do not fit its input",
    )
    return groups, inputs, outputs // groups


def _convolution(
    x: Shape,
    weight: Shape,
    bias: Shape | None = None,
    /,
    *,
    padding: Shape,
    stride: Shape,
    dilation: Shape,
    groups: int,
    dynamic: bool = False,
    output_min: float = -INF,
    output_max: float = INF,
) -> Node:
    kernel = weight[1:3]
    size = _positions(x, kernel, padding, stride, dilation)
    channels, limits = _channels(x, weight, bias, groups), _limits(output_min, output_max)
    parameters = (*padding, *kernel, *stride, *dilation, *channels, *limits)
    pointers = math.prod(size + kernel)
    shape, axes = (x[0], *size, weight[0]), 3 * (dynamic is True)
    return Node(shape, "convolution_2d", parameters, pointers=pointers, dynamic_axes=axes)


def _deconvolution(
    x: Shape,
    weight: Shape,
    bias: Shape | None = None,
    /,
    *,
    padding: Shape,
    adjustment: Shape,
    stride: Shape,
    dilation: Shape,
    groups: int,
    output_min: float = -INF,
    output_max: float = INF,
) -> Node:
    kernel = weight[1:3]
    padded, span = _window(x, kernel, padding, stride, dilation)
    _integers(adjustment, 2)
    _expect(
        adjustment[0] < stride[0] and adjustment[1] < stride[1],
        "its output padding is not below its stride",
    )
    size = tuple(
        (x[i + 1] - 1) * stride[i] + span[i] + adjustment[i] - (padded[i] - x[i + 1])
        for i in (0, 1)
    )
    channels, limits = _channels(x, weight, bias, groups), _limits(output_min, output_max)
    parameters = (*padding, *adjustment, *kernel, *stride, *dilation, *channels, *limits)
    pointers = math.prod(size + kernel) + 16 * math.prod(stride)
    return Node((x[0], *size, weight[0]), "deconvolution_2d", parameters, pointers=pointers)


def _pooling(
    function: str, x: Shape, kernel: Shape, padding: Shape, stride: Shape, dilation: Shape = ()
) -> Node:
    size = _positions(x, kernel, padding, stride, dilation or (1, 1))
    _integers((math.prod(kernel),), 1, minimum=2)
    parameters = (*padding, *kernel, *stride, *dilation, -INF, INF)
    return Node((x[0], *size, x[3]), function, parameters, pointers=math.prod(size + kernel))


def _average_pooling(x: Shape, /, *, kernel: Shape, padding: Shape, stride: Shape) -> Node:
    return _pooling("average_pooling_2d", x, kernel, padding, stride)


def _max_pooling(
    x: Shape, /, *, kernel: Shape, padding: Shape, stride: Shape, dilation: Shape
) -> Node:
    _integers(dilation, 2, minimum=1)
    return _pooling("max_pooling_2d", x, kernel, padding, stride, dilation)


def _resize(x: Shape, /, *, size: Shape, align_corners: bool) -> Node:
    batch, _, _, channels = x
    _integers(size, 2, minimum=1)
    flags = binding.ALIGN_CORNERS if align_corners else 0
    shape = batch, *size, channels
    return Node(shape, "static_resize_bilinear_2d", size, flags, pointers=5 * math.prod(size))


def _reshape(x: Shape, /, *, shape: Shape) -> Node:
    _integers(shape, min(len(shape), binding.MAX_RANK), minimum=1)
    _expect(math.prod(shape) == math.prod(x), "it changes the number of elements")
    return Node(shape, "static_reshape", (len(shape), size_array(shape)))


def _transpose(x: Shape, /, *, perm: Shape) -> Node:
    _integers(perm, len(x))
    _expect(x and sorted(perm) == list(range(len(x))), "its axes are not a permutation")
    return Node(tuple(x[i] for i in perm), "static_transpose", (len(x), size_array(perm)))


def _slice(x: Shape, /, *, offsets: Shape, sizes: Shape) -> Node:
    _integers(offsets, len(x))
    _integers(sizes, len(x), minimum=1)
    inside = all(start + size <= n for start, size, n in zip(offsets, sizes, x, strict=True))
    _expect(x and inside, "it reaches outside its input")
    return Node(sizes, "static_slice", (len(x), size_array(offsets), size_array(sizes)))


def _pad(x: Shape, /, *, before: Shape, after: Shape, value: float) -> Node:
    _expect(x, "its input has no axis")
    _integers(before, len(x))
    _integers(after, len(x))
    shape = tuple(map(sum, zip(before, x, after, strict=True)))
    return Node(shape, "static_constant_pad", (size_array(before), size_array(after), float(value)))


def _concatenate(first: Shape, /, *others: Shape, axis: int) -> Node:
    _integers((axis,), 1)
    _expect(axis < len(first) and 0 < len(others) < binding.MAX_CONCATENATED, "bad axis or count")
    head, tail = first[:axis], first[axis + 1 :]
    fit = all(len(x) == len(first) and (x[:axis], x[axis + 1 :]) == (head, tail) for x in others)
    _expect(fit, "its inputs do not fit each other")
    return Node((*head, first[axis] + sum(x[axis] for x in others), *tail), "concatenate", (axis,))


NODES: dict[str, Callable[..., Node]] = {
    **{name: partial(_unary, name) for name in binding.UNARY},
    **{name: partial(_binary, name) for name in binding.BINARY},
    **{f"reduce_{name}": partial(_reduce, name) for name in binding.REDUCE},
    "clamp": _clamp,
    # These two differ from an addition and a copy only in `reference.py`, on extreme values.
    "causal_mask": partial(_binary, "add"),
    "wrap_angle": lambda x: _clamp(x, output_min=-INF, output_max=INF),
    # A power by 0 or 1, which `where` is made of. Unlike others, it does not magnify a denormal.
    "select_power": partial(_binary, "pow"),
    "elu": _elu,
    "leaky_relu": _leaky_relu,
    "softmax": _softmax,
    "fully_connected": _fully_connected,
    "batch_matrix_multiply": _batch_matrix_multiply,
    "convolution_2d": _convolution,
    "deconvolution_2d": _deconvolution,
    "average_pooling_2d": _average_pooling,
    "max_pooling_2d": _max_pooling,
    "static_resize_bilinear_2d": _resize,
    "static_reshape": _reshape,
    "static_transpose": _transpose,
    "static_slice": _slice,
    "static_constant_pad": _pad,
    "concatenate": _concatenate,
}
# Their third input is an optional bias, and they can clamp their result.
BIASED = ("fully_connected", "convolution_2d", "deconvolution_2d")
# Their second input is a weight, which XNNPACK repacks once if it is a constant.
PACKING = (*BIASED, "batch_matrix_multiply")
