"""`quantize=`: quantizes a whole program, and keeps layers in float until its budgets hold."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from offramp._compiler.importer.model import Model
from offramp._compiler.options import Options
from offramp._compiler.quantize.calibration import Round, play, read_rounds
from offramp._compiler.quantize.error import FLOAT_NOISE, ErrorSum
from offramp._compiler.quantize.metric import Run, score_in_float, score_of, simulated, within_drop
from offramp._compiler.quantize.outcome import Outcome
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._compiler.quantize.search import fewest_in_float, fewest_that_pass
from offramp._compiler.quantize.simulation import Runner, in_pytorch, on_engines, sensitivities
from offramp._errors import OfframpError
from offramp._ir.executable import Executable
from offramp._ir.summary import QuantizationReport
from offramp._ir.values import is_float
from offramp._runtime.instance import Instance

# An engine rounds a little differently from the simulation, so the search stays under the budget.
_MARGIN = 0.95


class ProgramQuantizer:
    """Chooses which weights stay in float. `models` are the given ones with the current choice."""

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._float, self._options = models, options
        self._quantizer = quantizer = Quantizer(models, options)
        # The weights that the budgets keep in float are the first `_kept` of these.
        self._ranked, self._kept = quantizer.weights, 0
        self._sensitivities: list[float] = []
        # What the current choice gave: the error of each method, and the metric's score.
        self._errors: dict[str, float] = {}
        self._score: float | None = None
        self._float_score: float | None = None
        self._misses = 0
        self._outcome = Outcome(quantizer, models, options)

        self._rounds = self._read_calibration()
        self._metric_rounds: list[Round] = []
        if options.metric:
            self._score_in_float()
        if quantizer.is_static and not self._rounds:
            self._rounds = self._metric_rounds
        self._expected = quantizer.prepare(self._rounds)
        if self._rounds:
            error = self._simulated_error(0)
            if options.max_error is not None and error > options.max_error * _MARGIN:
                self._fit_error(error, options.max_error * _MARGIN)
        if options.metric:
            self._fit_metric()

    def _methods_with_layers(self) -> list[str]:
        pairs = zip(self._float, self._quantizer.rewriters, strict=True)
        wanted = set(self._ranked)
        return [
            m.method for m, rewriter in pairs if not wanted.isdisjoint(rewriter.layers.values())
        ]

    def _read_calibration(self) -> list[Round]:
        options, is_static = self._options, self._quantizer.is_static
        has_budget = options.max_error is not None
        if has_budget and not any(is_float(v.dtype) for m in self._float for v in m.graph.outputs):
            raise OfframpError("max_error needs a float output; lower the model up to its scores")
        if options.calibration is None and not has_budget and (options.metric or not is_static):
            return []
        needed_for = (
            "max_error" if has_budget and not is_static else f"quantize={options.quantize!r}"
        )
        required = self._methods_with_layers() if is_static or has_budget else []
        return read_rounds(self._float, options.calibration, required, needed_for)

    def _score_in_float(self) -> None:
        assert self._options.metric
        self._float_score, self._metric_rounds = score_in_float(
            self._options.metric, self._float, in_pytorch(self._quantizer, ())
        )
        called = {self._float[call.model].method for calls in self._metric_rounds for call in calls}
        if self._quantizer.is_static and not self._rounds:
            for name in self._methods_with_layers():
                if name not in called:
                    raise OfframpError(
                        f"quantize={self._options.quantize!r} needs calibration data, since the "
                        f"metric does not call method {name!r}"
                    )

    @property
    def models(self) -> list[Model]:
        return self._outcome.models(self._ranked[: self._kept])

    def report(self, method: str) -> QuantizationReport | None:
        """None for a method that has no layer."""
        kept, error = self._ranked[: self._kept], self._errors.get(method)
        return self._outcome.report(method, kept, error, self._score, self._float_score)

    def accepts(self, executables: Sequence[Executable]) -> bool:
        """Measure the program on its engines. If it misses a budget, keep more in float."""
        budget = self._options.max_error
        if budget is None and not self._options.metric:
            return True
        instance = Instance(executables, torch.get_num_threads(), False)
        with closing(instance.session):
            if budget is not None:
                expected = max(self._errors.values())
                run = on_engines(self._float, executables, instance.session, self._simulation())
                error = self._measure_error(run)
                if error > budget and self._kept < len(self._ranked):
                    self._fit_error(expected, _MARGIN * expected * budget / error)
                    return False
                if error > max(budget, FLOAT_NOISE):
                    raise OfframpError(
                        f"the error is {error:.3g} on the backend with every layer in float, above "
                        f"max_error={budget}. Raise max_error, or use a float32 engine"
                    )
            if not self._options.metric:
                return True

            def invoke(name: str, args: Any, kwargs: Any) -> Any:
                return instance.methods[name].call(args, kwargs)

            self._score = self._measure_score(Run(instance.methods, invoke, instance.reset))
        if self._holds(self._score, self._kept):
            return True
        if self._kept == len(self._ranked):
            raise OfframpError(
                f"metric gives {self._score:.6g} on the backend with every layer in float, and "
                f"{self._float_score:.6g} in PyTorch. Raise max_drop, or check that the metric "
                "gives the same score each time"
            )
        self._rank()
        self._keep(min(len(self._ranked), self._kept + max(2**self._misses, self._kept // 4)))
        self._misses += 1
        return False

    def _simulation(self, kept: int | None = None) -> Runner:
        return in_pytorch(
            self._quantizer, set(self._ranked[self._kept if kept is None else kept :])
        )

    def _measure_error(self, run: Runner) -> float:
        """The largest error of a method, on the calibration data."""
        methods = [self._float[call.model].method for calls in self._rounds for call in calls]
        sums = {method: ErrorSum() for method in methods}
        results = play(self._float, self._rounds, run)
        for method, actual, expected in zip(methods, results, self._expected, strict=True):
            sums[method].add(actual, expected)
        self._errors = {method: each.relative_l2() for method, each in sums.items()}
        return max(self._errors.values())

    def _simulated_error(self, kept: int) -> float:
        return self._measure_error(self._simulation(kept))

    def _keep(self, kept: int) -> None:
        self._kept = kept
        if self._rounds:
            self._simulated_error(kept)

    def _rank(self) -> None:
        """Sort the weights, the most sensitive first."""
        if not self._sensitivities:
            rounds = [*self._rounds, *self._metric_rounds]
            errors = sensitivities(self._quantizer, self._ranked, self._float, rounds)
            self._ranked = sorted(errors, key=lambda weight: -errors[weight])
            self._sensitivities = [errors[weight] for weight in self._ranked]

    def _fit_error(self, error: float, goal: float) -> None:
        """Keep more weights in float, to bring the simulated `error` to `goal`."""
        self._rank()
        tried = {}

        def measure(kept: int) -> float:
            error = self._simulated_error(kept)
            tried[kept] = self._errors
            return error

        self._kept, _ = fewest_in_float(self._sensitivities, measure, self._kept, error, goal)
        self._errors = tried.get(self._kept) or dict.fromkeys(self._errors, 0.0)

    def _measure_score(self, run: Run) -> float:
        assert self._options.metric
        return score_of(self._options.metric, run)

    def _holds(self, score: float, kept: int) -> bool:
        assert self._float_score is not None and self._options.max_drop is not None
        in_float = kept == len(self._ranked)
        return within_drop(score, self._float_score, self._options.max_drop, in_float)

    def _fit_metric(self) -> None:
        scores = {len(self._ranked): self._float_score}

        def passes(kept: int) -> bool:
            score = scores[kept] = self._measure_score(
                simulated(self._float, self._simulation(kept))
            )
            return self._holds(score, kept)

        if self._kept < len(self._ranked) and not passes(self._kept):
            self._rank()
            self._keep(fewest_that_pass(len(self._ranked), passes, self._kept))
        self._score = scores[self._kept]
