"""The error that `max_error` bounds."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

# How much of an output or a score two float computations may differ by.
FLOAT_NOISE = 1e-5
# An element this large that quantization leaves exactly as it is comes from a mask.
_MASKED = 1e4
# Rows whose variance is below this share of their mean square are constant but for rounding.
_CONSTANT = 1e-10


def relative_l2(actual: Iterable[Sequence[Any]], expected: Iterable[Sequence[Any]]) -> float:
    """The relative L2 error over all the calls, for the float output with the largest error.

    Each output is measured as it is and with each row's mean removed, and the larger error counts.
    Softmax and argmax ignore a common offset, which would otherwise hide the error of logits.
    """
    total = ErrorSum()
    for got, wanted in zip(actual, expected, strict=False):
        total.add(got, wanted)
    return total.relative_l2()


class ErrorSum:
    """`relative_l2`, one call at a time."""

    def __init__(self) -> None:
        self._sums: dict[int, torch.Tensor] = {}

    def add(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        for position, (a, b) in enumerate(zip(actual, expected, strict=False)):
            if isinstance(b, torch.Tensor) and b.is_floating_point():
                self._sums[position] = self._sums.get(position, 0) + _sums_of_squares(a, b)

    def relative_l2(self) -> float:
        errors = [0.0]
        for error, size, centred_error, centred_size in (s.tolist() for s in self._sums.values()):
            errors.append(math.sqrt(error / size) if size else error)
            if centred_size > _CONSTANT * size:
                errors.append(math.sqrt(centred_error / centred_size))
        return max(math.inf if math.isnan(error) else error for error in errors)


def _sums_of_squares(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Of the error and of `expected`, then of both with each row's mean removed."""
    if actual.shape != expected.shape:  # A shape that depends on data.
        return torch.tensor([math.inf, 1, math.inf, 1], dtype=torch.float64)
    counted = expected.isfinite() & ((actual != expected) | (expected.abs() < _MASKED))
    # A row lies along the last axis with several entries, such as C in (N, C, 1, 1).
    axes = range(expected.dim() > 1, expected.dim())
    axis = max((axis for axis in axes if expected.shape[axis] > 1), default=-1)
    count = counted.sum(axis, keepdim=True).clamp(min=1)
    plain, centred = [], []
    for tensor in (actual - expected, expected):
        values = tensor.where(counted, 0).double()
        plain.append(values.square().sum())
        centred.append(plain[-1] - (values.sum(axis, keepdim=True).square() / count).sum())
    return torch.stack([*plain, *centred]).clamp(min=0)
