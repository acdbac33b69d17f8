"""Finds the sizes and strides at which a module's Python code gives other results than its export.

Many models branch on a size of 1 and compute the same on both sides. So where a recorded decision
would go the other way, the module and the imported graph are both run and compared.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler import reference
from offramp._compiler.compare import relative_error
from offramp._compiler.importer.aliasing import layout_of
from offramp._compiler.importer.guards import sizes_assumed_not_one
from offramp._compiler.importer.model import Model, flat_examples
from offramp._compiler.importer.observe import Observed
from offramp._compiler.importer.small_sizes import Corner, admits, corners, refusing, sizes_at
from offramp._compiler.importer.state.snapshot import Slot, Snapshot
from offramp._compiler.importer.trees import reveal_enums, varies
from offramp._ir.dims import Dim, Sym, evaluate, symbols
from offramp._ir.executable import LAYOUT_KINDS, Signature
from offramp._ir.values import Value
from offramp._torch_internals import pytree

Sizes = Mapping[str, int]
Arrange = Callable[[int, torch.Tensor], torch.Tensor]

# The scales of made-up data; None stands for the example's own. Large and small numbers of both
# signs show a clamp or an epsilon that only one branch has.
_SCALES = (1.0, 0.0, 30.0, 1e8, -1e8, -1e-4, float("nan"))
_INTEGER_SCALES = _SCALES[:2]
_TOLERANCE, _LOOSE_TOLERANCE = 1e-4, 2e-2
_MOST_SEARCHED = 4096


def refuse_other_branches(
    module: torch.nn.Module, exported: ExportedProgram, model: Model, observed: Observed
) -> None:
    """Fill in `model.branches`, and have the signature refuse the calls that take them."""
    if not observed.decisions and not observed.layout_read:
        return
    comparison = _Comparison(module, exported, model)
    problems = dict(_branches(comparison, observed))
    model.branches = {corner: problem for corner, problem in problems.items() if problem}
    model.signature = refusing(model.signature, problems)
    if observed.layout_read:
        model.signature = _refuse_layouts(comparison, observed.layout_read)


def _branches(comparison: "_Comparison", observed: Observed) -> Iterator[tuple[Corner, str | None]]:
    """Each corner that calls may reach, and what goes wrong there, if anything does."""
    model = comparison.model
    traced = {key: d.outcome(model.sizes) for key, d in observed.decisions.items()}
    decisions = {key: observed.decisions[key] for key in traced if traced[key] is not None}
    points = [(corner, sizes_at(corner, model.sizes)) for corner in corners(model.sizes)]
    points += _derived_ones(sizes_assumed_not_one(comparison.exported), model)
    for corner, sizes in points:
        if not admits(model.signature, sizes):
            continue
        flipped = next((d for key, d in decisions.items() if d.outcome(sizes) != traced[key]), None)
        if flipped is None or comparison.agree_around(sizes, symbols(size for size, _ in corner)):
            yield corner, None
        else:
            yield (
                corner,
                f"the model's Python code ({flipped.place}) takes another branch at this size "
                "than export traced. Lower the model separately for this size, or use torch.cond",
            )


def _derived_ones(derived: list[Dim], model: Model) -> Iterator[tuple[Corner, dict[str, int]]]:
    """For a size such as `n // 4`, sizes of 2 or more at which it is 1."""
    for size in derived:
        names = symbols([size])
        if names and names <= model.sizes.keys():
            for value in range(2, min(max(model.sizes[name] for name in names), _MOST_SEARCHED)):
                sizes = model.sizes | {name: min(value, model.sizes[name]) for name in names}
                if admits(model.signature, sizes) and evaluate(size, sizes) == 1:
                    yield frozenset({(size, 1)}), sizes
                    break


def _refuse_layouts(comparison: "_Comparison", place: str) -> Signature:
    """Require the example's layout of each input whose strides or offset change the results."""
    model, exported = comparison.model, comparison.exported
    reason = f"the model's Python code ({place}) reads strides, and its results depend on them"
    user = exported.graph.find_nodes(op="placeholder")[-len(model.arguments) :]
    fakes = [n.meta["val"] for n, item in zip(user, model.arguments, strict=False) if varies(item)]
    layouts = {layout.position: layout for layout in model.signature.layouts}
    for position, fake in enumerate(fakes):
        for kind, change in _LAYOUT_CHANGES if isinstance(fake, torch.Tensor) and fake.ndim else ():

            def arrange(at: int, x: torch.Tensor, own: int = position, f: Any = change) -> Any:
                return f(x) if at == own else x

            if not comparison.agree([(model.sizes, None), (model.sizes, 1.0)], arrange):
                known = LAYOUT_KINDS.index(layouts[position].kind) if position in layouts else 0
                level = max(known, LAYOUT_KINDS.index(kind))
                layouts[position] = layout_of(position, fake, level, reason, model.sizes)
                break
    return replace(model.signature, layouts=tuple(layouts.values()))


