"""Runs a module and its imported graph on the same inputs, and compares the results."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler import reference
from offramp._compiler.compare import relative_error
from offramp._compiler.importer.assumptions.parameter_writes import BeforeWrites
from offramp._compiler.importer.assumptions.shared_matmuls import SharedMatmuls, large_weights
from offramp._compiler.importer.assumptions.small_sizes import (
    admits,
)
from offramp._compiler.importer.model import Model, flat_examples
from offramp._compiler.importer.state.snapshot import Slot, Snapshot
from offramp._compiler.importer.substitute import resized
from offramp._compiler.importer.trees import reveal_enums, varies
from offramp._errors import OfframpError
from offramp._ir.dims import Sym, evaluate
from offramp._ir.values import Value
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import storage_of

Sizes = Mapping[str, int]
# Changes to the layout of the module's inputs, by position.
Relayout = Mapping[int, Callable[[torch.Tensor], torch.Tensor]]
# Gives the module its args and kwargs with the keys in another order.
Reorder = Callable[[Any, Any], Any] | None

# The scales of random data; None stands for the example's own. Large and small numbers of both
# signs show a clamp or an epsilon that only one branch has.
_SCALES = (1.0, 0.0, 30.0, 1e8, -1e8, -1e-4, float("nan"))
_INTEGER_SCALES = _SCALES[:2]
_TOLERANCE, _LOOSE_TOLERANCE = 1e-4, 2e-2


@dataclass
class Comparison:
    """Compares a module with its graph, and leaves the module as it was."""

    module: torch.nn.Module
    exported: ExportedProgram
    model: Model

    def __post_init__(self) -> None:
        self._examples = flat_examples(self.exported)
        self._state = (self.model.examples or [])[sum(map(varies, self.model.arguments)) :]
        floats = any(isinstance(x, torch.Tensor) and _is_real(x) for x in self._examples)
        self._scales = _SCALES if floats else _INTEGER_SCALES
        self._controls: dict[float | None, bool | None] = {}
        self._tried = [dict(self.model.sizes)]

    def agree_around(self, sizes: Sizes, small: frozenset[str]) -> bool:
        """Compare at `sizes`, then on random data with the axes not in `small` made short."""
        short = {
            n: size if n in small else 5 if size > 5 else size + 1 for n, size in sizes.items()
        }
        short = short if admits(self.model.signature, short) else dict(sizes)
        return self.agree([(sizes, None), *((short, scale) for scale in self._scales)], {})

    def differs(self) -> bool:
        """Whether results differ at the example's sizes, on any data that the module accepts."""
        scales = (scale for scale in (None, *self._scales) if scale == scale)
        return any(self._outcome(self.model.sizes, s, {}, may_refuse=True) is False for s in scales)

    def agree(
        self, trials: list[tuple[Sizes, float | None]], relayout: Relayout, reorder: Reorder = None
    ) -> bool:
        """Whether some trial gives equal results, and none differs unless its control does too."""
        shown = False
        for sizes, scale in trials:
            outcome = self._outcome(sizes, scale, relayout, reorder)
            if outcome is False and self._control_agrees(scale):
                return False
            shown |= bool(outcome)
        return shown

    def _control_agrees(self, scale: float | None) -> bool:
        """Whether the two agree on such data at the example's sizes."""
        if scale not in self._controls:
            self._controls[scale] = self._outcome(self.model.sizes, scale, {})
        return bool(self._controls[scale])

    def _outcome(
        self,
        sizes: Sizes,
        scale: float | None,
        relayout: Relayout,
        reorder: Reorder = None,
        may_refuse: bool = False,
    ) -> bool | None:
        """Whether results and changed inputs are equal.

        None if both sides refuse the data, or if the module does and it `may_refuse`.
        """
        model, generator = self.model, torch.Generator().manual_seed(0)
        flat = [
            _input(item, example, sizes, scale, generator)
            for item, example in zip(model.arguments, self._examples, strict=True)
        ]
        slots = [slot for slot, item in enumerate(model.arguments) if varies(item)]
        inputs = [flat[slot] for slot in slots]
        for position, slot in enumerate(slots):
            if isinstance(flat[slot], torch.Tensor):
                flat[slot] = flat[slot].clone()
            if position in relayout:
                flat[slot] = relayout[position](flat[slot])

        matmuls = SharedMatmuls(self._weights)
        with _as_exported(), matmuls if self._weights else nullcontext():
            is_new = bool(relayout or reorder or may_refuse) or sizes not in self._tried
            expected = self._run_module(flat, slots, is_new, reorder)
            self._tried.append(dict(sizes))
            matmuls.recording = False
            actual = self._run_graph(inputs, sizes)
        if expected is None or actual is None:
            return None if expected is None and (may_refuse or actual is None) else False
        tolerance = _LOOSE_TOLERANCE if abs(scale or 0) > 100 else _TOLERANCE
        return len(actual) == len(expected) and all(
            map(_equal, actual, expected, itertools.repeat(tolerance))
        )

    def _run_graph(self, inputs: list[Any], sizes: Sizes) -> list[Any] | None:
        """The results, then the inputs and the state after the call. None if an op fails."""
        model = self.model
        try:
            outputs = iter(reference.evaluate(model.graph, [*inputs, *self._state], sizes))
        except (OfframpError, ZeroDivisionError):
            return None
        results = reveal_enums([next(outputs) if varies(item) else item for item in model.results])
        changed = {position: next(outputs) for position in model.signature.mutated}
        return [*results, *(changed.get(i, x) for i, x in enumerate(inputs)), *outputs]

    def _run_module(
        self, flat: list[Any], slots: list[int], is_new: bool, reorder: Reorder
    ) -> list[Any] | None:
        """Like `_run_graph`. The list is longer if the call writes a tensor that is not state.

        A call that `is_new` may take a branch that writes to other parameters than any before.
        """
        args, kwargs = pytree.tree_unflatten(reveal_enums(flat), self.exported.call_spec.in_spec)
        args, kwargs = reorder(args, kwargs) if reorder else (args, kwargs)
        snapshot, held, copies = self._before

        def save(storage: int | None) -> None:
            for slot, (_, memory) in held.items():
                if slot not in copies and storage_of(memory) == storage:
                    copies[slot] = memory.clone()

        watch = BeforeWrites(save) if is_new and len(copies) < len(held) else nullcontext()
        try:
            with torch.random.fork_rng(devices=[]), watch:
                results = self.module(*args, **kwargs)
        except Exception:  # The user's code may reject these inputs with any error.
            return None
        else:
            changed = {
                memory.data_ptr(): now
                for slot, (tensor, memory) in held.items()
                for now in [slot.get()]
                if slot in copies or now is not tensor or now.data_ptr() != memory.data_ptr()
                if not _equal(now, copies.get(slot, memory), 0)
            }
            state = [*(changed.pop(x.data_ptr(), x) for x in self._state), *changed.values()]
            seen = [*pytree.tree_leaves(results), *(flat[slot] for slot in slots), *state]
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in seen]
        finally:
            for slot, (tensor, memory) in held.items():
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory
                if slot in copies and not _equal(memory, copies[slot], 0):
                    memory.copy_(copies[slot])
            snapshot.restore()

    @functools.cached_property
    def _weights(self) -> set[int]:
        return large_weights(self.model)

    @functools.cached_property
    def _before(self) -> tuple[Snapshot, dict[Slot, tuple[Any, Any]], dict[Slot, torch.Tensor]]:
        """The module's Python state, its tensors with their memory, and copies of its buffers."""
        snapshot = Snapshot(self.module)
        buffers = set(map(id, self.module.buffers()))
        parameters = set(map(id, self.module.parameters()))
        state = {x.data_ptr() for x in self._state}
        held = {
            slot: (x, x.data)
            for slot, x in snapshot.tensors.items()
            if type(x) in (torch.Tensor, torch.nn.Parameter)
            and x.layout is torch.strided
            and (id(x) in buffers or id(x) in parameters or x.data_ptr() in state)
        }
        # Eager control flow cannot run under `BeforeWrites`, so then everything is copied.
        everything = any(node.bodies for node in self.model.graph.nodes)
        copies = {
            slot: x.detach().clone()
            for slot, (x, _) in held.items()
            if everything or id(x) in buffers or x.data_ptr() in state
        }
        return snapshot, held, copies


