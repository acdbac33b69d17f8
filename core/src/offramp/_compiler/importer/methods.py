"""Imports the methods of a program, and makes them share their weights and state."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from offramp._compiler.importer.entry import import_model, import_with_branches
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.weights import storage_key
from offramp._errors import OfframpError
from offramp._example import Example
from offramp._ir.executable import FORWARD
from offramp._ir.values import Value

Source = torch.nn.Module | ExportedProgram
_PREFIX = "self."


def import_methods(
    model: Source | Mapping[str, ExportedProgram],
    forward: Example | None,
    methods: Mapping[str, Example] | None,
) -> list[Model]:
    """A model for each method, followed by that method's variants for other Python branches."""
    requests = _requests(model, forward, methods)
    constants: dict[Hashable, Value] = {}

    def imported(name: str, state: Mapping[Hashable, str]) -> list[Model]:
        source, example = requests[name]
        try:
            return _import_method(name, source, example, constants, state)
        except OfframpError as error:
            if len(requests) == 1:
                raise
            raise type(error)(f"method {name!r}: {error}") from error

    found = {name: imported(name, {}) for name in requests}
    # A buffer that one method writes is a constant in the export of a method that only reads it.
    state = _shared_state([m for models in found.values() for m in models])
    for name, models in found.items():
        if any(storage_key(value) in state for m in models for value in m.weights.values()):
            found[name] = imported(name, state)
    models = [m for variants in found.values() for m in variants]
    # The user may call the model, and so change its state, before the plan is lowered.
    own: dict[str, Value] = {}
    for each in models:
        named = {state[storage_key(value)]: value for value in each.state.values()}
        for name in named.keys() - own.keys():
            own[name] = Value(named[name].dtype, named[name].shape, named[name].data.copy())
        each.state = {name: own[name] for name in named}
    return models


def _requests(
    model: object, forward: Example | None, methods: Mapping[str, Example] | None
) -> dict[str, tuple[Any, Example | None]]:
    """What to export for each method."""
    if isinstance(model, Mapping):
        if forward or methods is not None:
            raise OfframpError(
                "exported programs already have their inputs and shapes: leave out args, kwargs, "
                "dynamic_shapes and methods"
            )
        _require_names(
            model, ExportedProgram, 'lower({"encode": exported_a, "decode": exported_b})'
        )
        return {name: (exported, None) for name, exported in model.items()}
    if methods is None:
        return {FORWARD: (model, forward)}
    _require_names(methods, Example, 'methods={"encode": offramp.Example((x,))}')
    if not isinstance(model, torch.nn.Module):
        raise OfframpError("methods= needs an nn.Module; give exported programs as a dict by name")
    if forward and FORWARD in methods:
        raise OfframpError('"forward" is given twice: in methods, and as args or kwargs')
    examples = {FORWARD: forward, **methods} if forward else methods
    return {
        name: (model if name == FORWARD else _AsForward(model, name), example)
        for name, example in examples.items()
    }


def _require_names(given: object, kind: type, form: str) -> None:
    if not isinstance(given, Mapping) or not given:
        raise OfframpError(f"expected a dict with at least one method, as in {form}")
    for name, item in given.items():
        # Names become parts of file names, in `export_native`.
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise OfframpError(f"a method's name must be a Python name, not {name!r}")
        if not isinstance(item, kind):
            raise OfframpError(
                f"method {name!r} is a {type(item).__name__}, not an {kind.__name__}: write {form}"
            )


class _AsForward(torch.nn.Module):
    """Calls a method or a submodule of the model. Export traces only `forward`."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.training = False
        self.self = model
        method: Any = model
        for part in name.split("."):
            method = getattr(method, part, None)
        if not callable(method):
            raise OfframpError(f"{type(model).__name__} has no method or submodule {name!r}")

        @functools.wraps(method.forward if isinstance(method, torch.nn.Module) else method)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        self.forward = forward


def _import_method(
    name: str,
    source: Source,
    example: Example | None,
    constants: dict[Hashable, Value],
    state: Mapping[Hashable, str],
) -> list[Model]:
    inputs = (example.args, example.kwargs, example.dynamic_shapes) if example else ()
    importer = functools.partial(import_model, constants=constants, shared_state=state)
    models = import_with_branches(importer, source, *inputs)
    for model in models:
        model.method = name
        if isinstance(source, _AsForward):
            model.state = {key.removeprefix(_PREFIX): v for key, v in model.state.items()}
            model.weights = {key.removeprefix(_PREFIX): v for key, v in model.weights.items()}
            for node in model.graph.walk():
                module = f"{node.origin.module}.".removeprefix(_PREFIX)[:-1]
                node.origin = dataclasses.replace(node.origin, module=module)
    return models


def _shared_state(models: list[Model]) -> dict[Hashable, str]:
    """The name of the state that each mutated buffer is, by its memory.

    Exports from files share no memory. As in ExecuTorch, equal names are then one buffer.
    """
    names: dict[Hashable, str] = {}
    initial: dict[str, Value] = {}
    for model in models:
        for name, value in model.state.items():
            first = initial.setdefault(names.setdefault(storage_key(value), name), value)
            if not _equal(first, value):
                raise OfframpError(
                    f"two methods write to a buffer {name!r}, but start from different values. "
                    "Export them from one model in one state, or rename one of the buffers"
                )
    for model in models:
        for name, value in model.weights.items():
            if name in initial and _equal(initial[name], value):
                names.setdefault(storage_key(value), name)
    return names


def _equal(a: Value, b: Value) -> bool:
    if a is b:
        return True
    return a.dtype == b.dtype and np.array_equal(a.data, b.data, equal_nan=a.data.dtype.kind == "f")
