"""Turns the assignment of a buffer, or of a tensor's `.data`, into ops that the graph records."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    get_proxy_slot,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from offramp._compiler.importer.fx_nodes import (
    written_by,
)
from offramp._compiler.importer.state.numbering import same_view
from offramp._compiler.importer.state.snapshot import Slot, Snapshot
from offramp._compiler.importer.state.unknown import require_known
from offramp._errors import OfframpError
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import (
    TENSOR_DATA,
    FakeTensor,
    remove_buffer_assignment_hook,
    storage_of,
)


class Assignments:
    """The assignments of one traced call. `tensors` are those that the model began with."""

    def __init__(self, tensors: Mapping[Slot, torch.Tensor], inputs: list[Any]) -> None:
        self._tensors, self._inputs = tensors, inputs
        self._tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        # The original data of each tensor whose `.data` was assigned, by `id`.
        self._first: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Export's own record of assigned buffers misses submodules, and ignores shapes and aliases.
        remove_buffer_assignment_hook()
        data = property(self._get_data, self._set_data)
        with mock.patch.object(torch.Tensor, "data", data):
            yield

    def _get_data(self, tensor: torch.Tensor) -> Any:
        # The proxy mode is off in other threads, and inside PyTorch's own kernels.
        if not get_proxy_mode():
            return TENSOR_DATA.__get__(tensor)
        # Export fails on a constant whose only use is a `detach` that nothing reads.
        return tensor.detach() if isinstance(tensor, FakeTensor) or tensor.requires_grad else tensor

    def _set_data(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        if not get_proxy_mode():
            TENSOR_DATA.__set__(tensor, new)
            return
        require_known(new)
        if same_view(tensor, new):
            return  # As after `tensor.data += 1`.
        name = next((slot.name for slot, held in self._tensors.items() if held is tensor), None)
        if not isinstance(tensor, FakeTensor) or any(tensor is each for each in self._inputs):
            what = f"{name!r}, which is not a buffer" if name else "an input or a global tensor"
            raise OfframpError(
                f"forward assigns to the .data of {what}, and a program cannot do that. "
                "Write to it with copy_()"
            )
        if name:
            self._first.setdefault(id(tensor), tensor.detach())
        self._rebind(tensor, new.detach())

    def _rebind(self, tensor: torch.Tensor, target: torch.Tensor) -> None:
        with disable_proxy_modes_tracing():
            TENSOR_DATA.__set__(tensor, target)
        self._tracer.tensor_tracker[tensor] = get_proxy_slot(target, self._tracer)

    def commit(self, snapshot: Snapshot, results: Any) -> Any:
        """Copy each new value into the buffer that it replaced, if it fits, and put that back.

        What is left is an ordinary change of an attribute. Returns the call's results.
        """
        latest = {id(t): t.detach() for t in self._tensors.values() if id(t) in self._first}
        for slot in self._tensors:
            if id(slot.get()) in latest:
                slot.set(latest[id(slot.get())])
        if self._first:
            results = pytree.tree_map_only(torch.Tensor, lambda t: latest.get(id(t), t), results)
        for tensor in self._tensors.values():
            if id(tensor) in self._first:
                self._rebind(tensor, self._first.pop(id(tensor)))

        now = {slot: slot.get() for slot in self._tensors}
        moved = {
            slot: old
            for slot, old in self._tensors.items()
            if isinstance(old, FakeTensor) and now[slot] is not old and _fits(now[slot], old)
        }
        if not moved:
            return results
        nodes = self._tracer.graph.nodes
        written = {storage_of(x.meta.get("val")) for node in nodes for x in written_by(node)}
        holders = Counter(map(storage_of, [*now.values(), *self._inputs]))
        for slot, old in list(moved.items()):
            sharing = [
                s for s, held in self._tensors.items() if storage_of(held) == storage_of(old)
            ]
            # A copy would change other aliases of the old memory, or break aliasing of the new.
            tied = any(now[other] is not now[slot] for other in sharing)
            shared = holders[storage_of(now[slot])] > len(sharing)
            if tied or (shared and written & {storage_of(old), storage_of(now[slot])}):
                del moved[slot]
        overwritten = set(map(storage_of, moved.values()))

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if storage_of(tensor) in overwritten else tensor

        results = pytree.tree_map_only(torch.Tensor, kept, results)
        for slot, _, new in list(snapshot.changes()):
            if slot not in moved and isinstance(new, torch.Tensor):
                slot.set(kept(new))
        for slot, new in {slot: kept(now[slot]) for slot in moved}.items():
            if not same_view(now[slot], moved[slot]):
                moved[slot].detach().copy_(new.detach())
            slot.set(moved[slot])
        return results


def _fits(new: Any, old: torch.Tensor) -> bool:
    same_dtype = isinstance(new, torch.Tensor) and new.dtype == old.dtype
    return same_dtype and statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape)))
