"""Identifies the enums and constants that an export baked in, by name or by content digest."""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from offramp._ir.executable import Tree

_DIGEST = "offramp.digest"
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))


def member_tree(member: enum.Enum) -> Tree:
    """A literal such as "Pooling.MAX", whose `name` holds the enum's module and the value."""
    kind = type(member)
    value = member.value if type(member.value) is int else digest(member.value)
    label = f"{kind.__name__}.{member.name or member.value}"
    return Tree("literal", name=f"{kind.__module__}:{value}", literal=label)


def is_member(tree: Tree, given: Any) -> bool:
    """The module may differ: a script that was `__main__` can be imported later."""
    if not isinstance(given, enum.Enum):
        return type(given) is str and given == tree.literal
    own = member_tree(given)
    same_value = own.name.partition(":")[2] == tree.name.partition(":")[2]
    return bool(own.literal == tree.literal) and same_value


def member_of(tree: Tree) -> Any:
    """The member if the process has its enum, and otherwise its name."""
    module, _, value = tree.name.partition(":")
    name = str(tree.literal).partition(".")[0]
    for kind in _subclasses(enum.Enum):
        if (kind.__module__, kind.__name__) == (module, name):
            members = list(kind.__members__.values())
            if issubclass(kind, enum.Flag) and value.isdecimal():
                members.append(kind(int(value)))
            for member in members:
                if is_member(tree, member):
                    return member
    return tree.literal


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in reversed(kind.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def context_text(context: Any) -> str:
    """A pytree context as JSON. One that JSON cannot hold is represented by its digest."""
    try:
        return json.dumps(context)
    except (TypeError, ValueError):
        return json.dumps({_DIGEST: digest(context)})


def is_digest(text: str) -> bool:
    return text.startswith(f'{{"{_DIGEST}"')


def digest(item: Any) -> str:
    """Equal for objects of equal types and contents. Raises `TypeError` if those are hidden."""
    return _sha256(_describe(item, ()).encode(errors="replace")).hex()[:32]


def _sha256(data: bytes) -> bytes:
    import hashlib  # It takes 3 ms to import, and few programs need it.

    return hashlib.sha256(data).digest()


def _describe(item: Any, within: tuple[int, ...]) -> str:
    kind = type(item)
    if kind in _SCALARS:
        return repr(item)
    if id(item) in within:
        return f"cycle {within.index(id(item))}"
    if isinstance(item, type | types.ModuleType):
        return getattr(item, "__qualname__", item.__name__)
    parts = [_describe(part, (*within, id(item))) for part in _parts(item)]
    unordered = isinstance(item, set | frozenset)
    return f"{kind.__qualname__}({', '.join(sorted(parts) if unordered else parts)})"


def _parts(item: Any) -> Any:
    if type(item) in (tuple, list) or isinstance(item, set | frozenset):
        return item
    if type(item) in (dict, types.MappingProxyType):
        return [part for pair in item.items() for part in pair]
    if isinstance(item, enum.Enum):
        return item.name, item.value
    if dataclasses.is_dataclass(item):
        fields = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        extra = getattr(item, "__dict__", {}).items()
        # An attribute that the class also has is a cached property: skip it.
        return fields, {k: v for k, v in extra if k not in fields and not hasattr(type(item), k)}
    if isinstance(item, types.FunctionType):
        if "<" not in item.__qualname__:
            return [item.__module__.replace("__main__", ""), item.__qualname__]
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return item.__code__, item.__defaults__, item.__kwdefaults__, cells
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_consts, item.co_names
    torch = sys.modules.get("torch")
    if torch and isinstance(item, torch.Tensor):
        flat = item.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
        return str(item.dtype), tuple(item.shape), flat.view(torch.uint8).numpy(force=True)
    if isinstance(item, np.ndarray):
        data = item.tolist() if item.dtype.hasobject else _sha256(item.tobytes())
        return item.dtype.str, item.shape, data
    # What pickle would store. Nothing is ever built from it.
    reduced = item.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
