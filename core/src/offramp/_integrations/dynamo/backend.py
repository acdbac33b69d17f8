"""Lowers each of Dynamo's graphs when it is first called, once for each set of weights."""

import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from offramp._api import lower
from offramp._compiler.importer.model import import_program
from offramp._compiler.quantize.quantizer import NothingToQuantize
from offramp._errors import InputError, OfframpError
from offramp._integrations.dynamo.calibration import graph_inputs
from offramp._integrations.dynamo.frozen import Snapshot
from offramp._integrations.dynamo.graph import CapturedGraph, fallback_reason
from offramp._program import Program
from offramp._runtime.locks import fork_safe_lock
from offramp._torch_internals.dynamo import is_fullgraph

_log = logging.getLogger("offramp")

_UNAVAILABLE = {
    "dynamic_shapes": "pass dynamic=True to torch.compile, or use torch._dynamo.mark_dynamic",
    "methods": "compile each method, or use offramp.lower",
    "sizes": "pass dynamic=False to torch.compile, which then lowers each size that it meets",
    **dict.fromkeys(("metric", "max_drop"), "use max_error, or offramp.lower"),
}
_OPTIONS = [
    name
    for name, parameter in inspect.signature(lower).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in _UNAVAILABLE
] + ["compare_weights"]
_QUANTIZATION_OPTIONS = "quantize", "calibration", "max_error", "keep_float"

# A weight or a float becomes an input after this many changes in a row, with few calls between.
_MAX_CHANGES = 3
_FEW_CALLS = 16
# Modules of one class share a graph, and each has a program of its own.
_MAX_PROGRAMS = 128


