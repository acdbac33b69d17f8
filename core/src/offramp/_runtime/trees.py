"""Flattens a call's nested arguments, and unflattens its results."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offramp._errors import InputError
from offramp._ir.executable import Signature, Tree
from offramp._ir.graph import Named
from offramp._runtime import classes, fixed


def plain_arity(signature: Signature) -> int:
    """How many positional arguments make a call that is flat already, or -1 if none does."""
    arguments = signature.arguments
    count = len(arguments.keys)
    flat = all(child.kind == "leaf" for child in arguments.children)
    return count if flat and arguments.keys == signature.positional[:count] else -1


def leaf_names(tree: Tree, root: str = "") -> Iterator[str]:
    """How the caller would write each leaf, such as `batch['pair'][0]`.

    `root` names a result that is a single tensor or a plain sequence.
    """

    def paths(tree: Tree, path: str) -> Iterator[str]:
        if tree.kind == "leaf":
            yield path
        for index, child in enumerate(tree.children):
            yield from paths(child, _path(tree, index, path))

    return paths(tree, "" if tree.keys else root)


def input_name(signature: Signature, position: int) -> str:
    """The name of a flat input, quoted."""
    return repr(next(itertools.islice(leaf_names(signature.arguments), position, None), "state"))


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of a call. Raises `InputError` unless it has the exported structure."""
    arguments = signature.arguments

    def mismatch(problem: str) -> InputError:
        takes = ", ".join(map(str, arguments.keys)) or "no arguments"
        return InputError(f"{problem}; the program takes ({takes})")

    if len(args) > len(signature.positional):
        raise mismatch(f"too many positional inputs: {len(args)}")
    given: dict[Any, Any] = dict(zip(signature.positional, args, strict=False))
    if repeated := kwargs.keys() & given.keys():
        raise mismatch(f"input {min(repeated)!r} is given twice")
    given.update(kwargs)
    if unknown := given.keys() - arguments.keys:
        raise mismatch(f"the model was exported without an input {min(unknown)!r}")
    if arguments.name == classes.ORDERED_DICT:
        order = [key for key in arguments.keys if key in kwargs and key not in signature.positional]
        if order != [key for key in kwargs if key in order]:
            raise mismatch(f"the model depends on the order of its keywords: pass them as {order}")
    leaves: list[Any] = []
    for key, child in zip(arguments.keys, arguments.children, strict=True):
        if key not in given and not (child.kind == "literal" and child.literal is None):
            raise mismatch(f"input {key!r} is missing")
        _collect(child, given.get(key), str(key), leaves)
    return leaves


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    if tree.kind == "literal":
        return fixed.member_of(tree) if tree.name else classes.literal(tree.literal)
    children = [unflatten(child, leaves) for child in tree.children]
    match tree.kind:
        case "tuple":
            return classes.plain_tuple(tree, children)
        case "list":
            return children
        case "dict":
            return classes.mapping(tree, children)
        case "namedtuple":
            return classes.named_tuple(tree, children)
    return classes.instance(tree, children)


def _path(tree: Tree, index: int, parent: str) -> str:
    key = tree.keys[index] if tree.keys else index
    if not parent:
        return str(key)[:80]
    return (
        f"{parent}[{reprlib.repr(key)}]"
        if tree.kind == "dict" or not tree.keys
        else f"{parent}.{str(key)[:80]}"
    )


def _collect(tree: Tree, given: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(given)
    elif tree.kind == "literal":
        if not (fixed.is_member(tree, given) if tree.name else _same_literal(given, tree.literal)):
            raise InputError(
                f"input {path!r} is {reprlib.repr(given)}, but the export fixed it at "
                f"{reprlib.repr(tree.literal)}. To vary it, export it as a tensor"
            )
    else:
        children = _children(tree, given, path)
        if children is None or len(children) != len(tree.children):
            holds = f"with {list(tree.keys)}" if tree.keys else f"of {len(tree.children)}"
            raise InputError(
                f"input {path!r} must be a {tree.name or tree.kind} {holds}, as it was in the "
                f"export, not {_outline(given)}"
            )
        for index, child in enumerate(tree.children):
            _collect(child, children[index], _path(tree, index, path), leaves)


def _same_literal(given: Any, exported: Any) -> bool:
    """2, 2.0 and True promote differently, so they differ. NaN equals itself."""
    if isinstance(exported, Named):
        return str(given).removeprefix("torch.") == exported.name
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(exported, float | complex):
        return type(given) is type(exported) and repr(given) == repr(exported)
    return (
        isinstance(given, type(exported))
        and isinstance(given, bool) == isinstance(exported, bool)
        and bool(given == exported)
    )


def _children(tree: Tree, given: Any, path: str) -> Sequence[Any] | None:
    """What `given` holds, in the tree's order; or None if it is another kind of thing."""
    if tree.kind == "object" and (found := classes.fields(tree, given)):
        fields, as_exported = found
        if as_exported:
            return fields
        raise InputError(
            f"input {path!r} must be a {tree.name} that differs from the exported one only in its "
            f"tensors, since the export fixed the rest, not {reprlib.repr(given)}. Pass what "
            "varies as a tensor, or lower the model for each value"
        )
    if isinstance(given, Mapping) and tree.kind in ("dict", "object"):
        if given.keys() != set(tree.keys):
            return None
        if tree.name == classes.ORDERED_DICT and tuple(given) != tree.keys:
            raise InputError(
                f"input {path!r} must have its keys in the exported order, {list(tree.keys)}, "
                "since the model may depend on it"
            )
        return [given[key] for key in tree.keys]
    if isinstance(given, tuple | list) and tree.kind not in ("dict", "object"):
        renamed = tree.keys and getattr(given, "_fields", tree.keys) != tree.keys
        return None if renamed else given
    return None


def _outline(given: Any) -> str:
    name = type(given).__name__
    if isinstance(given, Mapping):
        return f"a {name} with {reprlib.repr(list(given))}"
    return f"a {name} of {len(given)}" if isinstance(given, tuple | list) else f"a {name}"
