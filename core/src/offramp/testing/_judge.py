"""Whether a result is right. No rule here knows an operator's name."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp._compare import relative_error
from offramp._ir.values import Array
from offramp.testing._sample import Sample

_NOISY_RUNS = 14
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Precision:
    """What a backend declares of its arithmetic."""

    tolerance: float
    largest: float | None = None
    propagates_nan: bool = True


class Verdict(NamedTuple):
    """`fault` is empty if the result is right; `leniency` names the rule that it needed, if any."""

    fault: str = ""
    leniency: str = ""


def judge(
    sample: Sample, actual: Sequence[Any], expected: Sequence[Any], precision: Precision
) -> Verdict:
    """Compare the results, and the inputs after the call, with PyTorch's."""
    if list(map(_type, actual)) != list(map(_type, expected)):
        return Verdict(f"gives {_types(actual, sample)}, PyTorch {_types(expected, sample)}")
    if sample.undefined:
        return Verdict(leniency="undefined values")
    leniency = ""
    nearby = functools.cache(lambda: list(_nearby_results(sample, expected, precision.tolerance)))
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        if pair[1] is None:
            continue
        got, want = map(_array, pair)
        tolerance = max(precision.tolerance, _epsilon(pair[1]))
        if relative_error(got, want) <= tolerance:
            continue
        inputs = len(sample.inputs())
        if position >= len(expected) - inputs and _is_unchanged(sample, expected, position):
            return Verdict(f"overwrites input {position - len(expected) + inputs}")
        if any(_beyond(_array(x), precision).any() for x in sample.tensors()):
            leniency = "beyond the declared range"
            continue
        beyond = _beyond(want, precision)
        if beyond.any() and relative_error(got[~beyond], want[~beyond]) <= tolerance:
            leniency = "beyond the declared range"
            continue
        others = [_array(run[position]) for run in nearby()]
        good = beyond | _explained(got, want, others, tolerance, precision.largest)
        if not good.all():
            return Verdict(_difference(position, got, want, good, tolerance))
        leniency = "ill-conditioned"
    return Verdict(leniency=leniency)


def is_identity(sample: Sample) -> bool:
    """Whether the call only hands back inputs, both on the sample's values and on very others."""

    def copies(change: Callable[[Tensor], Tensor]) -> bool:
        inputs = sample.inputs(change)
        return all(
            isinstance(result, Tensor)
            and any(_type(result) == _type(x) and torch.equal(result, x) for x in inputs)
            for result in sample.eager(change)
        )

    with contextlib.suppress(Exception):
        return copies(torch.clone) and copies(_on_floats(lambda x: x * -37.3))
    return False


def _type(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
    return type(item).__name__


def _types(items: Sequence[Any], sample: Sample) -> str:
    return ", ".join(map(_type, items[: len(items) - len(sample.inputs())]))


def _array(item: Any) -> Array:
    if not isinstance(item, Tensor):
        return np.asarray(item)
    if item.is_floating_point() or item.is_complex():
        item = item.to(torch.complex128 if item.is_complex() else torch.float64)
    return np.asarray(item.numpy(force=True))


def _epsilon(item: Any) -> float:
    inexact = isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())
    return torch.finfo(item.dtype).eps if inexact else 0


def _is_unchanged(sample: Sample, expected: Sequence[Any], position: int) -> bool:
    before = sample.inputs()[position - len(expected)]
    return relative_error(_array(expected[position]), _array(before)) == 0


def _beyond(array: Array, precision: Precision) -> Array:
    """The elements that the backend declares it cannot hold."""
    if array.dtype.kind not in "fc":
        return np.zeros(array.shape, bool)
    finite = np.isfinite(array)
    large = finite & (np.abs(array) > (precision.largest or math.inf))
    return np.asarray(large if precision.propagates_nan else large | ~finite)


def _on_floats(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: change(x) if x.dtype == torch.float32 else x.clone()


def _nudged(x: Tensor, size: float, run: int) -> Tensor:
    """`x` with relative noise of at most `size`: all up in run 0, all down in run 1, then mixed.

    Equal values move alike, and those that any float format holds exactly stay. So a wrong rule
    for ties, or for rounding a half, is never put down to noise.
    """
    wide = x.double()
    noise = torch.sin(wide.abs().log() * 1e6 * run).sign() if run > 1 else 1 - 2 * run
    amount = size * (1 if run % 2 or run < 2 else 0.4)
    return torch.where(x.bfloat16() == x, x, (wide * (1 + amount * noise)).float())


def _jittered(x: Tensor, size: float, run: int) -> Tensor:
    """`x` as a convolution within its tolerance may hand it on: no element is exact, and no tie."""
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(run))
    noise = draws * 2 - 1 if run > 1 else 1 - 2 * run
    return x + noise * size * x.abs().max()


def _nearby_results(sample: Sample, expected: Sequence[Any], tolerance: float) -> Iterator[Any]:
    """PyTorch's results in float64, and on inputs that differ by less than the tolerance."""
    changes: list[Callable[[Tensor], Tensor]] = [Tensor.double]
    if tolerance >= torch.finfo(torch.float16).eps:
        changes.append(lambda x: x.half().float())
    changes += [functools.partial(_nudged, size=tolerance / 4, run=n) for n in range(_NOISY_RUNS)]
    shapes = [getattr(item, "shape", None) for item in expected]
    runs = [(sample, change) for change in changes]
    for run in range(2 * _NOISY_RUNS * sample.after_conv):
        jitter = functools.partial(_jittered, size=tolerance / 4, run=run)
        runs.append((sample.with_first_input(jitter), torch.clone))
    for changed, change in runs:
        try:
            results = changed.eager(_on_floats(change))
        except Exception:  # The changed inputs are outside the operator's domain.
            continue
        if [getattr(item, "shape", None) for item in results] == shapes:
            yield results


@np.errstate(all="ignore")
def _explained(
    got: Array, want: Array, others: list[Array], tolerance: float, largest: float | None
) -> Array:
    """The elements of `got` that equal a nearby result or, for floats, stray no further."""
    runs = np.stack([want, *others])
    same = ((runs == got) | ((runs != runs) & (got != got))).any(0)
    if want.dtype.kind not in "fc":
        # Where nearly every change gives another integer, as with a hash, none can be demanded.
        distinct = np.count_nonzero(np.diff(np.sort(runs, 0), axis=0), 0)
        return np.asarray(same | (distinct > 2 * _NOISY_RUNS))
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    # The smallest normal number of a float format is 4 over its largest.
    slack = tolerance * scale + 4 / (largest or _FLOAT32_MAX)
    spread = np.where(np.isfinite(runs), np.abs(runs - want), 0).max(0)
    return np.asarray(same | (np.abs(got - want) <= slack + spread))


@np.errstate(all="ignore")
def _difference(position: int, got: Array, want: Array, good: Array, tolerance: float) -> str:
    gap = np.nan_to_num(np.abs(got - want), nan=np.inf) if want.dtype.kind in "fc" else 1
    worst = np.unravel_index(np.where(good, -1, gap).argmax(), want.shape)
    return (
        f"result {position} is {got[worst]:.8g} at {list(map(int, worst))} where PyTorch has "
        f"{want[worst]:.8g}; {(~good).sum()} of {want.size} elements differ, with error "
        f"{relative_error(got, want):.2g} against a tolerance of {tolerance:.2g}"
    )
