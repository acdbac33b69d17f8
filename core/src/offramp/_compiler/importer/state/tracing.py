"""Exports a module so that no state is lost, and leaves the module as it was.

One export shows what `forward` changes. Only if it changed something that the graph does not hold
is there a second trace, of several calls in a row, to see whether later results depend on that.
"""

import contextlib
import contextvars
import functools
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from offramp._compiler.importer.state.arguments import Arguments
from offramp._compiler.importer.state.buffers import Assignments
from offramp._compiler.importer.state.numbering import Numbering
from offramp._compiler.importer.state.snapshot import Slot, Snapshot
from offramp._compiler.importer.state.unknown import (
    Branches,
    DependsError,
    Unknown,
    require_known,
    unknown_builtins,
)
from offramp._compiler.importer.trees import fix_order, hide_enums, reveal_enums
from offramp._errors import OfframpError
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import RNN_CACHES, intercept_call

MAX_CALLS = 24
# A global generator cannot be replaced by an unknown value, so this many of its draws are tried.
_DRAWS = 8
_GLOBAL_GENERATOR = "the global state of random or numpy.random"
_MAX_NAMES = 8


class IndependentError(Exception):
    """Ends the second trace, whose graph nobody needs."""


@dataclass(frozen=True, eq=False)
class Trace:
    """One export, with what it takes to repeat it or to make its call inside another trace."""

    model: torch.nn.Module
    export: Callable[[], ExportedProgram]
    forward: Callable[..., Any]
    # The args and kwargs, with fake tensors.
    inputs: Any
    # The names of what the call changed outside its graph, and the slots that got dynamic sizes.
    changed: list[str]
    sized: set[Slot]

    def new_inputs(self) -> Any:
        def at_example_size(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return torch.empty(list(map(at_example_size, leaf.shape)), dtype=leaf.dtype)
            return leaf.node.hint if isinstance(leaf, torch.SymInt) else leaf

        return pytree.tree_map(at_example_size, self.inputs)


_traces: contextvars.ContextVar[list[Trace]] = contextvars.ContextVar("traces")


@contextlib.contextmanager
def recording_traces() -> Iterator[list[Trace]]:
    """Collects a `Trace` of each export that succeeds."""
    token = _traces.set([])
    try:
        yield _traces.get()
    finally:
        _traces.reset(token)


def _has_dynamic_size(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return _has_dynamic_size(item.shape)
    if isinstance(item, tuple | list | dict):
        return any(map(_has_dynamic_size, item.values() if isinstance(item, dict) else item))
    return isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool)


def export_with_state(
    model: torch.nn.Module, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    changed: list[str] = []
    ordered: dict[tuple[Any, ...], bool] = {}
    traces: list[Trace] = []

    def once(earlier: Snapshot, forward: Any, args: Any, kwargs: Any) -> Any:
        call = TracedCall(model, Branches(), earlier=earlier)
        inputs = pytree.tree_map(lambda leaf: leaf, (args, kwargs))
        results = call.run(forward, args, kwargs)
        ordered.update(call.ordered)
        changed.extend(call.names())
        sized = {slot for slot in call.changes if _has_dynamic_size(slot.get())}
        traces.append(Trace(model, export, forward, inputs, changed, sized))
        return hide_enums(results)

    def repeatedly(earlier: Snapshot, forward: Any, args: Any, kwargs: Any) -> None:
        _require_independent(model, forward, args, kwargs)
        raise IndependentError

    try:
        with calling(model, once):
            exported = export()
        if changed:
            with calling(model, repeatedly), contextlib.suppress(IndependentError):
                export()
    except DependsError as error:
        raise OfframpError(_explanation(error.names or changed)) from error
    fix_order(exported.call_spec.in_spec, ordered)
    _traces.get([]).extend(traces)
    return exported


@contextlib.contextmanager
def calling(model: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Run `function` in place of the model's call, and then restore the model."""
    snapshot = Snapshot(model)
    try:
        with intercept_call(model, functools.partial(function, snapshot)):
            yield
    finally:
        snapshot.restore()


def _generators() -> Hashable:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), repr(state["state"].get("pos", state["state"]))


class TracedCall:
    """One traced call of the model, with the values in the slots `unknown` hidden from it."""

    def __init__(
        self,
        model: torch.nn.Module,
        branches: Branches,
        unknown: Collection[Slot] = (),
        earlier: Snapshot | None = None,
    ) -> None:
        self._branches, self._has_unknown = branches, bool(unknown)
        for slot in unknown:
            slot.set(Unknown(slot.name, branches))
        self.snapshot = Snapshot(model, earlier)
        self.changes: dict[Slot, tuple[Any, Any]] = {}
        self.used_generator = False
        self.ordered: dict[tuple[Any, ...], bool] = {}

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        snapshot, generators = self.snapshot, _generators()
        iterators = {slot: slot.get() for slot in snapshot.iterators}
        for slot in iterators:
            slot.set(Unknown(slot.name, self._branches))
        arguments = Arguments(*reveal_enums((args, kwargs)))
        assignments = Assignments(snapshot.tensors, arguments.leaves)
        with assignments.recording():
            results = forward(*arguments.args, **arguments.kwargs)
        if self._branches.needed:
            raise DependsError(*self._branches.needed)
        results, self.ordered = arguments.finish(results), arguments.ordered
        require_known(results)
        results = assignments.commit(snapshot, results)
        for slot, iterator in iterators.items():
            slot.set(iterator)
        self.used_generator = _generators() != generators
        self.changes = {
            slot: (old, new)
            for slot, old, new in snapshot.changes()
            if not slot.name.rpartition(".")[2].startswith(RNN_CACHES)
        }
        return results

    def run_numbered(
        self,
        forward: Callable[..., Any],
        given: Any,
        numbering: Numbering,
        held: dict[Hashable, torch.Tensor],
        suspects: list[str],
    ) -> Any:
        """Run the call. The result is equal for calls that compute the same.

        If it fails, the error names the unknown values that it branched on, or else `suspects`.
        """
        inputs = {i: x for i, x in enumerate(pytree.tree_leaves(given)) if torch.is_tensor(x)}
        numbering.begin(held | inputs)
        try:
            with unknown_builtins() if self._has_unknown else contextlib.nullcontext():
                results = self.run(forward, *given)
        except DependsError:
            raise
        except Exception as error:  # The model failed on changed or unknown state.
            raise DependsError(*self._branches.used or suspects) from error
        return numbering.end(results)

    def names(self) -> list[str]:
        # A tensor that is only stored is the least likely to matter, so those come last.
        slots = sorted(self.changes, key=lambda slot: torch.is_tensor(self.changes[slot][1]))
        names = [*sorted(self._branches.used), *(slot.name for slot in slots)]
        return names + [_GLOBAL_GENERATOR] * self.used_generator


def _require_independent(model: torch.nn.Module, forward: Any, args: Any, kwargs: Any) -> None:
    """Trace calls until they change nothing more. Each must compute what the first did.

    What changes for the second time becomes unknown, and each path through the branches on unknown
    values is then traced.
    """
    numbering = Numbering(get_proxy_mode().tracer)  # type: ignore[union-attr]
    held: dict[Hashable, torch.Tensor] = {}
    expected = None
    changed: set[Slot] = set()
    unknown: set[Slot] = set()
    names: list[str] = []
    paths: list[dict[Any, bool]] = [{}]
    for count in range(1, MAX_CALLS):
        path = paths.pop()
        branches = Branches(path)
        call = TracedCall(model, branches, unknown)
        given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        if count == 1:
            held.update(call.snapshot.tensors.items())
        found = call.run_numbered(forward, given, numbering, held, names)
        expected = expected or found
        if found != expected:
            raise DependsError(*sorted(branches.used) or names)
        names += call.names()
        fresh = {
            slot: new
            for slot, (old, new) in call.changes.items()
            if slot not in unknown and not (count > 1 and interchangeable(old, new, numbering))
        }
        # A stored size may differ between calls, although this trace has one symbol for it.
        unknown |= {s for s, new in fresh.items() if s in changed or type(new) is torch.SymInt}
        changed |= fresh.keys()
        if fresh or (call.used_generator and count < _DRAWS):
            paths = [{}]
            continue
        paths += branches.alternatives(len(path))
        if not paths:
            return
    raise DependsError(*names)


def interchangeable(old: Any, new: Any, numbering: Numbering) -> bool:
    """Whether the next call would trace the same with the new tensor as this did with the old."""
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return False
    before, after = numbering.of(old), numbering.of(new)
    alike = old.dtype == new.dtype and str(old.shape) == str(new.shape)
    return before == after or (alike and before.varies)


def listed(names: Iterable[str]) -> str:
    # The layers of a model repeat their attributes, and one of each will do.
    distinct = {name.rpartition(".")[2]: name for name in reversed(list(names))}
    shown = [n if n == _GLOBAL_GENERATOR else repr(n) for n in reversed(distinct.values())]
    return ", ".join(shown[:_MAX_NAMES]) + (" and more" if len(shown) > _MAX_NAMES else "")


def _explanation(names: Iterable[str]) -> str:
    return (
        f"forward changes {listed(names)}, and later calls depend on the change, which a program "
        "cannot keep. Hold such state in a registered buffer of fixed shape and dtype, or pass it "
        "in and return it. If only the first call changes it, call the model once before lowering"
    )
