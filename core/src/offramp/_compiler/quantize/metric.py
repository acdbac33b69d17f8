"""`metric=`: the callable that the user's metric gets."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from offramp._backends.torch.interpreter import from_torch
from offramp._compiler.importer.model import Model
from offramp._compiler.quantize.calibration import (
    Batch,
    Call,
    Round,
    call_of,
    convention_of,
    initial_state,
    step,
)
from offramp._compiler.quantize.error import FLOAT_NOISE
from offramp._errors import InputError, OfframpError
from offramp._ir.executable import FORWARD
from offramp._runtime.instance import Methods

Invoke = Callable[[str, Sequence[Any], Mapping[str, Any]], Any]

_MAX_RECORDED_CALLS = 64


class Run:
    """Called like the model. It has `methods` and `reset`, as a `Program` does."""

    def __init__(self, names: Iterable[str], invoke: Invoke, reset: Callable[[], None]) -> None:
        def method(name: str, /, *args: Any, **kwargs: Any) -> Any:
            return invoke(name, args, kwargs)

        self.methods = Methods({name: functools.partial(method, name) for name in names})
        self.reset = reset

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if FORWARD not in self.methods:
            raise InputError(
                f"the program has no method {FORWARD!r}; it has {', '.join(self.methods)}. "
                f"In the metric, call run.methods[{next(iter(self.methods))!r}](...)"
            )
        return self.methods[FORWARD](*args, **kwargs)


def simulated(
    models: Sequence[Model],
    run: Callable[[Call, Batch], list[Any]],
    recorded: list[Round] | None = None,
) -> Run:
    """Computes each call with `run`, and adds the first calls to `recorded`."""
    state, calls = initial_state(models), list[Call]()
    conventions = list(map(convention_of, models))

    def reset() -> None:
        nonlocal calls
        state.update(initial_state(models))
        calls = []

    def record(call: Call, rounds: list[Round]) -> None:
        earlier = [each.model for each_round in rounds for each in each_round]
        if earlier.count(call.model) < _MAX_RECORDED_CALLS:
            if not calls:
                rounds.append(calls)
            calls.append(call)

    def invoke(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = call_of(models, name, args, kwargs)
        model, convention = models[call.model], conventions[call.model]
        leaves = convention.leaves(args, kwargs)
        as_torch, targets = convention.arrays(leaves)[2], convention.targets(leaves)
        outputs = list(map(from_torch, model.graph.outputs, step(model, call, state, run)))
        # The metric may write to a result, which may be a view of a weight or of the state.
        outputs = list(map(copy.copy, outputs))
        count = len(outputs) - len(targets)
        convention.write_back(leaves, targets, outputs[count:])
        if recorded is not None:
            record(call, recorded)
        if not state:
            reset()
        return convention.results(outputs[:count], as_torch)

    return Run(dict.fromkeys(model.method for model in models), invoke, reset)


def score_of(metric: Callable[[Any], float], run: Run) -> float:
    """Each evaluation draws the same random numbers from PyTorch."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        score = metric(run)
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise OfframpError(
            f"metric must return one number, where higher is better, not a {type(score).__name__}"
        ) from None


def score_in_float(
    metric: Callable[[Any], float], models: Sequence[Model], run: Callable[[Call, Batch], list[Any]]
) -> tuple[float, list[Round]]:
    """The float model's score, and the first calls that the metric made."""
    rounds: list[Round] = []
    score = score_of(metric, simulated(models, run, rounds))
    if not math.isfinite(score):
        raise OfframpError(f"metric gives {score} for the float model")
    if not rounds:
        raise OfframpError("metric(run) never called run: it must score run, not the model")
    return score, rounds


def within_drop(score: float, float_score: float, max_drop: float, in_float: bool) -> bool:
    """`in_float` allows for the rounding that separates two float computations."""
    noise = FLOAT_NOISE * max(1, abs(float_score)) if in_float else 0
    # 0.96 - 0.95 is a little more than 0.01.
    return float_score - score <= max_drop * (1 + 1e-9) + noise
