"""How far a program's results are from PyTorch's, and how far they may be on other inputs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from offramp._compiler.quantize.error import ErrorSum

# The room that is left for other inputs, as a share of the error.
_MIN_MARGIN, _ONE_ITEM_MARGIN, _MAX_MARGIN = 0.05, 0.25, 1.0
# About how much two float32 kernels differ by.
_ROUNDING = 1e-6


class Accuracy:
    """A program's errors, which are added one call at a time.

    Attributes:
        is_broken: Whether its NaNs or infinities differ from PyTorch's.
    """

    def __init__(self) -> None:
        self._methods: dict[str, _MethodErrors] = defaultdict(_MethodErrors)
        self.is_broken = False

    def add(
        self, method: str, actual: Sequence[Any], expected: Sequence[Any], is_held_out: bool
    ) -> None:
        pairs = [(_real(a), _real(b)) for a, b in zip(actual, expected, strict=True)]
        self.is_broken = self.is_broken or not all(_same_non_finite(*pair) for pair in pairs)
        self._methods[method].add(pairs, is_held_out)

    def by_output(self) -> dict[tuple[str, int], float]:
        return {
            (method, position): output.error()
            for method, errors in self._methods.items()
            for position, output in errors.total.outputs.items()
        }

    def of_method(self, method: str) -> float | None:
        return self._methods[method].total.error() if method in self._methods else None

    @property
    def error(self) -> float:
        return math.inf if self.is_broken else max(self.by_output().values(), default=0.0)

    @property
    def bound(self) -> float:
        """The error that other inputs should stay within."""
        return max(self.error, *(errors.bound() for errors in self._methods.values()))


class _OutputError:
    """The relative L2 error of floats, or the share of integers or bools that differ."""

    def __init__(self) -> None:
        self._floats, self._differing, self._count = ErrorSum(), 0.0, 0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if actual.shape != expected.shape:
            self._differing = math.inf
        elif expected.is_floating_point():
            self._floats.add([actual], [expected])
        else:
            self._differing += int((actual != expected).sum())
            self._count += expected.numel()

    def error(self) -> float:
        return max(self._floats.relative_l2(), self._differing / max(self._count, 1))


class _WorstOutput:
    def __init__(self) -> None:
        self.outputs: dict[int, _OutputError] = defaultdict(_OutputError)

    def add(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for position, pair in enumerate(pairs):
            self.outputs[position].add(*pair)

    def error(self) -> float:
        return max((output.error() for output in self.outputs.values()), default=0.0)


class _MethodErrors:
    """One method's errors: over all calls, over the held-out ones, and of each."""

    def __init__(self) -> None:
        self.total, self._held_out, self._each = _WorstOutput(), _WorstOutput(), list[float]()

    def add(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], is_held_out: bool) -> None:
        alone = _WorstOutput()
        for errors in (alone, self.total, self._held_out) if is_held_out else (alone, self.total):
            errors.add(pairs)
        self._each.append(alone.error())

    def bound(self) -> float:
        """What nine calls in ten stay within, plus a standard error; or the held-out calls' error.

        The mean would not do: calibration items are more alike than the inputs that come later.
        """
        each, total = self._each, self.total.error()
        usual, margin = total, _ONE_ITEM_MARGIN
        if len(each) > 1 and 0 < sum(each) < math.inf:
            usual = max(total, statistics.quantiles(each, n=10, method="inclusive")[-1])
            margin = statistics.stdev(each) / statistics.fmean(each) / math.sqrt(len(each))
        # A call whose outputs are nearly zero has a huge relative error, which says little.
        bound = min(usual * (1 + max(margin, _MIN_MARGIN)), total * (1 + _MAX_MARGIN))
        return max(bound, self._held_out.error() * (1 + _MIN_MARGIN))


def _real(result: Any) -> torch.Tensor:
    """A result may be a Python number, or complex."""
    tensor = torch.as_tensor(result)
    if tensor.is_complex():
        return torch.view_as_real(torch.atleast_1d(tensor).resolve_conj()).flatten(-2)
    return tensor


def _same_non_finite(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return True
    actual, expected = actual.double(), expected.double()
    if actual.shape != expected.shape:
        return bool(actual.isfinite().all() or not expected.isfinite().all())
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return bool((same | (actual.isfinite() & expected.isfinite())).all())


class RoundingNoise(TorchFunctionMode):
    """Changes each op's float32 results as much as another kernel's rounding would."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def added_to(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self.added_to, x))
        if not torch.is_tensor(x) or x.dtype not in (torch.float32, torch.complex64):
            return x
        return x * (1 + _ROUNDING * torch.randn(x.shape, generator=self._generator))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return self.added_to(result) if str(func).startswith("aten.") else result
