"""Finds the sizes and strides at which a module's Python code gives other results than its export.

Many models branch on a size of 1 and compute the same on both sides. So where a recorded decision
would go the other way, the module and the imported graph are both run and compared.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from offramp._compiler.importer.assumptions.aliasing import layout_of
from offramp._compiler.importer.assumptions.comparison import Comparison
from offramp._compiler.importer.assumptions.guards import sizes_assumed_not_one
from offramp._compiler.importer.assumptions.observe import Observed
from offramp._compiler.importer.assumptions.small_sizes import (
    Corner,
    admits,
    corners,
    refusing,
    sizes_at,
)
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.trees import varies
from offramp._ir.dims import Dim, evaluate, symbols
from offramp._ir.executable import LAYOUT_KINDS, Signature

_MAX_SEARCHED = 4096


def refuse_other_branches(comparison: Comparison, observed: Observed) -> None:
    """Fill in `model.branches`, and have the signature refuse the calls that take them."""
    if not observed.decisions and not observed.layout_read:
        return
    model = comparison.model
    outcomes = list(_branches(comparison, observed))
    problems = {corner: problem for corner, _, problem in outcomes}
    model.branches = [
        sizes for _, sizes, problem in outcomes if problem and 0 not in sizes.values()
    ]
    model.signature = refusing(model.signature, problems)
    if observed.layout_read:
        model.signature = _refuse_layouts(comparison, observed.layout_read)


def _branches(
    comparison: Comparison, observed: Observed
) -> Iterator[tuple[Corner, dict[str, int], str | None]]:
    """Each corner that the signature admits, with its sizes and its error message or None."""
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
            yield corner, sizes, None
        else:
            yield (
                corner,
                sizes,
                f"the model's Python code ({flipped.place}) takes another branch at this size "
                "than export traced. Lower the model separately for this size, or use torch.cond",
            )


def _derived_ones(derived: list[Dim], model: Model) -> Iterator[tuple[Corner, dict[str, int]]]:
    """For a size such as `n // 4`, sizes of 2 or more at which it is 1."""
    for size in derived:
        names = symbols([size])
        if names and names <= model.sizes.keys():
            for value in range(2, min(max(model.sizes[name] for name in names), _MAX_SEARCHED)):
                sizes = model.sizes | {name: min(value, model.sizes[name]) for name in names}
                if admits(model.signature, sizes) and evaluate(size, sizes) == 1:
                    yield frozenset({(size, 1)}), sizes
                    break


def _refuse_layouts(comparison: Comparison, place: str) -> Signature:
    """Require the example's layout of each input whose strides or offset change the results."""
    model, exported = comparison.model, comparison.exported
    reason = f"the model's Python code ({place}) reads strides, and its results depend on them"
    user = exported.graph.find_nodes(op="placeholder")[-len(model.arguments) :]
    fakes = [n.meta["val"] for n, item in zip(user, model.arguments, strict=False) if varies(item)]
    layouts = {layout.position: layout for layout in model.signature.layouts}
    for position, fake in enumerate(fakes):
        for kind, change in _LAYOUT_CHANGES if isinstance(fake, torch.Tensor) and fake.ndim else ():
            if not comparison.agree([(model.sizes, None), (model.sizes, 1.0)], {position: change}):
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
