"""Checks that no method depends on Python state that another method changes.

Each method is traced again with calls of the others in between, and must compute the same each
time. That is done only if some method changed something that its graph does not hold.
"""

import contextlib
import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from offramp._compiler.importer.state.numbering import Numbering
from offramp._compiler.importer.state.snapshot import Slot, Snapshot
from offramp._compiler.importer.state.tracing import (
    MAX_CALLS,
    IndependentError,
    Trace,
    TracedCall,
    calling,
    interchangeable,
    listed,
)
from offramp._compiler.importer.state.unknown import Branches, DependsError
from offramp._errors import OfframpError
from offramp._torch_internals import pytree


def require_independent_methods(traces: Mapping[str, Sequence[Trace]]) -> None:
    """`traces` has, for each method, the export of each of its variants."""
    every = [(name, trace) for name, group in traces.items() for trace in group]
    for name, reader in every:
        others = [(method, trace) for method, trace in every if trace is not reader]
        if not any(trace.changed for _, trace in others):
            continue
        check = functools.partial(_interleave, reader.model, [trace for _, trace in others])
        try:
            with (
                torch.autocast("cpu", enabled=False),
                warnings.catch_warnings(),
                contextlib.ExitStack() as stack,
                contextlib.suppress(IndependentError),
            ):
                warnings.simplefilter("ignore")
                for _, trace in others:  # Their code may reach state that the reader's does not.
                    stack.callback(Snapshot(trace.model).restore)
                with calling(reader.model, check):
                    reader.export()
        except DependsError as error:
            raise OfframpError(_explanation(name, error.names, others)) from error


def _interleave(
    model: torch.nn.Module,
    others: Sequence[Trace],
    earlier: Snapshot,
    forward: Any,
    args: Any,
    kwargs: Any,
) -> None:
    """Trace rounds of calls until they change nothing more, as `tracing` does for one method."""
    numbering = Numbering(get_proxy_mode().tracer)  # type: ignore[union-attr]
    held: dict[Hashable, torch.Tensor] = dict(Snapshot(model, earlier).tensors.items())
    changed: set[Slot] = set()
    unknown: set[Slot] = set()
    names: list[str] = []
    fresh: set[Slot] = set()

    def run(module: torch.nn.Module, function: Any, given: Any, branches: Branches) -> Any:
        call = TracedCall(module, branches, unknown)
        found = call.run_numbered(function, given, numbering, held, names)
        names.extend(call.names())
        fresh.update(
            slot
            for slot, (old, new) in call.changes.items()
            if slot not in unknown and not (changed and interchangeable(old, new, numbering))
        )
        return found

    def read(branches: Branches) -> Any:
        given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return run(model, forward, given, branches)

    expected = read(Branches())
    paths: list[dict[Any, bool]] = [{}]
    for _ in range(MAX_CALLS):
        path = paths.pop()
        branches = Branches(path)
        for other in others:
            run(other.model, other.forward, other.new_inputs(), branches)
            if read(branches) != expected:
                raise DependsError(*sorted(branches.used) or names)
        # The others ran at their examples' sizes, but what they store may differ with the size.
        sized = {slot for other in others for slot in other.sized} - unknown
        if fresh or sized:
            unknown |= sized | (fresh & changed)
            changed |= fresh
            fresh.clear()
            paths = [{}]
            continue
        paths += branches.alternatives(len(path))
        if not paths:
            raise IndependentError
    raise DependsError(*names)


def _explanation(reader: str, names: Sequence[str], others: Sequence[tuple[str, Trace]]) -> str:
    def plain(some: Sequence[str]) -> list[str]:
        return [name.removeprefix("self.") for name in some]

    changes = [(method, plain(trace.changed)) for method, trace in others if trace.changed]
    writers = [method for method, changed in changes if set(changed) & set(plain(names))]
    who = " or ".join(map(repr, dict.fromkeys(writers or dict(changes))))
    return (
        f"method {who} changes {listed(plain(names))}, and later calls of {reader!r} depend on the "
        "change, which a program cannot keep. Hold such state in a registered buffer of fixed "
        "shape and dtype, or return it from one method and pass it to the other"
    )
