"""NumPy kernels for simulators: plain, vendor-neutral, and quick enough for whole models.

Images are (N, C, *spatial), with any number of spatial axes. `kernel`, `stride` and `dilation` have
one number per spatial axis, and `padding` one `(before, after)` pair; None means no stride,
dilation or padding. Windows that do not fit the padded input are dropped.

A float result has its input's dtype, and is computed in float32 or better. Arguments that do not
fit together raise `ValueError`. No kernel writes to its inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from offramp._ir.values import Array

__all__ = [
    "avg_pool",
    "conv",
    "conv_transpose",
    "depth_to_space",
    "erf",
    "gelu",
    "log_softmax",
    "max_pool",
    "max_pool_indices",
    "normalize",
    "resize_linear",
    "resize_nearest",
    "sigmoid",
    "softmax",
    "top_k",
]

_Sizes: TypeAlias = Sequence[int] | None
_Padding: TypeAlias = Sequence[tuple[int, int]] | None


class _Windows:
    """Where a kernel's cells fall on a padded image."""

    def __init__(
        self, kernel: Sequence[int], stride: _Sizes, padding: _Padding, dilation: _Sizes
    ) -> None:
        self.kernel = tuple(kernel)
        self.stride = stride or (1,) * len(kernel)
        self.padding = padding or ((0, 0),) * len(kernel)
        self.dilation = dilation or (1,) * len(kernel)
        if min(*kernel, *self.stride, *self.dilation) < 1 or np.min(self.padding) < 0:
            raise ValueError("kernel, stride and dilation must be positive, padding not negative")
        self.spans = [d * (k - 1) + 1 for k, d in zip(kernel, self.dilation, strict=True)]

    def pad(self, x: Array, fill: float = 0) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=fill)

    def counts(self, padded: Array) -> list[int]:
        axes = zip(padded.shape[2:], self.spans, self.stride, strict=True)
        counts = [(size - span) // step + 1 for size, span, step in axes]
        if min(counts) < 1:
            raise ValueError(f"a window of {self.spans} does not fit {list(padded.shape[2:])}")
        return counts

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each cell of the kernel, in C order, a view of what it sees in every window."""
        counts = self.counts(padded)
        for cell in np.ndindex(*self.kernel):
            axes = zip(cell, self.dilation, self.stride, counts, strict=True)
            yield _crop(padded, [slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in axes])


def _crop(image: Array, parts: Sequence[slice]) -> Array:
    return image[(slice(None),) * 2 + tuple(parts)]


def _wide(x: Array) -> Array:
    return x.astype(np.result_type(x.dtype, np.float32), copy=False)


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - axis - 1))


def conv(
    x: Array,
    weight: Array,
    *,
    stride: _Sizes = None,
    padding: _Padding = None,
    dilation: _Sizes = None,
    groups: int = 1,
) -> Array:
    """Convolution over zero padding. `weight` is (out channels, C / groups, *kernel)."""
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ValueError(f"weight {weight.shape} in {groups} groups does not fit input {x.shape}")
    windows = _Windows(weight.shape[2:], stride, padding, dilation)
    padded = windows.pad(_wide(x))
    counts = windows.counts(padded)
    columns = np.stack(list(windows.taps(padded)), axis=2)
    filters = _wide(weight).reshape(groups, weight.shape[0] // groups, -1)
    result: Array = filters @ columns.reshape(len(x), groups, -1, math.prod(counts))
    return result.reshape(len(x), -1, *counts).astype(x.dtype, copy=False)


def conv_transpose(
    x: Array,
    weight: Array,
    *,
    stride: _Sizes = None,
    padding: _Padding = None,
    output_padding: _Sizes = None,
    dilation: _Sizes = None,
    groups: int = 1,
) -> Array:
    """Transposed convolution. `weight` is (C, out channels / groups, *kernel).

    `padding` is cut from the full result, whose far ends are first extended by `output_padding`.
    """
    if x.shape[1] != weight.shape[0] or weight.shape[0] % groups:
        raise ValueError(f"weight {weight.shape} in {groups} groups does not fit input {x.shape}")
    windows = _Windows(weight.shape[2:], stride, padding, dilation)
    filters = _wide(weight).reshape(groups, weight.shape[0] // groups, -1).swapaxes(1, 2)
    columns = filters @ _wide(x).reshape(len(x), groups, x.shape[1] // groups, -1)
    columns = columns.reshape(len(x), groups * weight.shape[1], -1, *x.shape[2:])
    axes = zip(x.shape[2:], windows.stride, windows.spans, strict=True)
    full = np.zeros((*columns.shape[:2], *((n - 1) * s + k for n, s, k in axes)), columns.dtype)
    for cell, tap in enumerate(windows.taps(full)):
        tap += columns[:, :, cell]
    if output_padding:
        full = np.pad(full, [(0, 0), (0, 0), *((0, extra) for extra in output_padding)])
    kept = [slice(a, n - b) for (a, b), n in zip(windows.padding, full.shape[2:], strict=True)]
    if any(part.start >= part.stop for part in kept):
        raise ValueError(f"padding {padding} leaves nothing of {list(full.shape[2:])}")
    return _crop(full, kept).astype(x.dtype, copy=False)


def avg_pool(
    x: Array,
    kernel: Sequence[int],
    *,
    stride: _Sizes = None,
    padding: _Padding = None,
    dilation: _Sizes = None,
    count_padding: bool = False,
) -> Array:
    """Each window's mean. Padded cells are zeros if `count_padding`, and otherwise left out."""
    windows = _Windows(kernel, stride, padding, dilation)
    total: Array = functools.reduce(np.add, windows.taps(windows.pad(_wide(x))))
    counted = windows.pad(np.ones((1, 1, *x.shape[2:]), total.dtype), count_padding)
    mean: Array = total / functools.reduce(np.add, windows.taps(counted))
    return mean.astype(x.dtype, copy=False)


def max_pool(
    x: Array,
    kernel: Sequence[int],
    *,
    stride: _Sizes = None,
    padding: _Padding = None,
    dilation: _Sizes = None,
) -> Array:
    """Each window's maximum. Padded cells never win, and NaN always does."""
    windows = _Windows(kernel, stride, padding, dilation)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return functools.reduce(np.maximum, windows.taps(windows.pad(x, lowest)))


def max_pool_indices(
    x: Array,
    kernel: Sequence[int],
    *,
    stride: _Sizes = None,
    padding: _Padding = None,
    dilation: _Sizes = None,
) -> Array:
    """Where `max_pool` finds each first maximum: int64 positions in the flattened spatial axes."""
    windows = _Windows(kernel, stride, padding, dilation)
    best = max_pool(x, kernel, stride=stride, padding=padding, dilation=dilation)
    places = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    found = np.full(best.shape, -1, np.int64)
    taps = zip(windows.taps(windows.pad(x)), windows.taps(windows.pad(places, -1)), strict=True)
    for tap, place in taps:
        np.copyto(found, place, where=(found < 0) & ((tap == best) | np.isnan(tap)))
    return found


def _sources(size: int, count: int, align_corners: bool, half_pixel: bool) -> Array:
    steps = np.arange(count)
    if align_corners:
        return steps * (size - 1) / max(count - 1, 1)
    return (steps + 0.5) * size / count - 0.5 if half_pixel else steps * size / count


def resize_nearest(
    x: Array, size: Sequence[int], *, align_corners: bool = False, half_pixel: bool = False
) -> Array:
    """Resamples the spatial axes to `size`, from the positions that `resize_linear` reads.

    With either flag a position is rounded, halves up. With neither it is rounded down.
    """
    for axis, count in zip(range(2, x.ndim), size, strict=True):
        sources = _sources(x.shape[axis], count, align_corners, half_pixel)
        nearest = np.floor(sources + 0.5 * (align_corners or half_pixel)).astype(np.intp)
        x = x.take(nearest, axis, mode="clip")
    return x


def resize_linear(
    x: Array, size: Sequence[int], *, align_corners: bool = False, half_pixel: bool = False
) -> Array:
    """Resamples the spatial axes to `size`, interpolating between two neighbours on each.

    Output `i` of `m` reads position `i * n / m` of `n`, kept within the edges. With `align_corners`
    it is `i * (n - 1) / (m - 1)`; otherwise, with `half_pixel`, `(i + 0.5) * n / m - 0.5`.
    """
    result = _wide(x)
    for axis, count in zip(range(2, x.ndim), size, strict=True):
        sources = _sources(x.shape[axis], count, align_corners, half_pixel)
        sources = sources.clip(0, x.shape[axis] - 1)
        low = sources.astype(np.intp)
        share = _along((sources - low).astype(result.dtype), axis, x.ndim)
        below, above = result.take(low, axis), result.take(low + 1, axis, mode="clip")
        result = below * (1 - share) + above * share
    return result.astype(x.dtype, copy=False)


def softmax(x: Array, axis: int) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    powers: Array = np.exp(_wide(x) - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    return powers.astype(x.dtype, copy=False)


def log_softmax(x: Array, axis: int) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted: Array = _wide(x) - x.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted.astype(x.dtype, copy=False)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, accurate to float32."""
    small = np.exp(-np.abs(x.astype(np.float64)))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small), x.dtype)


@functools.cache
def _erfc_coefficients() -> Array:
    # erfc(z) * exp(z * z) is smooth in t = 2 / (2 + z). Past z = 14, float32 holds erfc as 0.
    t = np.linspace(2 / 16, 1, 200)
    return np.polyfit(t, [math.erfc(z) * math.exp(z * z) for z in 2 / t - 2], 12)


def _erfc(z: Array) -> Array:
    """For float64 `z >= 0`, to a relative 1e-9."""
    t = 2 / (2 + z)
    total: Array = np.exp(-z * z)
    series = np.zeros_like(t)
    for coefficient in _erfc_coefficients():
        series *= t
        series += coefficient
    total *= series
    return total


def erf(x: Array) -> Array:
    """The error function, accurate to float32."""
    z = np.abs(x.astype(np.float64))
    near_zero = z * (1 - np.minimum(z, 1) ** 2 / 3) * (2 / math.sqrt(math.pi))
    return np.asarray(np.copysign(np.where(z < 0.02, near_zero, 1 - _erfc(z)), x), x.dtype)


def gelu(x: Array, *, tanh: bool = False) -> Array:
    """`x * (1 + erf(x / sqrt(2))) / 2`, accurate to float32, or its usual `tanh` approximation."""
    z = x.astype(np.float64)
    if tanh:
        return np.asarray(z * sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z)), x.dtype)
    tail = _erfc(np.abs(z) / math.sqrt(2)) / 2
    return np.asarray(z * np.where(z < 0, tail, 1 - tail), x.dtype)


def normalize(x: Array, axes: Sequence[int], eps: float, *, center: bool = True) -> Array:
    """`(x - mean) / sqrt(variance + eps)` over `axes`, with the variance divided by the count.

    Without `center`, the mean is taken as 0, which gives RMS normalization.
    """
    offsets = _wide(x) - _wide(x).mean(tuple(axes), keepdims=True) if center else _wide(x)
    variance = np.square(offsets).mean(tuple(axes), keepdims=True)
    return np.asarray(offsets / np.sqrt(variance + eps), x.dtype)


def depth_to_space(x: Array, block: int, *, pixel_shuffle: bool = False) -> Array:
    """(N, C * block ** 2, H, W) to (N, C, H * block, W * block).

    The input's channels are ordered (row, column, C), or (C, row, column) with `pixel_shuffle`.
    """
    batch, _, height, width = x.shape
    if pixel_shuffle:
        cells = x.reshape(batch, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        cells = x.reshape(batch, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return cells.reshape(batch, -1, height * block, width * block)


def top_k(x: Array, k: int, axis: int, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest or smallest along `axis`, best first, and their int64 positions.

    NaN counts as the largest. Of equal elements the earlier comes first.
    """
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k={k} is out of range for {x.shape[axis]} elements")
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
    else:
        order = x.argsort(axis, stable=True)
    positions = order.take(np.arange(k), axis).astype(np.int64)
    return np.take_along_axis(x, positions, axis), positions
