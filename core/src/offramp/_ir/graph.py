"""The imported model: valid ATen calls in a topological order, without mutation or strides."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from offramp._ir.values import Value


@dataclass(frozen=True)
class Named:
    """An argument that is one of PyTorch's named objects, such as `Named("dtype", "float16")`.

    `kind` is "dtype", "device", "layout", "memory_format" or "op", and `name` is PyTorch's, without
    the leading "torch.".
    """

    kind: str
    name: str


@dataclass(frozen=True)
class Origin:
    """Where a node stands in the user's model. The nodes of a decomposition share one."""

    name: str
    # The op as exported, before it was made out-of-place or given its plainest spelling.
    op: str = ""
    module: str = ""
    source: str = ""
    # The class names of the enclosing modules, for `exclude_modules`.
    classes: tuple[str, ...] = ()


@dataclass(eq=False)
class Node:
    """One call. `op` is like "aten.add.Tensor", "python.mul" (on numbers) or "control.cond".

    `args` holds every argument of the schema by name, in its order. Each is a Value, a Sym, a
    Named, a number, a string, None, or a tuple of those. A result that nothing reads is None.
    """

    op: str
    args: dict[str, Any]
    outputs: tuple[Value | None, ...]
    origin: Origin
    # The arguments that are at their schema's default.
    defaults: frozenset[str] = frozenset()
    # Random or effectful: it is never folded, merged, dropped or reordered among its kind.
    ordered: bool = False
    bodies: tuple[Graph, ...] = ()
    # The nodes that were folded into this one.
    absorbed: tuple[Origin, ...] = ()
    # For a quantized group: the nodes that compute it. Its own `args` then only list its operands.
    members: tuple[Node, ...] = ()

    def values(self) -> Iterator[Value]:
        """Every tensor operand, constants and repeats included."""
        return values_in(tuple(self.args.values()))

    def operands(self) -> list[Value]:
        """The distinct operands that are computed at run time."""
        return [value for value in dict.fromkeys(self.values()) if not value.is_constant]

    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]


@dataclass(eq=False)
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def drop_dead_nodes(graph: Graph) -> None:
    """Remove the nodes that nothing needs, and set the results that nothing reads to None."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.ordered or not needed.isdisjoint(node.outputs):
            if not node.bodies:
                node.outputs = tuple(value if value in needed else None for value in node.outputs)
            needed.update(node.values())
            kept.append(node)
    graph.nodes = kept[::-1]


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def values_in(argument: Any) -> Iterator[Value]:
    return (leaf for leaf in leaves(argument) if isinstance(leaf, Value))


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return tuple(map_leaves(function, item) for item in argument)
    return function(argument)


def replace_values(args: Mapping[str, Any], replacements: Mapping[Value, Value]) -> dict[str, Any]:
    def replace(leaf: Any) -> Any:
        return replacements.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    return {name: map_leaves(replace, argument) for name, argument in args.items()}


def call_key(node: Node, of_value: Callable[[Value], Hashable] = lambda value: value) -> Hashable:
    """Equal for two nodes that compute the same. Numbers go by text: 1, 1.0 and True differ."""

    def key(leaf: Any) -> Hashable:
        return of_value(leaf) if isinstance(leaf, Value) else repr(leaf)

    return node.op, tuple(node.args), map_leaves(key, tuple(node.args.values()))
