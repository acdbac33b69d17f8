"""Arguments and results that are instances of the model's own classes.

Nothing is imported because a file names it. A class is used only if it is imported already.
Otherwise the result is a stand-in with the same fields.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any

from offramp._ir.executable import Tree
from offramp._ir.graph import Named
from offramp._runtime import fixed

# The names that the tree of a tuple and that of a dict may carry.
SIZE = "torch.Size"
ORDERED_DICT = "collections.OrderedDict"

# The non-JSON pytree contexts of results that this process has lowered, by digest.
CONTEXTS: dict[str, Any] = {}


class Record(dict[Any, Any]):
    """Stands in for a class such as `ModelOutput`. Read a field by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def literal(item: Any) -> Any:
    """A literal result. One of PyTorch's named objects is its name, unless torch is imported."""
    if not isinstance(item, Named):
        return item
    torch = sys.modules.get("torch")
    found = vars(torch).get(item.name) if torch else None
    return found if type(found).__name__ == item.kind else item.name


def plain_tuple(tree: Tree, children: Sequence[Any]) -> Any:
    """A shape is a `torch.Size` if torch is imported."""
    torch = sys.modules.get("torch")
    is_size = tree.name == SIZE and all(isinstance(child, int) for child in children)
    return torch.Size(children) if torch and is_size else tuple(children)


def mapping(tree: Tree, children: Sequence[Any]) -> Any:
    kind = collections.OrderedDict if tree.name == ORDERED_DICT else dict
    return kind(zip(tree.keys, children, strict=True))


def named_tuple(tree: Tree, children: Sequence[Any]) -> Any:
    return _named_tuple_maker(tree.name, tree.keys)(children)


@functools.lru_cache(maxsize=256)
def _named_tuple_maker(name: str, keys: tuple[str, ...]) -> Callable[[Sequence[Any]], Any]:
    known: list[Any] = [
        found
        for found in tuple.__subclasses__()
        if found.__name__ == name and getattr(found, "__match_args__", None) == keys
    ]
    if len(known) == 1 and known[0].__module__ == "torch.return_types":
        return functools.partial(known[0])
    if len(known) == 1 and hasattr(known[0], "_fields"):
        return functools.partial(tuple.__new__, known[0])
    usable = all(word.isidentifier() and word.isascii() for word in (name, *keys))
    if not usable or keyword.iskeyword(name):
        return tuple
    return functools.partial(tuple.__new__, collections.namedtuple(name, keys, rename=True))


def _registered(name: str) -> Any:
    """The pytree registration of the class of that name, or None."""
    pytree = sys.modules.get("torch.utils._pytree")
    if pytree is None:
        return None
    if name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return pytree.SUPPORTED_NODES.get(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name])
    for kind, node in list(pytree.SUPPORTED_NODES.items()):
        if f"{kind.__module__}.{kind.__qualname__}" == name:
            return node
    return None


def instance(tree: Tree, children: list[Any]) -> Any:
    """The registered class if it can be built here, and otherwise a `Record`."""
    node, text = _registered(tree.name), tree.literal
    if node and text is not None and (text in CONTEXTS or not fixed.is_digest(text)):
        # This guards the user's class, which may have changed or may not take NumPy arrays.
        # PyTorch's context deserializer imports the modules that a file names, so use plain JSON.
        with contextlib.suppress(Exception):
            return node.unflatten_fn(
                children, CONTEXTS[text] if text in CONTEXTS else json.loads(text)
            )
    return Record(zip(tree.keys, children, strict=True))


def registered_name(kind: Any) -> str:
    pytree = sys.modules["torch.utils._pytree"]
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    if registered and registered.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return str(registered.serialized_type_name)
    return f"{kind.__module__}.{kind.__qualname__}"


def fields(tree: Tree, given: Any) -> tuple[Sequence[Any], bool] | None:
    """What an argument of the registered class holds, and whether it has the exported context."""
    pytree = sys.modules.get("torch.utils._pytree")
    node = pytree.SUPPORTED_NODES.get(type(given)) if pytree else None
    if not node or registered_name(node.type) != tree.name:
        return None
    children, context = node.flatten_fn(given)
    try:
        return list(children), tree.literal in (None, fixed.context_text(context))
    except TypeError:
        return list(children), tree.literal is None
