"""The result shapes of ENN's operators, from their operands' shapes and their parameters.

Each rule raises `ValueError` where these do not fit together.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offramp.sdk import Value

Shape: TypeAlias = tuple[int, ...]
Parameters: TypeAlias = Mapping[str, Any]


def dims(value: Value) -> Shape:
    """The shape that ENN sees. It has no rank 0."""
    return value.fixed_shape or (1,)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def pair(p: Parameters, name: str) -> tuple[int, int]:
    """The parameters `name_h` and `name_w`. Only an average pool's dilation is ever absent."""
    return p.get(f"{name}_h", 1), p.get(f"{name}_w", 1)


def padding(p: Parameters, name: str = "explicit_padding") -> list[tuple[int, int]]:
    """`(before, after)` for each axis. ENN lists all the befores, then all the afters."""
    flat = p[name]
    expect(min(flat, default=0) >= 0, f"{name} is negative")
    return list(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def _image(x: Shape) -> Shape:
    expect(len(x) == 4, "the input is not NCHW")
    return x


def _axis(x: Shape, axis: int) -> int:
    expect(0 <= axis < len(x), f"axis {axis} is out of range")
    return axis


def _with(x: Shape, axis: int, sizes: Sequence[int]) -> Shape:
    return (*x[: _axis(x, axis)], *sizes, *x[axis + 1 :])


def _vectors(operands: Sequence[Shape], size: int) -> None:
    expect(all(shape == (size,) for shape in operands), f"a parameter tensor is not [{size}]")


def _windows(x: Shape, p: Parameters, *, transposed: bool = False) -> Shape:
    expect(len(p["explicit_padding"]) == 4, "explicit_padding is not [top, left, bottom, right]")
    geometry = [pair(p, name) for name in ("kernel", "stride", "dilation")]
    expect(min(map(min, geometry)) >= 1, "kernel, stride and dilation must be positive")
    sizes = []
    for size, pads, kernel, stride, dilation in zip(
        _image(x)[2:], map(sum, padding(p)), *geometry, strict=True
    ):
        span = dilation * (kernel - 1) + 1
        grown = (size - 1) * stride + span - pads
        sizes.append(grown if transposed else (size + pads - span) // stride + 1)
    return tuple(sizes)


def same(p: Parameters, x: Shape) -> list[Shape]:
    return [x]


def broadcast(p: Parameters, left: Shape, right: Shape) -> list[Shape]:
    return [np.broadcast_shapes(left, right)]


def convolution(
    p: Parameters, x: Shape, weight: Shape, *bias: Shape, depthwise: bool, transposed: bool
) -> list[Shape]:
    sizes = _windows(x, p, transposed=transposed)
    inputs, outputs, groups = p["in_channels"], p["out_channels"], p["groups"]
    expect(inputs == x[1], "in_channels is not the input's")
    expect(groups >= 1 and not inputs % groups and not outputs % groups, "groups do not divide")
    expect(not depthwise or inputs == outputs == groups, "it is not depthwise")
    expect(not transposed or groups == 1, "a transposed convolution has no groups")
    expected = (outputs, inputs // groups, *pair(p, "kernel"))
    expect(weight == expected, "the weight does not match the parameters")
    _vectors(bias, outputs)
    return [(x[0], outputs, *sizes)]


def pool(p: Parameters, x: Shape) -> list[Shape]:
    return [(*x[:2], *_windows(x, p))]


def fully_connected(p: Parameters, x: Shape, weight: Shape, *bias: Shape) -> list[Shape]:
    expect(
        weight == (p["out_channels"], p["in_channels"]), "the weight does not match the channels"
    )
    expect(x[-1] == weight[1], "in_channels is not the input's last size")
    _vectors(bias, weight[0])
    return [(*x[:-1], weight[0])]


def batch_matmul(p: Parameters, left: Shape, right: Shape) -> list[Shape]:
    expect(len(left) == len(right) == 3 and left[::2] == right[:2], "not [b, m, k] by [b, k, n]")
    return [(*left[:2], right[2])]


def prelu(p: Parameters, x: Shape, slope: Shape) -> list[Shape]:
    if slope != (1,):
        _vectors([slope], _image(x)[1])
    return [x]


def softmax(p: Parameters, x: Shape) -> list[Shape]:
    _axis(x, p["axis"] + len(x) * (p["axis"] < 0))
    return [x]


def batch_norm(p: Parameters, x: Shape, *vectors: Shape) -> list[Shape]:
    _vectors(vectors, _image(x)[1])
    return [x]


def group_norm(p: Parameters, x: Shape, *vectors: Shape) -> list[Shape]:
    expect(
        p["num_groups"] >= 1 and not _image(x)[1] % p["num_groups"], "num_groups does not divide"
    )
    return batch_norm(p, x, *vectors)


def layer_norm(p: Parameters, x: Shape, *vectors: Shape) -> list[Shape]:
    _vectors(vectors, x[-1])
    return [x]


def rms_norm(p: Parameters, x: Shape, weight: Shape) -> list[Shape]:
    expect(p["normalize_shape"] == x[-1:], "normalize_shape is not the last axis")
    expect(p["axis"] == (len(x) - 1,), "axis is not the last")
    return layer_norm(p, x, weight)


def reduce(p: Parameters, x: Shape, *, name: str = "axis") -> list[Shape]:
    axes = {_axis(x, axis) for axis in p[name]}
    expect(0 < len(axes) == len(p[name]), f"{name} is empty, or repeats")
    kept = [axis for axis in range(len(x)) if p["keep_dims"] or axis not in axes]
    return [tuple(1 if axis in axes else x[axis] for axis in kept)]


def reshape(p: Parameters, x: Shape) -> list[Shape]:
    expect(math.prod(p["new_shape"]) == math.prod(x), "new_shape has another element count")
    return [p["new_shape"]]


def transpose(p: Parameters, x: Shape) -> list[Shape]:
    expect(sorted(p["perm"]) == list(range(len(x))), "perm is not a permutation of the axes")
    return [tuple(x[axis] for axis in p["perm"])]


def concat(p: Parameters, *parts: Shape) -> list[Shape]:
    axis = p["axis"]
    expect(len({_with(part, axis, [0]) for part in parts}) == 1, "the inputs differ off the axis")
    return [_with(parts[0], axis, [sum(part[axis] for part in parts)])]


def strided_slice(p: Parameters, x: Shape) -> list[Shape]:
    shrunk = p.get("shrink_axis_mask", 0)
    expect(len(p["begin"]) == len(p["end"]) == len(p["strides"]) == len(x), "not of full rank")
    expect(0 <= shrunk < 1 << len(x), "shrink_axis_mask names no axis")
    sizes = []
    for axis, (begin, end, stride) in enumerate(
        zip(p["begin"], p["end"], p["strides"], strict=True)
    ):
        expect(0 <= begin < end <= x[axis] and stride >= 1, f"axis {axis} is sliced out of range")
        if shrunk >> axis & 1:
            expect(end == begin + 1, f"axis {axis} is shrunk, but keeps several entries")
        else:
            sizes.append(len(range(begin, end, stride)))
    return [tuple(sizes)]


def split(p: Parameters, x: Shape) -> list[Shape]:
    expect(sum(p["point"]) == x[_axis(x, p["axis"])], "the sizes in point do not fill the axis")
    return [_with(x, p["axis"], [size]) for size in p["point"]]


def pad(p: Parameters, x: Shape, *, name: str = "explicit_padding") -> list[Shape]:
    expect(len(p[name]) == 2 * len(x), f"{name} is not two per axis")
    return [tuple(size + sum(pads) for size, pads in zip(x, padding(p, name), strict=True))]


def reverse(p: Parameters, x: Shape, axes: Shape) -> list[Shape]:
    expect(len(axes) == 1, "the axes are not a vector")
    return [x]


def gather(p: Parameters, x: Shape, indices: Shape) -> list[Shape]:
    return [_with(x, p["axis"], indices)]


def depth_to_space(p: Parameters, x: Shape) -> list[Shape]:
    batch, channels, height, width = _image(x)
    block = p["block_size"]
    expect(block >= 1 and not channels % block**2, "block_size does not divide the channels")
    return [(batch, channels // block**2, height * block, width * block)]


def space_to_depth(p: Parameters, x: Shape) -> list[Shape]:
    batch, channels, height, width = _image(x)
    block = p["block_size"]
    expect(block >= 1 and not height % block and not width % block, "block_size does not divide")
    return [(batch, channels * block**2, height // block, width // block)]


def resize(p: Parameters, x: Shape) -> list[Shape]:
    expect(len(p["upsampling_factor"]) == 2, "upsampling_factor is not [height, width]")
    expect(p["align_corners"] != p["half_pixel_centers"], "it samples at corners or at centres")
    exact = np.multiply(_image(x)[2:], p["upsampling_factor"])
    expect(np.all(np.abs(exact) < 2**31), "upsampling_factor is out of range")
    expect(np.allclose(exact, exact.round(), 0, 1e-6), "upsampling_factor gives no whole size")
    return [(*x[:2], *map(round, exact))]


def top_k(p: Parameters, x: Shape) -> list[Shape]:
    expect(1 <= p["k_dims"] <= x[-1], "k_dims is out of range")
    expect(p["axis"] == len(x) - 1, "axis is not the last")
    return [(*x[:-1], p["k_dims"])] * (2 if p["output"] == "both" else 1)
