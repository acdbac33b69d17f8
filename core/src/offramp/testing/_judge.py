"""Decides whether a result matches PyTorch's. No rule depends on an operator's name."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp._compiler.compare import as_array, relative_error
from offramp._ir.values import Array
from offramp._torch_internals import pytree, schema_of
from offramp._torch_internals.conformance import TorchDispatchMode
from offramp.testing._sample import Sample

_array = functools.partial(as_array, widen=True)

_NOISY_RUNS = 14
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Precision:
    """What a backend declares of its arithmetic. `any_tie` lets a half round either way."""

    tolerance: float
    largest: float | None = None
    propagates_nan: bool = True
    any_tie: bool = False

    @property
    def is_half(self) -> bool:
        return self.tolerance >= torch.finfo(torch.float16).eps


class Verdict(NamedTuple):
    """`fault` is empty if the result is right; `leniency` names the rule that it needed, if any.

    `unstable` says that the only fault is in results that PyTorch itself loses in half precision.
    """

    fault: str = ""
    leniency: str = ""
    unstable: bool = False


def judge(
    sample: Sample, actual: Sequence[Any], expected: Sequence[Any], precision: Precision
) -> Verdict:
    """Compare the results, and the inputs after the call, with PyTorch's."""
    if list(map(_type, actual)) != list(map(_type, expected)):
        return Verdict(f"gives {_types(actual, sample)}, PyTorch {_types(expected, sample)}")
    if sample.undefined:
        return Verdict(leniency="undefined values")
    leniency, unstable = "", ""
    nearby = functools.cache(lambda: list(_nearby_results(sample, expected, precision)))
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
        held = ~_out_of_range(want, precision)
        slack = tolerance * _peak(want[held])
        left_out = ~held | _tainted(sample, position, want, precision)
        good = left_out | _within(got, want, slack)
        if left_out.any() and good.all():
            leniency = "beyond the declared range"
            continue
        others = [_array(run[position]) for run in nearby()]
        good |= _explained(got, want, others, slack, precision.largest)
        if good.all():
            leniency = "ill-conditioned"
            continue
        fault = _difference(position, got, want, good, tolerance)
        if not (precision.is_half and _is_lost_in_half(sample, position, want)):
            return Verdict(fault)
        unstable = unstable or fault
    return Verdict(unstable, unstable=True) if unstable else Verdict(leniency=leniency)


def is_identity(sample: Sample) -> bool:
    """Whether the call returns its inputs unchanged, also when they are scaled and negated."""

    def copies(change: Callable[[Tensor], Tensor]) -> bool:
        inputs, results = sample.inputs(change), _eager_or_none(sample, change)
        return results is not None and all(
            isinstance(result, Tensor)
            and any(_type(result) == _type(x) and torch.equal(result, x) for x in inputs)
            for result in results
        )

    return copies(torch.clone) and copies(_on_floats(lambda x: x * -37.3))


def _eager_or_none(sample: Sample, change: Callable[[Tensor], Tensor]) -> list[Any] | None:
    """PyTorch's results on changed inputs, or None if those are outside the operator's domain."""
    try:
        return sample.eager(change)
    except Exception:  # Operators reject their inputs with exceptions of every class.
        return None


def _type(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
    return type(item).__name__


def _types(items: Sequence[Any], sample: Sample) -> str:
    return ", ".join(map(_type, items[: len(items) - len(sample.inputs())]))


def _epsilon(item: Any) -> float:
    inexact = isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())
    return torch.finfo(item.dtype).eps if inexact else 0


def _is_unchanged(sample: Sample, expected: Sequence[Any], position: int) -> bool:
    before = sample.inputs()[position - len(expected)]
    return relative_error(expected[position], before) == 0


def _out_of_range(array: Array, precision: Precision) -> Array:
    """A mask of the elements outside the backend's declared range."""
    if array.dtype.kind not in "fc":
        return np.zeros(array.shape, bool)
    finite = np.isfinite(array)
    large = finite & (np.abs(array) > (precision.largest or math.inf))
    return np.asarray(large if precision.propagates_nan else large | ~finite)


def _tainted(sample: Sample, position: int, want: Array, precision: Precision) -> Array:
    """A mask of the result's elements that depend on out-of-range input elements."""

    def filled(x: Tensor, fill: float) -> Tensor:
        if not x.is_floating_point():
            return x.clone()
        return x.masked_fill(torch.from_numpy(_out_of_range(_array(x), precision)), fill)

    reached = np.zeros(want.shape, bool)
    if any(_out_of_range(_array(x), precision).any() for x in sample.tensors()):
        for fill in (math.nan, math.inf, -math.inf, 0, 1):
            if results := _eager_or_none(sample, functools.partial(filled, fill=fill)):
                other = _array(results[position])
                reached |= other != want if other.shape == want.shape else True
    return reached