def offramp(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend. `mode` tunes Inductor, and means nothing here.

    `options` are `lower`'s, and `compare_weights`: whether each call compares every weight with
    what was lowered, to notice writes through `.data` or NumPy. The default is True.
    """
    options = dict(options or {})
    for name in options:
        if name not in _OPTIONS:
            advice = _UNAVAILABLE.get(name, f"the options are {', '.join(_OPTIONS)}")
            raise OfframpError(f"torch.compile cannot take the option {name!r}: {advice}")
    compare = options.pop("compare_weights", True)
    if not isinstance(compare, bool):
        raise OfframpError(f"compare_weights must be True or False, not {compare!r}")
    if reason := fallback_reason(module, examples):
        _fall_back(reason, options)
        return module.forward
    if options.get("calibration") is not None:
        options["calibration"] = graph_inputs(options["calibration"], examples)
    return _Compiled(CapturedGraph(module, examples), options, compare).call


def _fall_back(reason: str, options: Mapping[str, Any]) -> None:
    if not options.get("fallback", True):
        raise OfframpError(f"fallback=False, but a graph would run in PyTorch: {reason}")
    warnings.warn(f"offramp runs a graph in PyTorch: {reason}", stacklevel=2)


@dataclass
class _Lowered:
    """A cache entry. `program` is None if export failed; `round` counts earlier weight changes."""

    program: Program | None
    passed: list[int]
    snapshot: Snapshot
    round: int
    writes: bool = False
    calls: int = 0


class _Compiled:
    """One graph's cache of programs, keyed by its frozen weights and floats."""

    def __init__(self, graph: CapturedGraph, options: Mapping[str, Any], compare: bool) -> None:
        self._graph, self._options, self._compare = graph, options, compare
        self._must_quantize = options.get("quantize") is not None and is_fullgraph()
        self._weights, self._floats = graph.weights, graph.floats
        # By the identities of the weights and the values of the floats.
        self._lowered: dict[tuple[Any, ...], _Lowered] = {}
        self._changes: Counter[int] = Counter()
        self._round = 0
        self._lock = fork_safe_lock()

    def call(self, *args: Any) -> Any:
        graph = self._graph
        with self._lock:
            lowered = self._current(args)
        lowered.calls += 1
        if lowered.program is None:
            return graph.module.forward(*args)
        try:
            computed = lowered.program(*[args[position] for position in lowered.passed])
        except InputError as error:
            # Nothing has been written. If the fault is the caller's, PyTorch raises its own error.
            results = graph.module.forward(*args)
            _fall_back(str(error), self._options)
            return results
        results = graph.finish(args, computed)
        if graph.grad_mode is not None:
            torch.set_grad_enabled(graph.grad_mode)
        return results

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        floats = [args[position].item().hex() for position in self._floats]
        return *[id(args[position]) for position in self._weights], *floats

    def _current(self, args: Sequence[Any]) -> _Lowered:
        key = self._key(args)
        lowered = self._lowered.get(key)
        aliased = lowered and lowered.writes and self._aliased(args)
        if lowered and not aliased and lowered.snapshot.is_current(self._frozen(args)):
            return lowered
        self._evict(key)
        self._unfreeze_volatile(key)
        lowered = self._lower(args)
        self._lowered[self._key(args)] = lowered
        return lowered

    def _frozen(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [*(args[position] for position in self._weights), *self._graph.attributes]

    def _aliased(self, args: Sequence[Any]) -> list[int]:
        """The weights that share memory with an input, since a write to that must reach them."""
        memory = {
            p: a.untyped_storage().data_ptr() for p, a in enumerate(args) if torch.is_tensor(a)
        }
        given = {memory[position] for position in memory.keys() - set(self._weights)} - {0}
        return [position for position in self._weights if memory[position] in given]

    def _evict(self, key: tuple[Any, ...]) -> None:
        """Drop the program of weights that were changed or freed, and note which they were."""
        lowered = self._lowered.pop(key, None)
        # One change to each of many instances counts once.
        if lowered and lowered.round == self._round:
            self._round += 1
            if lowered.calls < _FEW_CALLS:
                changed = set(lowered.snapshot.changed())
                self._changes.update(p for index, p in enumerate(self._weights) if index in changed)
            else:
                self._changes.clear()

    def _unfreeze_volatile(self, key: tuple[Any, ...]) -> None:
        """Turn weights and floats that change too often to lower each time into program inputs."""
        positions, parameters = [*self._weights, *self._floats], self._graph.parameters
        others = [
            {p for p, own, its in zip(positions, key, other, strict=True) if own != its}
            for other in list(self._lowered)  # The garbage collector may evict one meanwhile.
        ]
        # With the same parameters it is the same instance, and what differs was replaced.
        crowded = len(others) >= _MAX_PROGRAMS
        changes = self._changes + Counter(
            p for differing in others if crowded or not differing & parameters for p in differing
        )
        volatile = {position for position in positions if changes[position] >= _MAX_CHANGES}
        if volatile & parameters:
            warnings.warn(
                "offramp stops freezing parameters that keep changing, so a backend that needs "
                "constant weights leaves their layers to PyTorch",
                stacklevel=2,
            )
        self._unfreeze(volatile)

    def _unfreeze(self, positions: Iterable[int]) -> None:
        if unfrozen := set(positions):
            self._lowered.clear()
            self._weights = [position for position in self._weights if position not in unfrozen]
            self._floats = [position for position in self._floats if position not in unfrozen]

    def _lower(self, args: Sequence[Any]) -> _Lowered:
        self._unfreeze(self._aliased(args))
        # Taken first, so that the next call notices what another thread writes meanwhile.
        key = self._key(args)
        snapshot = Snapshot(self._frozen(args), lambda _: self._evict(key), self._compare)
        frozen = {*self._weights, *self._floats}
        with torch.inference_mode(False), torch.no_grad():
            exported = None
            try:
                exported = self._graph.export(args, frozen)
                # Apart from `lower`, whose other errors are about the options, and are raised.
                imported = import_program(exported)
            except Exception as error:
                # torch.export raises errors of every class. After it, any other class is our bug.
                if exported is not None and not isinstance(error, OfframpError):
                    raise
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                _fall_back(f"it does not export ({cause})", self._options)
                return _Lowered(None, [], snapshot, self._round)
            if mutated := [int(name.removeprefix("weight")) for name in imported.state]:
                # The module keeps its own state: the program writes to it as to any input.
                self._unfreeze(mutated)
                return self._lower(args)
            options, passed = dict(self._options), self._graph.passed(frozen)
            if calls := options.get("calibration"):
                options["calibration"] = [[call.get(p, args[p]) for p in passed] for call in calls]
            try:
                program = lower(exported, **options)
            except NothingToQuantize:
                if self._must_quantize:
                    raise
                # Dynamo splits a model into graphs, and some of those have no layer.
                options |= dict.fromkeys(_QUANTIZATION_OPTIONS)
                program = lower(exported, **options)
        _log.info("torch.compile lowered a graph. %s", program.plan)
        return _Lowered(program, passed, snapshot, self._round, bool(imported.signature.mutated))
