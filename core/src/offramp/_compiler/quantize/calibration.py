"""The user's calibration data, checked as a call's arguments would be, and run in order."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from offramp._backends.torch.interpreter import to_torch
from offramp._compiler.importer.assumptions.small_sizes import admits
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import resized
from offramp._errors import InputError, OfframpError
from offramp._ir.dims import evaluate
from offramp._ir.executable import Block, Executable
from offramp._ir.summary import Summary
from offramp._ir.weights import Weights
from offramp._runtime.calling import Convention

_EXAMPLE = "such as calibration=[(x1,), (x2,)], made of real inputs"


@dataclass(frozen=True)
class Batch:
    """The graph's inputs for one call, state included."""

    inputs: list[Any]
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Call:
    """One call of the program. `model` is the position of the variant that takes it."""

    model: int
    arguments: list[Any]
    sizes: Mapping[str, int]


# Calls that run in order, from the initial state.
Round = list[Call]


def convention_of(model: Model) -> Convention:
    block = Block(tuple(model.graph.inputs), tuple(model.graph.outputs), ())
    return Convention(Executable(model.signature, block, model.state, Weights(), Summary((), ())))


def initial_state(models: Iterable[Model]) -> dict[str, Any]:
    return {name: to_torch(v, v.data) for model in models for name, v in model.state.items()}


def call_of(
    models: Sequence[Model], method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call:
    """A copy of one call's arguments: a data loader may fill the same tensors again."""
    errors = []
    for position, model in enumerate(models):
        if model.method == method:
            convention = convention_of(model)
            try:
                arrays, sizes, _ = convention.arrays(convention.leaves(args, kwargs))
            except InputError as error:
                errors.append(error)
            else:
                copies = map(to_torch, model.graph.inputs, map(copy.copy, arrays))
                return Call(position, list(copies), sizes)
    raise errors[0]


def batch_of(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
    call = call_of([model], model.method, args, kwargs)
    return Batch([*call.arguments, *initial_state([model]).values()], call.sizes)


def step(
    model: Model, call: Call, state: dict[str, Any], run: Callable[[Call, Batch], list[Any]]
) -> list[Any]:
    """Run one call and update `state`. Gives the results, and the inputs that were mutated."""
    outputs = run(call, Batch([*call.arguments, *map(state.get, model.state)], call.sizes))
    count = len(outputs) - len(model.state)
    state.update(zip(model.state, outputs[count:], strict=True))
    return outputs[:count]


def play(
    models: Sequence[Model], rounds: Iterable[Round], run: Callable[[Call, Batch], list[Any]]
) -> Iterator[list[Any]]:
    """The results of each call."""
    for calls in rounds:
        state = initial_state(models)
        yield from (step(models[call.model], call, state, run) for call in calls)


def read_rounds(
    models: Sequence[Model], calibration: Any, required: Collection[str], needed_for: str
) -> list[Round]:
    """Round `i` has item `i` of each method, so that one method reads the state another wrote."""
    methods = list(dict.fromkeys(model.method for model in models))
    if len(methods) == 1 and not isinstance(calibration, Mapping):
        return [[call] for call in _read_calls(models, methods[0], calibration, needed_for, "")]
    form = "calibration={" + ", ".join(f"{name!r}: [(x1,), (x2,)]" for name in methods) + "}"
    if not isinstance(calibration, Mapping) or not calibration:
        raise OfframpError(f"{needed_for} needs a dict with the calls of each method: {form}")
    for name in calibration:
        if name not in methods:
            raise OfframpError(
                f"calibration has the key {name!r}, which is not a method. Write {form}, where an "
                "item is a tuple of arguments or a dict of keyword arguments"
            )
    for name in required:
        if name not in calibration:
            raise OfframpError(f"{needed_for} needs calibration data for method {name!r}: {form}")
    calls = {
        name: _read_calls(models, name, items, needed_for, f"[{name!r}]")
        for name, items in calibration.items()
    }
    writers = {model.method for model in models if _writes_state(model)}
    order = sorted(calls, key=lambda name: name not in writers)
    # A method that writes state repeats its items for as long as the others have some.
    return [
        [calls[m][i % len(calls[m])] for m in order if m in writers or i < len(calls[m])]
        for i in range(max(map(len, calls.values())))
    ]


def _writes_state(model: Model) -> bool:
    count = len(model.state)
    return count > 0 and model.graph.inputs[-count:] != model.graph.outputs[-count:]


def _read_calls(
    models: Sequence[Model], method: str, items: Any, needed_for: str, key: str
) -> list[Call]:
    """Each item is a tuple of positional arguments, or a dict of keyword ones."""
    if isinstance(items, torch.Tensor | str | Mapping) or not isinstance(items, Iterable):
        where = f" in calibration{key}" if key else ""
        raise OfframpError(f"{needed_for} needs an iterable of argument tuples{where}, {_EXAMPLE}")
    calls = []
    for position, item in enumerate(items):
        if not isinstance(item, tuple | list | Mapping):
            raise OfframpError(
                f"calibration{key} item {position} is a {type(item).__name__}; "
                f"each must be a tuple of arguments, {_EXAMPLE}"
            )
        args, kwargs = ((), item) if isinstance(item, Mapping) else (item, {})
        try:
            calls.append(call_of(models, method, args, kwargs))
        except InputError as error:
            raise InputError(
                f"calibration{key} item {position} does not fit the model: {error}"
            ) from None
    if not calls:
        raise OfframpError(
            f"calibration{key} is empty; {needed_for} needs at least one item, {_EXAMPLE}"
        )
    return calls


def for_every_variant(models: Sequence[Model], rounds: list[Round]) -> list[Round]:
    """Adds rounds for each variant that no call reaches: the others, cut or repeated to fit it."""
    reached = {call.model for calls in rounds for call in calls}
    added = []
    for position, model in enumerate(models):
        for calls in rounds if position not in reached else ():
            for index, call in enumerate(calls):
                if models[call.model].method == model.method:
                    added.append([*calls[:index], _fitted(call, model, position)])
                    break
    return rounds + added


def _fitted(call: Call, model: Model, position: int) -> Call:
    sizes = {name: call.sizes.get(name, size) for name, size in model.sizes.items()}
    sizes = sizes if admits(model.signature, sizes) else model.sizes
    arguments = [
        resized(x, evaluate(value.shape, sizes)) if torch.is_tensor(x) else x
        for x, value in zip(call.arguments, model.graph.inputs, strict=False)
    ]
    return Call(position, arguments, sizes)
