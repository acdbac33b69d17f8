"""Imports the methods of a program, and makes them share their weights and state."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.importer.branch_variants import import_with_branches
from offramp._compiler.importer.entry import import_model
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.shared_state import is_from_file, state_names
from offramp._compiler.importer.state.methods import require_independent_methods
from offramp._compiler.importer.state.tracing import recording_traces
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
            if list(requests) == [FORWARD]:
                raise
            message = str(error).replace(f"'{_PREFIX}", "'")
            error.args = (f"method {name!r}: {message}",)
            raise

    found, traces = {}, {}
    for name in requests:
        with recording_traces() as traces[name]:
            found[name] = imported(name, {})
    require_independent_methods(traces)
    # A buffer that one method writes is a constant in the export of a method that only reads it.
    from_files = [name for name, (source, _) in requests.items() if is_from_file(source)]
    state = state_names([m for models in found.values() for m in models], from_files)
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
        # The innermost submodule on the way to the method, and the classes of those on the way.
        self.owner = ""
        self.classes: tuple[str, ...] = ()
        for depth, part in enumerate(parts := name.split("."), 1):
            method = getattr(method, part, None)
            if isinstance(method, torch.nn.Module):
                self.owner = ".".join(parts[:depth])
                self.classes += (f"{type(method).__module__}.{type(method).__qualname__}",)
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
                # Export names only the modules that were called, not those whose methods were.
                outer = tuple(c for c in source.classes if c not in node.origin.classes)
                node.origin = dataclasses.replace(
                    node.origin, module=module or source.owner, classes=outer + node.origin.classes
                )
    return models
