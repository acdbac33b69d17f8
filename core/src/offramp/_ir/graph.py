"""The imported model: valid ATen calls in a topological order, without mutation or strides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from offramp._ir.dims import Sym
from offramp._ir.liveness import live_steps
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
    """Where a node comes from in the user's model. The nodes of a decomposition share one."""

    name: str
    # The op as exported, before it was made out-of-place or canonicalized.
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
    # For several nodes that are claimed as one: those nodes. `args` then only lists the operands.
    members: tuple[Node, ...] = ()

    def values(self) -> Iterator[Value]:
        """Every tensor operand, constants and repeats included."""
        return values_in(self.args.values())

    def operands(self) -> list[Value]:
        """The distinct operands that are computed at run time."""
        return [value for value in dict.fromkeys(self.values()) if not value.is_constant]

    def sizes(self) -> list[Sym]:
        """The dynamic sizes among the arguments."""
        return [leaf for leaf in leaves(tuple(self.args.values())) if isinstance(leaf, Sym)]

    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    def runtime_values(self) -> list[Value]:
        """The values that it reads or writes, except constants."""
        return self.operands() + self.results()


@dataclass(eq=False)
class Graph:
    """Nodes in topological order.

    `producers` and `users` are built on first use. Once a graph is complete, change it only with
    `rewrite` and `remove_dead_nodes`, which keep them current.
    """

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @cached_property
    def producers(self) -> dict[Value, Node]:
        """The node that computes each value. Inputs and constants have none."""
        return {value: node for node in self.nodes for value in node.results()}

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each computed value, once each. None stands for the caller."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.operands():
                users[value].append(node)
        for value in self.outputs:
            users[value].append(None)
        return users

    def only_user(self, value: Value) -> Node | None:
        """The node that reads `value`, if no other does and it is not an output."""
        users = self.users[value]
        return users[0] if len(users) == 1 else None

    def walk(self) -> Iterator[Node]:
        """Every node, those inside control flow included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def rewrite(self, rule: Rule) -> None:
        """Replace each node for which `rule` gives nodes, in control flow too, and drop dead code.

        The last new node writes the old node's results. It records in `absorbed` the nodes that it
        made needless, so that the plan still lists them. While the rule runs, `producers` has the
        replacements made so far, and `users` is as it was at the start.
        """
        nodes: list[Node] = []
        replaced: dict[Node, Node] = {}
        for node in self.nodes:
            for body in node.bodies:
                body.rewrite(rule)
            if new := rule(self, node):
                replaced[new[-1]] = node
                self.producers.update((value, each) for each in new for value in each.results())
            nodes += new or [node]
        if not replaced:
            return
        producers, self.nodes = self.producers, nodes
        self.remove_dead_nodes()
        listed = set(self.nodes)
        for new_node, old_node in replaced.items():
            absorbed, pending = [], [old_node]
            while pending:
                dead = pending.pop()
                absorbed += [dead.origin, *dead.absorbed]
                sources = dict.fromkeys(producers[v] for v in dead.operands() if v in producers)
                pending += [source for source in sources if source not in listed]
                listed.update(sources)
            new_node.absorbed = tuple(o for o in dict.fromkeys(absorbed) if o != new_node.origin)

    def remove_dead_nodes(self) -> None:
        """Remove the nodes that nothing needs, and set the results that nothing reads to None."""
        self.nodes = live_steps(
            self.nodes, self.outputs, Node.values, Node.results, lambda node: node.ordered
        )
        read = {*self.outputs, *(value for node in self.nodes for value in node.values())}
        for node in self.nodes:
            if not node.bodies:
                node.outputs = tuple(value if value in read else None for value in node.outputs)
        for index in ("producers", "users"):
            vars(self).pop(index, None)


Rule: TypeAlias = Callable[[Graph, Node], Sequence[Node] | None]
"""Gives the nodes that replace a node, or None to keep it."""


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def values_in(arguments: Iterable[Any]) -> Iterator[Value]:
    """The values among some arguments. Every pass calls this, so it avoids generators."""
    found: list[Value] = []
    for item in arguments:
        if isinstance(item, Value):
            found.append(item)
        elif isinstance(item, tuple):
            found += values_in(item)
    return iter(found)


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