def _in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def _shifted(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def _with_gaps(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(2 * x.numel()).as_strided(x.shape, [2 * s for s in x.stride()]).copy_(x)


_LAYOUT_CHANGES: tuple[tuple[str, Callable[[torch.Tensor], torch.Tensor]], ...] = (
    ("offset", _shifted),
    ("strides", _with_gaps),
    ("strides", torch.Tensor.contiguous),
    ("strides", lambda x: _in_order(x, [*range(x.ndim)][::-1])),
    ("strides", lambda x: _in_order(x, [0, *range(2, x.ndim), 1][: x.ndim])),
    ("strides", lambda x: _in_order(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2][: x.ndim])),
)


def _as_it_is(position: int, x: torch.Tensor) -> torch.Tensor:
    return x


@dataclass
class _Comparison:
    module: torch.nn.Module
    exported: ExportedProgram
    model: Model

    def __post_init__(self) -> None:
        self._examples = flat_examples(self.exported)
        self._state = (self.model.examples or [])[sum(map(varies, self.model.arguments)) :]
        floats = any(isinstance(x, torch.Tensor) and _is_real(x) for x in self._examples)
        self._scales = _SCALES if floats else _INTEGER_SCALES
        self._controls: dict[float | None, bool | None] = {}

    def agree_around(self, sizes: Sizes, small: frozenset[str]) -> bool:
        """Made-up data gets short other axes. That is quick, and tries a second value of those."""
        short = {
            n: size if n in small else 5 if size > 5 else size + 1 for n, size in sizes.items()
        }
        short = short if admits(self.model.signature, short) else dict(sizes)
        return self.agree([(sizes, None), *((short, scale) for scale in self._scales)])

    def agree(self, trials: list[tuple[Sizes, float | None]], arrange: Arrange = _as_it_is) -> bool:
        """Whether some comparison shows equal results, and no fair one shows different ones."""
        shown = False
        for sizes, scale in trials:
            outcome = self._outcome(sizes, scale, arrange)
            if outcome is False and self._fair(scale):
                return False
            shown |= bool(outcome)
        return shown

    def _fair(self, scale: float | None) -> bool:
        """Whether the two agree on such data at the example's sizes."""
        if scale not in self._controls:
            self._controls[scale] = self._outcome(self.model.sizes, scale, _as_it_is)
        return bool(self._controls[scale])

    def _outcome(self, sizes: Sizes, scale: float | None, arrange: Arrange) -> bool | None:
        """Whether results and changed inputs are equal. None if both sides refuse the data."""
        model, generator = self.model, torch.Generator().manual_seed(0)
        flat = [
            _input(item, example, sizes, scale, generator)
            for item, example in zip(model.arguments, self._examples, strict=True)
        ]
        slots = [slot for slot, item in enumerate(model.arguments) if varies(item)]
        inputs = [flat[slot] for slot in slots]
        for position, slot in enumerate(slots):
            if isinstance(flat[slot], torch.Tensor):
                flat[slot] = arrange(position, flat[slot].clone())

        def program() -> list[Any]:
            outputs = iter(reference.evaluate(model.graph, [*inputs, *self._state], sizes))
            results = [next(outputs) if varies(item) else item for item in model.results]
            results = reveal_enums(results)
            changed = {position: next(outputs) for position in model.signature.mutated}
            after = [changed.get(position, x) for position, x in enumerate(inputs)]
            return [*results, *after, *outputs]

        def eager() -> list[Any]:
            args, kwargs = pytree.tree_unflatten(
                reveal_enums(flat), self.exported.call_spec.in_spec
            )
            with self._restoring() as state_after:
                results = pytree.tree_leaves(self.module(*args, **kwargs))
                seen = [*results, *(flat[slot] for slot in slots), *state_after()]
                return [x.clone() if isinstance(x, torch.Tensor) else x for x in seen]

        expected, actual = _attempt(eager), _attempt(program)
        if expected is None or actual is None:
            return None if expected is actual else False
        tolerance = _LOOSE_TOLERANCE if abs(scale or 0) > 100 else _TOLERANCE
        return len(actual) == len(expected) and all(
            map(_equal, actual, expected, itertools.repeat(tolerance))
        )

    @functools.cached_property
    def _before(self) -> tuple[Snapshot, Mapping[Slot, tuple[torch.Tensor, ...]]]:
        """The module's Python state, and each buffer with its memory and a copy of that."""
        snapshot = Snapshot(self.module)
        buffers = set(map(id, self.module.buffers()))
        state = {x.data_ptr(): x for x in self._state}
        saved = {
            slot: (x, x.data, x.clone())
            for slot, x in snapshot.tensors.items()
            if type(x) in (torch.Tensor, torch.nn.Parameter)
            and x.layout is torch.strided
            and (id(x) in buffers or x.data_ptr() in state)
        }
        return snapshot, saved

    @contextmanager
    def _restoring(self) -> Iterator[Callable[[], list[torch.Tensor]]]:
        """Undo a call of the module. Yields a function that gives the state after the call.

        That list is longer than the graph's state if the call changed any other buffer.
        """
        snapshot, saved = self._before

        def state_after() -> list[torch.Tensor]:
            changed = {
                memory.data_ptr(): slot.get()
                for slot, (_, memory, before) in saved.items()
                if not _equal(slot.get(), before, 0)
            }
            return [*(changed.pop(x.data_ptr(), x) for x in self._state), *changed.values()]

        try:
            yield state_after
        finally:
            for tensor, memory, before in saved.values():
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory
                if not _equal(memory, before, 0):
                    memory.copy_(before)
            snapshot.restore()


def _attempt(run: Callable[[], list[Any]]) -> list[Any] | None:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        # Export does not take it, and it fills padded positions differently.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return run()
        except Exception:
            return None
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
        for axis, size in enumerate(shape):
            x = x.index_select(axis, torch.arange(size) % max(x.shape[axis], 1))
    elif _is_real(x):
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
