"""Exports a module so that no state is lost, and leaves the module as it was.

One export shows what `forward` changes. Only if it changed something that the graph does not hold
is there a second trace, of several calls in a row, to see whether later results depend on that.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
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

_MAX_CALLS = 24
# A global generator cannot be replaced by an unknown value, so this many of its draws are tried.
_DRAWS = 8
_GLOBAL_GENERATOR = "the global state of random or numpy.random"
_MAX_NAMES = 8


class _IndependentError(Exception):
    """Ends the second trace, whose graph nobody needs."""


def export_with_state(
    model: torch.nn.Module, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    changed: list[str] = []
    ordered: set[tuple[Any, ...]] = set()

    def once(earlier: Snapshot, forward: Any, args: Any, kwargs: Any) -> Any:
        call = _TracedCall(model, Branches(), earlier=earlier)
        results = call.run(forward, args, kwargs)
        ordered.update(call.ordered)
        changed.extend(call.names())
        return hide_enums(results)

    def repeatedly(earlier: Snapshot, forward: Any, args: Any, kwargs: Any) -> None:
        _require_independent(model, forward, args, kwargs)
        raise _IndependentError

    try:
        with _calling(model, once):
            exported = export()
        if changed:
            with _calling(model, repeatedly), contextlib.suppress(_IndependentError):
                export()
    except DependsError as error:
        raise OfframpError(_explanation(error.names or changed)) from error
    fix_order(exported.call_spec.in_spec, ordered)
    return exported


@contextlib.contextmanager
def _calling(model: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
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


class _TracedCall:
    """One traced call of the model, with the values in the slots `unknown` hidden from it."""

    def __init__(
        self,
        model: torch.nn.Module,
        branches: Branches,
        unknown: Iterable[Slot] = (),
        earlier: Snapshot | None = None,
    ) -> None:
        self._branches = branches
        for slot in unknown:
            slot.set(Unknown(slot.name, branches))
        self.snapshot = Snapshot(model, earlier)
        self.changes: dict[Slot, tuple[Any, Any]] = {}
        self.used_generator = False
        self.ordered: set[tuple[Any, ...]] = set()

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
    for count in range(1, _MAX_CALLS):
        path = paths.pop()
        branches = Branches(path)
        call = _TracedCall(model, branches, unknown)
        given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        if count == 1:
            held.update(call.snapshot.tensors.items())
        inputs = {i: x for i, x in enumerate(pytree.tree_leaves(given)) if torch.is_tensor(x)}
        numbering.begin(held | inputs)
        try:
            with unknown_builtins() if unknown else contextlib.nullcontext():
                results = call.run(forward, *given)
        except DependsError:
            raise
        except Exception as error:  # The model failed on changed or unknown state.
            raise DependsError(*branches.used or names) from error
        found = numbering.end(results)
        expected = expected or found
        if found != expected:
            raise DependsError(*sorted(branches.used) or names)
        names += call.names()
        fresh = {
            slot: new
            for slot, (old, new) in call.changes.items()
            if slot not in unknown and not (count > 1 and _interchangeable(old, new, numbering))
        }
        # A stored size may differ between calls, although this trace has one symbol for it.
        unknown |= {s for s, new in fresh.items() if s in changed or type(new) is torch.SymInt}
        changed |= fresh.keys()
        if fresh or (call.used_generator and count < _DRAWS):
            paths = [{}]
            continue
        decided = list(branches.taken.items())
        paths += [
            {**dict(decided[:i]), decided[i][0]: True} for i in range(len(path), len(decided))
        ]
        if not paths:
            return
    raise DependsError(*names)


def _interchangeable(old: Any, new: Any, numbering: Numbering) -> bool:
    """Whether the next call would trace the same with the new tensor as this did with the old."""
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return False
    before, after = numbering.of(old), numbering.of(new)
    alike = old.dtype == new.dtype and str(old.shape) == str(new.shape)
    return before == after or (alike and before.varies)


def _explanation(names: Iterable[str]) -> str:
    # The layers of a model repeat their attributes, and one of each will do.
    distinct = {name.rpartition(".")[2]: name for name in reversed(list(names))}
    shown = [n if n == _GLOBAL_GENERATOR else repr(n) for n in reversed(distinct.values())]
    listed = ", ".join(shown[:_MAX_NAMES]) + (" and more" if len(shown) > _MAX_NAMES else "")
    return (
        f"forward changes {listed}, and later calls depend on the change, which a program cannot "
        "keep. Hold such state in a registered buffer of fixed shape and dtype, or pass it in and "
        "return it. If only the first call changes it, call the model once before lowering"
    )
