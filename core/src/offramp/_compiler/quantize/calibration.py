"""The user's calibration data, checked as a call's arguments would be, and run in order."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from offramp._backends.torch.interpreter import to_torch
from offramp._compiler import reference
from offramp._compiler.importer.assumptions.small_sizes import admits
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import resized
from offramp._errors import InputError, OfframpError
from offramp._ir.dims import evaluate
from offramp._ir.executable import Block, Executable
from offramp._ir.summary import Summary
from offramp._ir.values import is_float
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
    return _call(models, method, lambda convention: convention.leaves(args, kwargs))


def call_of_leaves(models: Sequence[Model], method: str, leaves: Sequence[Any]) -> Call:
    return _call(models, method, lambda _: leaves)


def _call(
    models: Sequence[Model], method: str, leaves: Callable[[Convention], Sequence[Any]]
) -> Call:
    errors = []
    for position, model in enumerate(models):
        if model.method == method:
            convention = convention_of(model)
            try:
                arrays, sizes, _ = convention.arrays(leaves(convention))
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
    """The results of each call. If none is a float, the state that it wrote stands for them."""
    for calls in rounds:
        state = initial_state(models)
        for call in calls:
            model = models[call.model]
            results = step(model, call, state, run)
            if not any(is_float(value.dtype) for value in model.graph.outputs[: len(results)]):
                results += [state[name] for name in _written(model)]
            yield results


def read_rounds(
    models: Sequence[Model], calibration: Any, required: Collection[str], needed_for: str
) -> list[Round]:
    """Round `i` has item `i` of each method, so that one method reads the state another wrote.

    If one round's state would change the next one's results, a last round has all the calls.
    """
    rounds = _separate_rounds(models, calibration, required, needed_for)
    if not any(map(_written, models)):
        return rounds
    first, second = (rounds * 2)[:2]
    alone = _float_results(models, second)
    after = _float_results(models, [*first, *second])[len(first) :]
    if len(after) == len(alone) and all(map(_equal, alone, after)):
        return rounds
    calls = [call for calls in [first, second, *rounds[2:]] for call in calls]
    return [*rounds, calls[: len(_float_results(models, calls))]]


def _float_results(models: Sequence[Model], calls: Round) -> list[list[Any]]:
    """Stops before a call that the model cannot take, as when its cache is full."""

    def run(call: Call, batch: Batch) -> list[Any]:
        return reference.evaluate(models[call.model].graph, batch.inputs, batch.sizes)

    found = []
    with contextlib.suppress(OfframpError):
        for results in play(models, [calls], run):
            tensors = [x for x in results if torch.is_tensor(x)]
            if any(x.isnan().any() or x.isposinf().any() for x in tensors):
                break
            found.append(tensors)
    return found


def _equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return all(map(torch.equal, ours, theirs))


def _separate_rounds(
    models: Sequence[Model], calibration: Any, required: Collection[str], needed_for: str
) -> list[Round]:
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
    written = {model.method: set(_written(model)) for model in models}
    covered = {state for name in calibration for state in written[name]}
    missing = {state for m in models if m.method in required for state in m.state} - covered
    for name, states in written.items():
        for state in sorted(states & missing):
            raise OfframpError(
                f"{needed_for} needs calibration data for method {name!r}, which writes the state "
                f"{state!r} that other methods read: {form}"
            )
    calls = {
        name: _read_calls(models, name, items, needed_for, f"[{name!r}]")
        for name, items in calibration.items()
    }
    read = {model.method: model.state.keys() - written[model.method] for model in models}
    order: list[str] = []
    # In the dict's order, but a method waits for one writer of each state that it only reads.
    while waiting := [name for name in calls if name not in order]:
        unwritten = covered.difference(*(written[name] for name in order))
        order.append(next((name for name in waiting if not read[name] & unwritten), waiting[0]))
    # A method that writes state repeats its items for as long as the others have some.
    return [
        [calls[m][i % len(calls[m])] for m in order if written[m] or i < len(calls[m])]
        for i in range(max(map(len, calls.values())))
    ]


def _written(model: Model) -> list[str]:
    """The names of the state that a call changes."""
    graph = model.graph
    ends = zip(reversed(model.state), graph.inputs[::-1], graph.outputs[::-1], strict=False)
    return [name for name, old, new in ends if old is not new]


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
