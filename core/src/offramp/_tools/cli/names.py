"""Names for the arrays in nested arguments and results, such as `pair.0` and `batch.mask`."""

from collections.abc import Iterator, Mapping
from typing import Any

from offramp._errors import OfframpError
from offramp._ir.executable import Tree
from offramp._ir.graph import Named


def leaf_names(tree: Tree, root: str = "") -> list[str]:
    """A name for each leaf, in order. `root` is the prefix if the top level has no keys."""
    names = leaf_paths(tree, root)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise OfframpError(f"two arrays would be named {repeated!r}; call this program from Python")
    return names


def leaf_paths(tree: Tree, root: str = "") -> list[str]:
    """As `leaf_names`, where two may be equal."""
    return list(_names(tree, "" if tree.keys else root))


def _names(tree: Tree, name: str) -> Iterator[str]:
    if tree.kind == "leaf":
        yield name
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _names(child, f"{name}.{key}" if name else str(key))


def nest(tree: Tree, leaves: Iterator[Any]) -> Any:
    """An argument of that structure. A program takes dicts and lists in place of any class."""
    if tree.kind == "leaf":
        return next(leaves)
    if tree.kind == "literal":
        return tree.literal.name if isinstance(tree.literal, Named) else tree.literal
    children = [nest(child, leaves) for child in tree.children]
    if tree.kind in ("dict", "object"):
        return dict(zip(tree.keys, children, strict=True))
    return children


def flat(tree: Tree, leaves: Iterator[Any]) -> Iterator[Any]:
    """The leaves, with the values that the export fixed in their places among them."""
    if tree.kind in ("leaf", "literal"):
        yield nest(tree, leaves)
    for child in tree.children:
        yield from flat(child, leaves)


def leaves_of(tree: Tree, result: Any) -> Iterator[Any]:
    """The leaves of a result of that structure."""
    if tree.kind == "leaf":
        yield result
    for position, child in enumerate(tree.children):
        if isinstance(result, Mapping):
            # A ModelOutput drops the fields that are None.
            yield from leaves_of(child, result.get(tree.keys[position]))
        elif isinstance(result, tuple | list):
            yield from leaves_of(child, result[position])
        else:
            yield from leaves_of(child, getattr(result, str(tree.keys[position])))
