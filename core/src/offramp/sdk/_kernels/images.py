"""Convolution, pooling, resize and depth-to-space kernels."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from offramp._ir.values import Array
from offramp.sdk._kernels.functions import wide

_Sizes: TypeAlias = Sequence[int] | None
_Padding: TypeAlias = Sequence[tuple[int, int]] | None


class _Windows:
    """The geometry of a sliding window over a padded image."""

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
        """For each kernel position, in C order, a view of its input element in every window."""
        counts = self.counts(padded)
        for cell in np.ndindex(*self.kernel):
            axes = zip(cell, self.dilation, self.stride, counts, strict=True)
            yield _crop(padded, [slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in axes])


def _crop(image: Array, parts: Sequence[slice]) -> Array:
    return image[(slice(None),) * 2 + tuple(parts)]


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
    # BLAS rounds a matrix's edges differently, so in float32 equal inputs give unequal outputs.
    padded = windows.pad(x.astype(np.float64))
    counts = windows.counts(padded)
    columns = np.stack(list(windows.taps(padded)), axis=2)
    filters = wide(weight).reshape(groups, weight.shape[0] // groups, -1)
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
    filters = wide(weight).reshape(groups, weight.shape[0] // groups, -1).swapaxes(1, 2)
    columns = filters @ wide(x).reshape(len(x), groups, x.shape[1] // groups, -1)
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
    """Each window's mean. Padding counts as zeros if `count_padding`, and is otherwise left out."""
    windows = _Windows(kernel, stride, padding, dilation)
    total: Array = functools.reduce(np.add, windows.taps(windows.pad(x.astype(np.float64))))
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
    """Each window's maximum. Padding is ignored, and NaN propagates."""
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
    result = wide(x).copy()
    for axis, count in zip(range(2, x.ndim), size, strict=True):
        if count == x.shape[axis]:
            continue
        sources = _sources(x.shape[axis], count, align_corners, half_pixel)
        # Past the last element both neighbours are that element. A weight of 0 makes inf NaN.
        sources = sources.clip(0)
        low = sources.astype(np.intp)
        share = _along((sources - low).astype(result.dtype), axis, x.ndim)
        below, above = result.take(low, axis), result.take(low + 1, axis, mode="clip")
        result = below * (1 - share) + above * share
    return result.astype(x.dtype, copy=False)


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
