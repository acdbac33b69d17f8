"""Kernels for activations, normalization and top-k."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from offramp._ir.values import Array


def wide(x: Array) -> Array:
    """`x` upcast to at least float32."""
    return x.astype(np.result_type(x.dtype, np.float32), copy=False)


def softmax(x: Array, axis: int) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    powers: Array = np.exp(wide(x) - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, np.float64, keepdims=True).astype(powers.dtype)
    return powers.astype(x.dtype, copy=False)


def log_softmax(x: Array, axis: int) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted: Array = wide(x) - x.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, np.float64, keepdims=True)).astype(shifted.dtype)
    return shifted.astype(x.dtype, copy=False)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, accurate to float32."""
    small = np.exp(-np.abs(x.astype(np.float64)))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small), x.dtype)


@functools.cache
def _erfc_coefficients() -> Array:
    # erfc(z) * exp(z * z) is smooth in t = 2 / (2 + z). Past z = 14, erfc is 0 in float32.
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
    offsets = x.astype(np.float64)
    if center:
        offsets -= offsets.mean(tuple(axes), keepdims=True)
    variance = np.square(offsets).mean(tuple(axes), keepdims=True)
    return np.asarray(offsets / np.sqrt(variance + eps), x.dtype)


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
