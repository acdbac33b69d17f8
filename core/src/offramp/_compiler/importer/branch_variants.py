"""Exports a module again at each size of 1 where its Python code takes another branch."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim, ShapesCollection

from offramp._compiler.importer.assumptions.small_sizes import admits
from offramp._compiler.importer.export import own_tensor
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import resized, substituted
from offramp._errors import OfframpError
from offramp._ir import dims
from offramp._ir.dims import Sym
from offramp._ir.values import Value
from offramp._torch_internals import pytree

_MAX_VARIANTS = 8


def import_with_branches(
    importer: Callable[..., Model],
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> list[Model]:
    """The model, and a variant for each size of 1 at which its Python code takes another branch."""
    general = importer(model, args, kwargs, dynamic_shapes)
    variants = [general]
    call = tuple(args or ()), dict(kwargs or {})
    for sizes in general.branches:
        if len(variants) <= _MAX_VARIANTS and not any(_takes(v, sizes) for v in variants):
            # If the model fails at that size, or does not export, the call stays an error.
            with contextlib.suppress(OfframpError):
                variant = importer(model, *_call_at(sizes, general, model, call))
                if variant.signature.arguments == general.signature.arguments:
                    variants.append(_in_terms_of(general, variant, sizes))
    return variants


def _takes(variant: Model, sizes: Mapping[str, int]) -> bool:
    return variant.fixed_sizes.items() <= sizes.items() and admits(variant.signature, sizes)


def _call_at(sizes: Mapping[str, int], general: Model, model: Any, call: Any) -> tuple[Any, ...]:
    """Example args, kwargs and dynamic shapes at these sizes. Export fixes the axes of size 1."""
    leaves, structure = pytree.tree_flatten(pytree.tree_map(own_tensor, call))
    shapes: Any = ShapesCollection()
    keys = list(leaves)  # `shapes` knows only tensors, so one stands for each dynamic int.
    for slot, item in enumerate(general.arguments):
        if isinstance(item, Sym):
            leaves[slot], keys[slot] = dims.evaluate(item, sizes), torch.empty(0)
            shapes[keys[slot]] = Dim.DYNAMIC
        elif isinstance(item, Value) and item.is_dynamic:
            x = leaves[slot] = keys[slot] = resized(leaves[slot], dims.evaluate(item.shape, sizes))
            dynamic = (axis for axis, dim in enumerate(item.shape) if isinstance(dim, Sym))
            shapes[x] = {axis: Dim.AUTO for axis in dynamic if x.shape[axis] > 1}
    dynamic_shapes = shapes.dynamic_shapes(model, *pytree.tree_unflatten(keys, structure))
    return *pytree.tree_unflatten(leaves, structure), dynamic_shapes


def _axes(model: Model) -> list[Any]:
    """Every size in the arguments of a call."""
    shapes = (item.shape if isinstance(item, Value) else [item] for item in model.arguments)
    return [size if isinstance(size, Sym | int) else None for shape in shapes for size in shape]


def _in_terms_of(general: Model, variant: Model, sizes: Mapping[str, int]) -> Model:
    """The variant with the names, ranges and relations that the user gave the other sizes."""
    pairs = list(zip(_axes(variant), _axes(general), strict=True))
    own = {dims.symbol(s.name): s for s in variant.signature.symbols}
    fixed = dims.symbols([old for new, old in pairs if isinstance(new, int)])
    at = {name: size for name, size in sizes.items() if name in fixed}
    replacements = {
        own[new].name: dims.replace_symbols(old, at) for new, old in reversed(pairs) if new in own
    }
    if len(replacements) < len(own):
        raise OfframpError("the variant has a size that is no axis of an input")
    limits: list[Any] = []
    for s in own.values():
        limits.append(dims.apply("<", s.minimum - 1, replacements[s.name]) if s.minimum else 1)
        limits.append(dims.apply("<", replacements[s.name], s.maximum + 1) if s.maximum else 1)
    variant, kept = substituted(variant, replacements), dims.symbols(list(replacements.values()))
    integers = tuple((p, str(replacements[name])) for p, name in variant.signature.integers)
    if not kept >= {name for _, name in integers}:
        raise OfframpError("the variant has fixed a dynamic int")
    signature = dataclasses.replace(
        variant.signature,
        symbols=tuple(s for s in general.signature.symbols if s.name in kept),
        guards=(*variant.signature.guards, *(g for g in limits if isinstance(g, Sym))),
        integers=integers,
    )
    remaining = {name: size for name, size in sizes.items() if name in kept}
    return dataclasses.replace(
        variant, signature=signature, sizes=remaining, fixed_sizes=at, branches=[]
    )
