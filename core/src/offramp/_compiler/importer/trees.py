"""Converts pytree specs of arguments and results to `Tree`s."""

import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from offramp._errors import OfframpError
from offramp._ir.dims import Sym
from offramp._ir.executable import Tree
from offramp._ir.values import Value
from offramp._runtime import fixed
from offramp._runtime.classes import CONTEXTS, ORDERED_DICT, SIZE, registered_name
from offramp._torch_internals import pytree
from offramp._torch_internals.importing import set_context

_T = TypeVar("_T")


def varies(item: Any) -> bool:
    """Whether an argument or a result is a leaf of its tree, and not a literal."""
    return isinstance(item, Value | Sym)


def tree_of(spec: Any, items: Iterator[Any]) -> Tree:
    """`items` gives the value, size or literal for each of the spec's leaves."""
    if spec.is_leaf():
        item = reveal_enums(next(items))
        if isinstance(item, enum.Enum):
            return _described(fixed.member_tree, item, type(item))
        return Tree("leaf") if varies(item) else Tree("literal", literal=item)
    children = tuple(tree_of(child, items) for child in spec.children())
    kind, context = spec.type, spec.context
    if kind in (tuple, list):
        return Tree(kind.__name__, children)
    if kind is torch.Size:
        return Tree("tuple", children, name=SIZE)
    if kind in (dict, OrderedDict, defaultdict):
        keys = tuple(context[1] if kind is defaultdict else context)
        if not all(type(key) in (str, int) for key in keys):
            raise OfframpError(f"the keys of a dict must be strings or ints, not {keys!r}")
        ordered = kind is OrderedDict or isinstance(context, _OrderedKeys)
        return Tree("dict", children, keys, ORDERED_DICT if ordered else "")
    if isinstance(context, type) and hasattr(context, "_fields"):
        return Tree("namedtuple", children, tuple(context._fields), context.__name__)
    if kind.__module__ == "torch.return_types":
        return Tree("namedtuple", children, tuple(kind.__match_args__), kind.__name__)
    saved_context = _described(fixed.context_text, context, kind)
    if fixed.is_digest(saved_context):
        CONTEXTS[saved_context] = context
    fields = _field_names(context, len(children))
    return Tree("object", children, fields, registered_name(kind), saved_context)


def _described(describe: Callable[[Any], _T], item: Any, kind: type) -> _T:
    try:
        return describe(item)
    except TypeError as error:
        raise OfframpError(
            f"the export fixes a {kind.__name__}, but a call could not be checked against it "
            f"({error}). Keep only data that can be pickled in it"
        ) from error


def _field_names(context: Any, count: int) -> tuple[str | int, ...]:
    """A `ModelOutput`'s context is its field names, and a dataclass's begins with them."""
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]
    named = isinstance(context, list | tuple) and all(isinstance(name, str) for name in context)
    return tuple(context if named and len(context) == count else range(count))


class _OrderedKeys(list[Any]):
    """The context of a dict whose order the model depends on."""


class _UnpackedKeys(list[Any]):
    """The context of a dict that the model passes on as `**keywords`."""


def fix_order(spec: Any, ordered: Mapping[tuple[Any, ...], bool]) -> None:
    """Mark each dict in `spec` whose keys are among `ordered`, as `Arguments` fills that."""
    if spec.type is dict and (keys := tuple(spec.context)) in ordered:
        set_context(spec, _OrderedKeys(keys) if ordered[keys] else _UnpackedKeys(keys))
    for child in spec.children():
        fix_order(child, ordered)


def unpacked_dicts(spec: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(spec.context, _UnpackedKeys):
        yield tuple(spec.context)
    for child in spec.children():
        yield from unpacked_dicts(child)


class _Member(str):
    """An enum's member as a string, which export can take and return."""

    member: enum.Enum


def _hidden(member: enum.Enum) -> _Member:
    text = _Member(member)
    text.member = member
    return text


def hide_enums(tree: Any) -> Any:
    return _mapped(enum.Enum, _hidden, tree)


def reveal_enums(tree: Any) -> Any:
    return _mapped(_Member, lambda text: text.member, tree)


def _mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    found = any(isinstance(leaf, kind) for leaf in pytree.tree_leaves(tree))
    return pytree.tree_map_only(kind, function, tree) if found else tree
