"""Imports a module or an exported program, with the checks that export itself leaves out."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from offramp._compiler.importer.assumptions.branches import refuse_other_branches
from offramp._compiler.importer.assumptions.observe import observing
from offramp._compiler.importer.assumptions.ranges import user_names
from offramp._compiler.importer.assumptions.small_sizes import admits
from offramp._compiler.importer.export import (
    export,
    own_tensor,
    positional_names,
    require_no_lost_data,
)
from offramp._compiler.importer.model import Model, import_program
from offramp._compiler.importer.substitute import resized, with_names
from offramp._errors import OfframpError
from offramp._ir.dims import Sym, evaluate, symbol
from offramp._ir.graph import Graph
from offramp._ir.values import Value
from offramp._torch_internals import pytree

_MAX_BRANCH_VARIANTS = 8


def import_model(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    constants: dict[Hashable, Value] | None = None,
    shared_state: Container[Hashable] = (),
) -> Model:
    """The keyword arguments are `import_program`'s."""
    if not isinstance(model, ExportedProgram):
        with observing() as observed:
            exported = export(model, args, kwargs, dynamic_shapes)
        imported = import_program(exported, positional_names(model), constants, shared_state)
        refuse_other_branches(model, exported, imported, observed)
    elif args is None and kwargs is None and dynamic_shapes is None:
        require_no_lost_data(exported := model)
        imported = import_program(exported, None, constants, shared_state)
    else:
        raise OfframpError(
            "an ExportedProgram already has its inputs and shapes: leave out args, kwargs and "
            "dynamic_shapes, or pass the module"
        )
    _inherit_modules(imported.graph)
    return with_names(imported, user_names(exported))


def import_with_branches(
    importer: Callable[..., Model],
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> list[Model]:
    """The model, and a variant for each size of 1 at which its Python code takes another branch."""
    general = importer(model, args, kwargs, dynamic_shapes)
    variants = [general]
    for sizes in general.branches if not general.signature.integers else ():
        if len(variants) <= _MAX_BRANCH_VARIANTS and not any(_takes(v, sizes) for v in variants):
            # If the model fails at that size, or does not export, the call stays an error.
            with contextlib.suppress(OfframpError):
                variants.append(_variant_at(sizes, general, importer, model, (args, kwargs)))
    return variants


def _takes(variant: Model, sizes: Mapping[str, int]) -> bool:
    return variant.fixed_sizes.items() <= sizes.items() and admits(variant.signature, sizes)


def _variant_at(
    sizes: Mapping[str, int], general: Model, importer: Callable[..., Model], model: Any, call: Any
) -> Model:
    """Export again with examples of these sizes. Export fixes the axes that have size 1."""
    leaves, structure = pytree.tree_flatten(pytree.tree_map(own_tensor, call))
    slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    shapes: Any = ShapesCollection()
    for slot, value in zip(slots, general.graph.inputs, strict=False):
        if value.is_dynamic:
            x = leaves[slot] = resized(leaves[slot], evaluate(value.shape, sizes))
            dynamic = (axis for axis, dim in enumerate(value.shape) if isinstance(dim, Sym))
            shapes[x] = {axis: Dim.AUTO for axis in dynamic if x.shape[axis] > 1}
    variant = importer(model, *pytree.tree_unflatten(leaves, structure), shapes)

    # It keeps the names and the ranges that the user gave its other sizes.
    ranges = {symbol(s.name): s for s in general.signature.symbols}
    own = {symbol(s.name) for s in variant.signature.symbols}
    inputs = zip(variant.graph.inputs[: len(slots)], general.graph.inputs, strict=False)
    axes = [pair for new, old in inputs for pair in zip(new.shape, old.shape, strict=True)]
    names = {str(old): str(new) for new, old in axes if new in own and old in ranges}
    variant = with_names(variant, {new: old for old, new in names.items()})
    symbols = tuple(
        dataclasses.replace(
            s,
            minimum=max(s.minimum, user.minimum),
            maximum=min((n for n in (s.maximum, user.maximum) if n is not None), default=None),
        )
        for s in variant.signature.symbols
        for user in [ranges.get(symbol(s.name), s)]
    )
    variant.signature = dataclasses.replace(variant.signature, symbols=symbols)
    variant.fixed_sizes = {name: size for name, size in sizes.items() if name not in names}
    return variant


def _inherit_modules(graph: Graph) -> None:
    """Export names no module inside control flow. Those nodes inherit the outer node's."""
    for outer in graph.walk():
        for node in (node for body in outer.bodies for node in body.nodes):
            if not node.origin.module:
                module, classes = outer.origin.module, outer.origin.classes + node.origin.classes
                node.origin = dataclasses.replace(node.origin, module=module, classes=classes)
