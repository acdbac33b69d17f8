"""From PyTorch's descriptions of nested arguments and results to ours."""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from offramp._errors import OfframpError
from offramp._ir.dims import Sym
from offramp._ir.executable import Tree
from offramp._ir.values import Value
from offramp._runtime.classes import ORDERED_DICT, SIZE


def varies(item: Any) -> bool:
    """Whether an argument or a result is a leaf of its tree, and not a literal."""
    return isinstance(item, Value | Sym)


def tree_of(spec: Any, items: Iterator[Any]) -> Tree:
    """`items` gives what stands at each of the spec's leaves."""
    if spec.is_leaf():
        item = next(items)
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
        return Tree("dict", children, keys, ORDERED_DICT if kind is OrderedDict else "")
    if isinstance(context, type) and hasattr(context, "_fields"):
        return Tree("namedtuple", children, tuple(context._fields), context.__name__)
    if kind.__module__ == "torch.return_types":
        return Tree("namedtuple", children, tuple(kind.__match_args__), kind.__name__)
    try:
        saved_context = json.dumps(context)
    except TypeError:
        saved_context = None
    fields = _field_names(context, len(children))
    return Tree("object", children, fields, _registered_name(kind), saved_context)


def _field_names(context: Any, count: int) -> tuple[str | int, ...]:
    """A `ModelOutput`'s context is its field names, and a dataclass's begins with them."""
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]
    named = isinstance(context, list | tuple) and all(isinstance(name, str) for name in context)
    return tuple(context if named and len(context) == count else range(count))


def _registered_name(kind: Any) -> str:
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    if registered and registered.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return str(registered.serialized_type_name)
    return f"{kind.__module__}.{kind.__qualname__}"
