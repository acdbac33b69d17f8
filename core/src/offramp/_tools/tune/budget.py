"""Measures a built program against PyTorch, and decides whether it holds the budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from offramp._compiler.options import Options
from offramp._compiler.quantize.calibration import (
    Batch,
    Call,
    Round,
    call_of_leaves,
    play,
    read_rounds,
)
from offramp._compiler.quantize.error import FLOAT_NOISE, ErrorSum, relative_l2
from offramp._compiler.quantize.metric import Run, score_in_float, score_of, within_drop
from offramp._compiler.quantize.simulation import on_engines
from offramp._compiler.reference import evaluate
from offramp._errors import OfframpError
from offramp._ir.executable import Executable
from offramp._ir.summary import size_label
from offramp._ir.values import is_float
from offramp._runtime.instance import Instance
from offramp._tools.tune.graphs import Graphs, calls_to_time

# With no budget, an error above this shows that a setting is not exact. The second is for a model
# that rounds its own values, where a tiny difference can become a whole step.
_EXACT, _EXACT_IF_COARSE = 1e-3, 0.05
# The room that is left for other inputs, as a share of the error.
_MIN_MARGIN, _ONE_ITEM_MARGIN, _MAX_MARGIN = 0.05, 0.25, 1.0
_HOLD_OUT_EVERY = 4


@dataclass(frozen=True)
class Accuracy:
    """A program's errors by method, and the error that other inputs should stay within."""

    errors: dict[str, float]
    bound: float

    @property
    def error(self) -> float:
        return max(self.errors.values())


class Budget:
    """Reads the data and runs the float model once, for all the candidates.

    Attributes:
        rounds: The calls that errors are measured on.
        calibration: Those that a quantizer may see. The rest show how it does on other inputs.
        timed: The calls that are timed.
        max_error: The limit on `Accuracy.bound`, which is infinite if only a metric counts.
    """

    def __init__(self, graphs: Graphs, options: Options) -> None:
        self._models = models = graphs.reference
        self._options, self.float_score = options, None
        methods = list(dict.fromkeys(model.method for model in models))
        self.rounds: list[Round] = []
        self.max_error = _EXACT_IF_COARSE if graphs.is_coarse else _EXACT
        if options.max_error is not None:
            if not any(is_float(v.dtype) for model in models for v in model.graph.outputs):
                raise OfframpError(
                    "max_error needs a float output; tune the model up to its scores"
                )
            self.max_error = options.max_error
            self.rounds = read_rounds(models, options.calibration, methods, "max_error")
        elif options.calibration is not None:
            self.rounds = read_rounds(models, options.calibration, (), "tune")
        if options.metric:
            self.max_error = options.max_error or math.inf
            self.float_score, recorded = score_in_float(options.metric, models, self._in_pytorch)
            self.rounds = self.rounds or recorded
        self.timed = list(calls_to_time(models, options.sizes, self.rounds))
        self.rounds = self.rounds or [
            [call_of_leaves(models, call.method, call.leaves)] for call in self.timed
        ]
        # For a stateful model the last round may repeat all the others, so it is not held out.
        self._held_out = range(2, len(self.rounds) - 1, _HOLD_OUT_EVERY)
        self.calibration = [r for i, r in enumerate(self.rounds) if i not in self._held_out]
        self._expected = list(play(models, self.rounds, self._in_pytorch))

    def _in_pytorch(self, call: Call, batch: Batch) -> list[Any]:
        return evaluate(self._models[call.model].graph, batch.inputs, batch.sizes)

    def accuracy(
        self, executables: Sequence[Executable], instance: Instance, exact: bool
    ) -> Accuracy:
        engines = on_engines(self._models, executables, instance.session, _has_no_variant)

        def run(call: Call, batch: Batch) -> list[Any]:
            with torch.random.fork_rng(devices=[]):  # The same random numbers as in PyTorch.
                return engines(call, batch)

        calls = [(i, self._models[c.model].method) for i, r in enumerate(self.rounds) for c in r]
        methods = {method: _Errors() for _, method in calls}
        results = zip(play(self._models, self.rounds, run), self._expected, strict=True)
        for (position, method), (actual, expected) in zip(calls, results, strict=True):
            if not all(map(_is_comparable, actual, expected)):
                return Accuracy({method: math.inf}, math.inf)
            methods[method].add(actual, expected, position in self._held_out)
        errors = {method: each.total.relative_l2() for method, each in methods.items()}
        bounds = errors.values() if exact else (each.bound() for each in methods.values())
        return Accuracy(errors, max(bounds))

    def score(self, instance: Instance) -> float | None:
        if not self._options.metric:
            return None

        def invoke(name: str, args: Any, kwargs: Any) -> Any:
            return instance.methods[name].call(args, kwargs)

        instance.reset()
        return score_of(self._options.metric, Run(instance.methods, invoke, instance.reset))

    def error_miss(self, accuracy: Accuracy, exact: bool) -> str:
        """Why the error is too high, or "" if it is not."""
        if math.isinf(accuracy.error):
            return "its results are not finite, or differ in shape from PyTorch's"
        if accuracy.bound <= max(self.max_error, FLOAT_NOISE if exact else 0):
            return ""
        if self._options.max_error is None:
            return f"its error is above {self.max_error:g}, so it is not exact on this model"
        if accuracy.error <= self.max_error:
            return f"its error may reach {accuracy.bound:.3g} on other inputs"
        return "its error is too high"

    def score_miss(self, score: float | None, exact: bool) -> str:
        """Why the score is too low, or "" if it is not."""
        if score is None:
            return ""
        assert self.float_score is not None and self._options.max_drop is not None
        if not math.isfinite(score):
            return "its score is not finite"
        holds = within_drop(score, self.float_score, self._options.max_drop, exact)
        return "" if holds else "its score is too low"


class _Errors:
    """One method's errors: over all calls, over the held-out ones, and of each."""

    def __init__(self) -> None:
        self.total, self._held_out, self._each = ErrorSum(), ErrorSum(), list[float]()

    def add(self, actual: Sequence[Any], expected: Sequence[Any], is_held_out: bool) -> None:
        self.total.add(actual, expected)
        self._each.append(relative_l2([actual], [expected]))
        if is_held_out:
            self._held_out.add(actual, expected)

    def bound(self) -> float:
        """What nine calls in ten stay within, plus a standard error; or the held-out calls' error.

        The mean would not do: calibration items are more alike than the inputs that come later.
        """
        each, total = self._each, self.total.relative_l2()
        usual, margin = total, _ONE_ITEM_MARGIN
        if len(each) > 1 and 0 < sum(each) < math.inf:
            usual = max(total, statistics.quantiles(each, n=10, method="inclusive")[-1])
            margin = statistics.stdev(each) / statistics.fmean(each) / math.sqrt(len(each))
        # A call whose outputs are nearly zero has a huge relative error, which says little.
        bound = min(usual * (1 + max(margin, _MIN_MARGIN)), total * (1 + _MAX_MARGIN))
        return max(bound, self._held_out.relative_l2() * (1 + _MIN_MARGIN))


def _is_comparable(actual: Any, expected: Any) -> bool:
    """False for another shape, and for NaN or an infinity that PyTorch does not give."""
    if not torch.is_tensor(expected):
        return True
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return True
    actual, expected = actual.double(), expected.double()
    return bool((actual.isfinite() | (actual == expected) | expected.isnan()).all())


def _has_no_variant(call: Call, batch: Batch) -> NoReturn:
    raise OfframpError(
        f"no variant takes the sizes {size_label(batch.sizes)} of a calibration item. Pad the "
        "items to one of the listed sizes"
    )