class _HalfPrecision(TorchDispatchMode):
    """Rounds the float32 tensors that each op makes to float16, as a half-precision engine does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.is_view or schema_of(func).is_mutable:
            return results
        return pytree.tree_map_only(Tensor, _on_floats(_in_half), results)


def _is_lost_in_half(sample: Sample, position: int, want: Array) -> bool:
    """Whether such rounding moves PyTorch's own result by more than the size of that result."""
    with _HalfPrecision():  # type: ignore[no-untyped-call]
        results = _eager_or_none(sample, torch.clone)
    return results is not None and 1 < relative_error(_array(results[position]), want) < math.inf


def _in_half(x: Tensor) -> Tensor:
    """`x` rounded to float16, where that can hold it."""
    return torch.where(x.half().isinf(), x, x.half().float())


def _on_floats(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: change(x) if x.dtype == torch.float32 else x.clone()


def _nudged(x: Tensor, size: float, run: int, any_tie: bool) -> Tensor:
    """`x` with relative noise of at most `size`: all up in run 0, all down in run 1, then mixed.

    Equal values move alike, and those that any float format holds exactly stay unless `any_tie`.
    So a wrong rule for ties, or for rounding a half, is never put down to noise.
    """
    wide = x.double()
    noise = torch.sin(wide.abs().log() * 1e6 * run).sign() if run > 1 else 1 - 2 * run
    amount = size * (1 if run % 2 or run < 2 else 0.4)
    moved = (wide * (1 + amount * noise)).float()
    return moved if any_tie else torch.where(x.bfloat16() == x, x, moved)


def _jittered(x: Tensor, size: float, run: int) -> Tensor:
    """`x` with the noise that a convolution may add within its tolerance. This breaks ties."""
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(run))
    noise = draws * 2 - 1 if run > 1 else 1 - 2 * run
    return x + noise * size * x.abs().max()


def _nearby_results(sample: Sample, expected: Sequence[Any], precision: Precision) -> Iterator[Any]:
    """PyTorch's results in float64, and on inputs that differ by less than the tolerance."""
    changes: list[Callable[[Tensor], Tensor]] = [Tensor.double]
    if precision.is_half:
        changes.append(_in_half)
    size = precision.tolerance / 4
    nudge = functools.partial(_nudged, size=size, any_tie=precision.any_tie)
    changes += [functools.partial(nudge, run=run) for run in range(_NOISY_RUNS)]
    shapes = [getattr(item, "shape", None) for item in expected]
    runs = [(sample, change) for change in changes]
    for run in range(2 * _NOISY_RUNS * sample.after_conv):
        jitter = functools.partial(_jittered, size=size, run=run)
        runs.append((sample.with_first_input(jitter), torch.clone))
    for changed, change in runs:
        results = _eager_or_none(changed, _on_floats(change))
        if results and [getattr(item, "shape", None) for item in results] == shapes:
            yield results


def _peak(array: Array) -> float:
    """The largest finite magnitude, which tolerances are relative to."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0


@np.errstate(all="ignore")
def _within(got: Array, want: Array, slack: float) -> Array:
    same = (got == want) | ((got != got) & (want != want))
    return np.asarray(same | (np.abs(got - want) <= slack) if want.dtype.kind in "fc" else same)


@np.errstate(all="ignore")
def _explained(
    got: Array, want: Array, others: list[Array], slack: float, largest: float | None
) -> Array:
    """The elements of `got` that equal a nearby result or, for floats, stray no further."""
    runs = np.stack([want, *others])
    same = ((runs == got) | ((runs != runs) & (got != got))).any(0)
    if want.dtype.kind not in "fc":
        # Where nearly every change gives another integer, as with a hash, none can be demanded.
        distinct = np.count_nonzero(np.diff(np.sort(runs, 0), axis=0), 0)
        return np.asarray(same | (distinct > 2 * _NOISY_RUNS))
    spread = np.where(np.isfinite(runs), np.abs(runs - want), 0).max(0)
    # A well-conditioned element moves about as far as the inputs do: a quarter of the slack.
    allowed = slack + np.where(spread > slack / 2, spread, 0)
    # The smallest normal number of a float format is 4 over its largest.
    return np.asarray(same | (np.abs(got - want) <= allowed + 4 / (largest or _FLOAT32_MAX)))


@np.errstate(all="ignore")
def _difference(position: int, got: Array, want: Array, good: Array, tolerance: float) -> str:
    gap = np.nan_to_num(np.abs(got - want), nan=np.inf) if want.dtype.kind in "fc" else 1
    worst = np.unravel_index(np.where(good, -1, gap).argmax(), want.shape)
    return (
        f"result {position} is {got[worst]:.8g} at {list(map(int, worst))} where PyTorch has "
        f"{want[worst]:.8g}; {(~good).sum()} of {want.size} elements differ, with error "
        f"{relative_error(got, want):.2g} against a tolerance of {tolerance:.2g}"
    )
