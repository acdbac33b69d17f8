"""Measures a built program against PyTorch, and decides whether it holds the budget."""

import functools
import math
from collections.abc import Callable, Sequence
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
from offramp._compiler.quantize.error import FLOAT_NOISE
from offramp._compiler.quantize.metric import Run, score_in_float, score_of, within_drop
from offramp._compiler.quantize.simulation import on_engines
from offramp._compiler.reference import evaluate
from offramp._errors import OfframpError
from offramp._ir.executable import Executable
from offramp._ir.summary import size_label
from offramp._ir.values import is_float
from offramp._runtime.instance import Instance
from offramp._tools.tune.accuracy import Accuracy, RoundingNoise
from offramp._tools.tune.graphs import Graphs, calls_to_time

# With no budget, an error above this shows that a setting is not exact. The second is for a model
# that rounds its own values, where a tiny difference can become a whole step.
_EXACT, _EXACT_IF_COARSE = 1e-3, 0.05
# An ill-conditioned output may be off by this many times what rounding noise does to it.
_NOISE_FACTOR = 10
_HOLD_OUT_EVERY = 4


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
                    "max_error needs a float output. Tune the model up to its scores, or give a "
                    "metric and max_drop"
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

    def accuracy(self, executables: Sequence[Executable], instance: Instance) -> Accuracy:
        engines = on_engines(self._models, executables, instance.session, _has_no_variant)

        def run(call: Call, batch: Batch) -> list[Any]:
            with torch.random.fork_rng(devices=[]):  # The same random numbers as in PyTorch.
                return engines(call, batch)

        return self._measure(run)

    def _measure(self, run: Callable[[Call, Batch], list[Any]]) -> Accuracy:
        accuracy = Accuracy()
        calls = [(i, self._models[c.model].method) for i, r in enumerate(self.rounds) for c in r]
        results = play(self._models, self.rounds, run)
        for (position, method), actual, expected in zip(
            calls, results, self._expected, strict=True
        ):
            accuracy.add(method, actual, expected, position in self._held_out)
        return accuracy

    @functools.cached_property
    def _noise(self) -> dict[tuple[str, int], float]:
        """Each output's error when PyTorch's own inputs and results are rounded differently."""
        noise = RoundingNoise()

        def run(call: Call, batch: Batch) -> list[Any]:
            batch = Batch(noise.added_to(list(batch.inputs)), batch.sizes)
            with noise:
                return self._in_pytorch(call, batch)

        try:
            return self._measure(run).by_output()
        except OfframpError:  # Such as an index that the noise has put out of range.
            return {}

    def score(self, instance: Instance) -> float | None:
        if not self._options.metric:
            return None

        def invoke(name: str, args: Any, kwargs: Any) -> Any:
            return instance.methods[name].call(args, kwargs)

        instance.reset()
        try:
            return score_of(self._options.metric, Run(instance.methods, invoke, instance.reset))
        except OfframpError:
            raise
        except Exception as error:
            raise OfframpError(f"metric raised {type(error).__name__}: {error}") from error

    def error_miss(self, accuracy: Accuracy, exact: bool) -> str:
        """Why the error is too high, or "" if it is not."""
        if accuracy.is_broken:
            return "its results are not finite where PyTorch's are, or the other way round"
        if self._options.max_error is None:
            return "" if self._options.metric else self._exactness_miss(accuracy)
        if math.isinf(accuracy.error):
            return "its results differ in shape from PyTorch's"
        if exact and accuracy.error <= max(self.max_error, FLOAT_NOISE):
            return ""
        if accuracy.bound <= self.max_error:
            return ""
        if accuracy.error <= self.max_error:
            return f"its error may reach {accuracy.bound:.3g} on other inputs"
        return "its error is too high"

    def _exactness_miss(self, accuracy: Accuracy) -> str:
        for output, error in accuracy.by_output().items():
            if error > self.max_error and error > _NOISE_FACTOR * self._noise.get(output, 0):
                return "its error is more than float32 rounding explains"
        return ""

    def score_miss(self, score: float | None, exact: bool) -> str:
        """Why the score is too low, or "" if it is not."""
        if score is None:
            return ""
        assert self.float_score is not None and self._options.max_drop is not None
        if not math.isfinite(score):
            return "its score is not finite"
        holds = within_drop(score, self.float_score, self._options.max_drop, exact)
        return "" if holds else "its score is too low"


def _has_no_variant(call: Call, batch: Batch) -> NoReturn:
    raise OfframpError(
        f"no variant takes the sizes {size_label(batch.sizes)} of a calibration item. Pad the "
        "items to one of the listed sizes"
    )
