"""Compares a module with its graph where the trace may not stand for every eager call.

That is where its code asks whether it is being exported, or can see the order of its keywords.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from offramp._compiler.importer.assumptions.comparison import Comparison
from offramp._compiler.importer.trees import unpacked_dicts
from offramp._errors import OfframpError
from offramp._ir.executable import Tree
from offramp._runtime.classes import ORDERED_DICT
from offramp._torch_internals import pytree

_Keys = tuple[Any, ...]


def require_same_as_eager(comparison: Comparison, place: str) -> None:
    if comparison.differs():
        raise OfframpError(
            f"the model's Python code ({place}) asks whether it is being exported or compiled, and "
            "its export gives other results than an eager call. Make both branches compute the "
            "same. If you want the exported branch, lower torch.export.export(model, args)"
        )


def with_keyword_order(comparison: Comparison) -> Tree:
    """The model's arguments. Those that reach a `**kwargs` keep their order, if it matters."""
    spec, arguments = comparison.exported.call_spec.in_spec, comparison.model.signature.arguments
    keywords, unpacked = tuple(spec.child(1).context), set(unpacked_dicts(spec))
    named = inspect.signature(comparison.module.forward).parameters
    extra = tuple(key for key in keywords if key not in named)
    longest = max(map(len, (extra, *unpacked)))

    def reordered(change: Callable[[_Keys], _Keys], args: Any, kwargs: Any) -> Any:
        def is_unpacked(item: Any) -> bool:
            return type(item) is dict and tuple(item) in unpacked

        def visit(item: Any) -> Any:
            return {key: item[key] for key in change(tuple(item))} if is_unpacked(item) else item

        order = *(key for key in keywords if key in named), *change(extra)
        given = args, [kwargs[key] for key in order]
        args, values = pytree.tree_map(visit, given, is_leaf=is_unpacked)
        return args, dict(zip(order, values, strict=True))

    # Reversing swaps every pair. Rotating also moves the middle key.
    changes = [lambda keys: keys[::-1], lambda keys: keys[1:] + keys[:1]][: max(longest - 1, 0)]
    trial = comparison.model.sizes, 1.0
    if all(comparison.agree([trial], {}, functools.partial(reordered, f)) for f in changes):
        return arguments
    return replace(_ordered(arguments, unpacked), name=ORDERED_DICT if len(extra) > 1 else "")


def _ordered(tree: Tree, dicts: Collection[_Keys]) -> Tree:
    name = ORDERED_DICT if tree.kind == "dict" and tree.keys in dicts else tree.name
    return replace(tree, children=tuple(_ordered(x, dicts) for x in tree.children), name=name)
