"""The one measure of how far a result is from PyTorch's."""

import math

import numpy as np

from offramp._ir.values import Array

# Engines round integer arithmetic in ways of their own, which moves a result by a few of its steps.
QUANTIZED_TOLERANCE = 0.02


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the largest finite expected magnitude.

    It is infinite if shapes or dtypes differ, if integers or bools differ at all, or if NaN and
    infinities are not in the same places. Where all of `expected` is zero, it is absolute.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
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