@contextmanager
def _as_exported() -> Iterator[None]:
    """Run PyTorch with the settings that export traces under."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    # The attention fast path fills padded positions differently.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _is_real(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _input(
    item: Any, example: Any, sizes: Sizes, scale: float | None, generator: torch.Generator
) -> Any:
    """One flat argument at these sizes, with its axes in memory as the example has them."""
    if not isinstance(item, Value):
        return evaluate(item, sizes) if isinstance(item, Sym) else example
    shape = evaluate(item.shape, sizes)
    x = example.detach()
    if scale is None or not x.numel():
        return resized(x, shape)
    if _is_real(x):
        x = torch.randn(shape, generator=generator) * scale
    else:
        # Indices stay within the example's range, and a mask of ones gets zeros.
        low, high = min(int(x.long().min()), 0), max(int(x.long().max()), 1)
        x = torch.randint(low, min(high, 2**62) + 1, shape, generator=generator) * (scale > 0)
    return torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype).copy_(x)


def _equal(actual: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return type(actual) is type(expected) and bool(actual == expected or actual != actual)
    if actual.dtype != expected.dtype:
        return False
    if actual.is_floating_point() and actual.element_size() < 4:
        actual, expected = actual.float(), expected.float()
        tolerance = tolerance and _LOOSE_TOLERANCE
    if torch.equal(actual, expected):
        return True
    return relative_error(actual.numpy(force=True), expected.numpy(force=True)) <= tolerance
