"""Kernels that resize and pool images of dynamic sizes, one axis at a time. See `kernels`.

They read the same pixels as PyTorch's CPU kernels, so NaN spreads no further than it does there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from offramp._backends.host.kernels import Result
from offramp.sdk import Array, InputError

# For each pixel of the result along one axis: the position that it reads, and the weight.
_Taps = list[tuple[Array, Array]]
# PyTorch has another kernel for 2-D results whose sides add up to at most this.
_SMALL_IMAGE = 128


def _nearest(size: int, resized: int, ratio: Any, exact: bool, is_small: bool) -> Array:
    cells = np.arange(resized)
    if is_small and not exact and resized in (size, 2 * size):
        return cells * size // resized
    if is_small:
        sources = (cells + 0.5 * exact) * float(np.float32(ratio))
    elif exact:
        sources = np.maximum(_centres(resized, ratio), 0).astype(np.float64) + 0.5
    else:
        sources = cells * float(ratio)
    return np.minimum(sources.astype(np.float32).astype(np.int64), size - 1)


def _centres(resized: int, ratio: Any) -> Array:
    """Where the centre of each pixel lies in the input, with one rounding."""
    return ((np.arange(resized) + 0.5) * float(ratio) - 0.5).astype(type(ratio))


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _taps(size: int, resized: int, ratio: Any, cubic: bool, corners: bool) -> _Taps:
    cells = np.arange(resized)
    if size == resized and not cubic:  # PyTorch then ignores the scale factor.
        return [(cells, np.ones(size)), (cells, np.zeros(size))]
    sources = cells.astype(type(ratio)) * ratio if corners else _centres(resized, ratio)
    sources = sources if cubic else np.maximum(sources, 0)
    left = np.minimum(np.floor(sources).astype(np.int64), size - 1)
    share = np.clip(sources - left, 0, 1)
    if cubic:
        return [(left + i, _cubic(np.abs(share - i), -0.75)) for i in (-1, 0, 1, 2)]
    return [(left, 1 - share), (left + 1, share)]


def _antialiased_taps(size: int, resized: int, ratio: Any, cubic: bool) -> _Taps:
    stretch = max(float(ratio), 1)
    support, centres = (2 if cubic else 1) * stretch, (np.arange(resized) + 0.5) * float(ratio)
    first = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    end = np.minimum((centres + support + 0.5).astype(np.int64), size)
    positions = first + np.arange((end - first).max())[:, None]
    distance = np.abs(positions - centres + 0.5) / stretch
    weights = (_cubic(distance, -0.5) if cubic else np.maximum(1 - distance, 0)) * (positions < end)
    return list(zip(np.minimum(positions, end - 1), weights / weights.sum(0), strict=True))


def _resize(out: Result, x: Array, *, mode: str, corners: bool, scales: tuple[float, ...]) -> Array:
    """A scale of 0 means the ratio of the sizes."""
    sizes = [
        int(size * scale) if resized < 0 else resized
        for size, resized, scale in zip(x.shape[2:], out.shape[2:], scales, strict=True)
    ]
    if 0 in (*sizes, *x.shape[2:]):
        raise InputError(f"an image of size {list(x.shape[2:])} cannot be resized to {sizes}")
    real: Any = np.float64 if x.dtype == np.float64 else np.float32
    is_small = len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE
    for axis in reversed(range(2, x.ndim)):
        size, resized, scale = x.shape[axis], sizes[axis - 2], scales[axis - 2]
        ratio = real(1 / scale) if scale else real(size) / real(resized)
        if corners:
            ratio = real(size - 1) / real(resized - 1) if resized > 1 else real(0)
        if "nearest" in mode:
            x = x.take(_nearest(size, resized, ratio, "exact" in mode, is_small), axis)
            continue
        if not mode.endswith("_aa"):
            taps = _taps(size, resized, ratio, "cubic" in mode, corners)
        elif size != resized:
            taps = _antialiased_taps(size, resized, ratio, "cubic" in mode)
        else:
            continue
        shape = (-1,) + (1,) * (x.ndim - axis - 1)
        terms = (x.take(at, axis, mode="clip") * w.astype(real).reshape(shape) for at, w in taps)
        x = sum(terms, next(terms))
    return x.astype(out.dtype)


def _windows(x: Array, axis: int, count: int) -> tuple[Array, Array]:
    """Where each window of an adaptive pooling starts and ends."""
    if not x.shape[axis]:
        raise InputError(f"adaptive pooling cannot take an empty image of shape {list(x.shape)}")
    edges = np.arange(count + 1) * x.shape[axis]
    return edges[:-1] // count, -(-edges[1:] // count)


def _adaptive_average(out: Result, x: Array, *, axes: int) -> Array:
    if 0 in out.shape:
        return np.empty(out.shape, out.dtype)
    for axis in range(x.ndim - axes, x.ndim):
        windows = zip(*_windows(x, axis, out.shape[axis]), strict=True)
        means = [x[(slice(None),) * axis + (slice(*w),)].mean(axis, np.float64) for w in windows]
        x = np.stack(means, axis)
    return x.astype(out.dtype)


def _adaptive_argmax(out: Result, x: Array, *, axes: int) -> Array:
    """The flat position in its image of each window's first maximum, or else of its last NaN."""
    if 0 in out.shape:
        return np.empty(out.shape, out.dtype)
    image = x.shape[x.ndim - axes :]
    positions = np.broadcast_to(np.arange(np.prod(image)).reshape(image), x.shape)
    for axis in reversed(range(x.ndim - axes, x.ndim)):
        starts, ends = _windows(x, axis, out.shape[axis])
        best, where = x.take(starts, axis), positions.take(starts, axis)
        for step in range(1, (ends - starts).max()):
            at = np.minimum(starts + step, ends - 1)
            other = x.take(at, axis)
            wins = (other > best) | np.isnan(other)
            best = np.where(wins, other, best)
            where = np.where(wins, positions.take(at, axis), where)
        x, positions = best, where
    return positions.astype(out.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "resize": _resize,
    "adaptive_average": _adaptive_average,
    "adaptive_argmax": _adaptive_argmax,
}
