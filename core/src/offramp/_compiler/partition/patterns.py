"""Finds the groups of nodes that a backend has one visitor for: its patterns, and `Rotary`.

A group is found from its last node, and nothing outside it may read another node's result. So it
can run where its last node does, and claiming it cannot create a cycle.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from offramp._compiler.decompose.decomposer import same_operand
from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Match
from offramp._compiler.partition.rotary import RotaryFinder
from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir.graph import Graph, Node, replace_values
from offramp._ir.values import Value
from offramp._ir.views.base import View, call_of
from offramp._ir.views.chain import Chain
from offramp._ir.views.layers import Rotary
from offramp._plugin.visitor import VisitorTarget


def has_patterns(target: Target) -> bool:
    return Chain in target.plugin.visitors or Rotary in target.plugin.visitors


@dataclasses.dataclass(frozen=True)
class Group:
    """Nodes in topological order, and the pattern that they match or else their one view."""

    nodes: Sequence[Node]
    form: Sequence[VisitorTarget] | Rotary

    def match(self, current: Callable[[Value], Value]) -> Match:
        """The group on the `current` values of its operands. Raises `Refused`."""
        written = {value for node in self.nodes for value in node.results()}
        given = {v: current(v) for node in self.nodes for v in node.values() if v not in written}
        members = [dataclasses.replace(n, args=replace_values(n.args, given)) for n in self.nodes]
        if isinstance(self.form, Rotary):
            view: View = self.form._replace(**replace_values(self.form._fields(), given))
        else:
            views = tuple(map(_view_as, members, self.form))
            if None in views:
                raise Refused("a node of the pattern has no view on its final operands")
            view = Chain(nodes=views)
        if not written.isdisjoint(view._operands()):
            raise Refused("an operand is computed inside the pattern")
        last = members[-1]
        args = {"operands": tuple(given.values())}
        return Match(Node(last.op, args, last.outputs, last.origin, members=tuple(members)), view)


class PatternFinder:
    """The groups of one graph. It looks through reshapes and slices that change nothing."""

    def __init__(self, graph: Graph) -> None:
        same: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}
        for node in graph.nodes:
            copy = dataclasses.replace(node, args=replace_values(node.args, same))
            if operand := same_operand(copy):
                same[node.results()[0]] = operand[0]
            else:
                self._copies[node] = copy
        nodes = list(self._copies.values())
        self._graph = Graph(graph.inputs, nodes, [same.get(v, v) for v in graph.outputs])
        self._positions = {node: i for i, node in enumerate(nodes)}
        self._rotary = RotaryFinder(self._graph)

    def ending_at(self, node: Node, target: Target) -> Iterator[Group]:
        """The groups that the backend has visitors for, the longest first."""
        last, visitors = self._copies.get(node), target.plugin.visitors
        if last is None:
            return
        if Rotary in visitors and (view := self._rotary.ending_at(last)):
            yield Group(self._between(view._operands(), last), view)
        patterns = dict.fromkeys(tuple(visitor.pattern) for visitor, _ in visitors.get(Chain, ()))
        for pattern in sorted(patterns, key=len, reverse=True):
            for nodes in self._chains(last, pattern):
                yield Group(nodes, pattern)

    def require_private(self, group: Group) -> None:
        """Raises `Refused` if a value inside the group is needed outside it."""
        for node in group.nodes[:-1]:
            for user in (user for value in node.results() for user in self._graph.users[value]):
                if user not in group.nodes:
                    use = f"read by {user.origin.name}" if user else "an output"
                    raise Refused(f"the result of {node.origin.name} is also {use}")

    def _chains(self, last: Node, pattern: Sequence[VisitorTarget]) -> Iterator[list[Node]]:
        if _view_as(last, pattern[-1]) is None:
            return
        if len(pattern) == 1:
            yield [last]
            return
        for source in dict.fromkeys(map(self._graph.producers.get, last.operands())):
            for chain in self._chains(source, pattern[:-1]) if source else ():
                yield [*chain, last]

    def _between(self, operands: Sequence[Value], last: Node) -> list[Node]:
        """The nodes that compute `last` from the operands."""
        found, pending = set(), [last]
        while pending:
            found.add(node := pending.pop())
            pending += [self._graph.producers[v] for v in node.operands() if v not in operands]
        return sorted(found, key=self._positions.__getitem__)


def _view_as(node: Node, kind: VisitorTarget) -> Any:
    """What a visitor with that target would get for the node, if anything."""
    if isinstance(kind, str):
        return call_of(node) if node.op == kind else None
    view = view_of(node)
    return view if type(view) is kind else None
