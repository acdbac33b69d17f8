"""The one measure of how far a result is from PyTorch's."""

import math
from typing import Any

import numpy as np

from offramp._ir.values import BIT_DTYPES, Array
from offramp._runtime.tensors import dtype_name

# Engines round quantized arithmetic differently, which moves a result by a few quantization steps.
QUANTIZED_TOLERANCE = 0.02


def as_array(item: Any, widen: bool = False) -> Array:
    """A tensor, array or number as an array of its values.

    A float or complex tensor becomes double precision if `widen` is set or NumPy lacks its dtype.
    """
    if not hasattr(item, "is_floating_point"):
        return np.asarray(item)
    if widen or dtype_name(item.dtype) in BIT_DTYPES:
        item = item.double() if item.is_floating_point() else item
        item = item.cdouble() if item.is_complex() else item
    return np.asarray(item.numpy(force=True))


def _dtype(item: Any) -> str:
    return dtype_name(item.dtype if hasattr(item, "dtype") else np.asarray(item).dtype)


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference over the largest finite expected magnitude.

    Each argument is a tensor, an array or a number. The error is infinite if shapes or dtypes
    differ, if integers or bools differ at all, or if NaN and infinities are not in the same places.
    Where all of `expected` is zero, it is absolute.
    """
    if _dtype(actual) != _dtype(expected):
        return math.inf
    actual, expected = as_array(actual), as_array(expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    if not np.isfinite(actual).all():
        return math.inf
    wide = np.result_type(expected.dtype, np.float64)
    difference = np.abs(np.subtract(actual, expected, dtype=wide)).max(initial=0)
    return float(difference / (np.abs(expected).max(initial=0) or 1))
