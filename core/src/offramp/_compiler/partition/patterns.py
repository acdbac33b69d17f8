"""Finds the groups of nodes that a backend has one visitor for: its patterns, and `Rotary`.

A group is found from its last node, and nothing outside it may read another node's result. So it
can run where its last node does, and claiming it cannot create a cycle.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from offramp._compiler.decompose.decomposer import same_operand
from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Match
from offramp._compiler.partition.quantized_groups import QuantizedGroups
from offramp._compiler.partition.rotary import RotaryFinder
from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir.graph import Graph, Node, replace_values
from offramp._ir.liveness import live_steps
from offramp._ir.quantized_nodes import DEQUANTIZE
from offramp._ir.values import Value
from offramp._ir.views.base import View, call_of
from offramp._ir.views.chain import Chain
from offramp._ir.views.layers import Rotary
from offramp._plugin.visitor import VisitorTarget


def has_patterns(target: Target) -> bool:
    return Chain in target.plugin.visitors or Rotary in target.plugin.visitors


@dataclasses.dataclass(frozen=True)
class Group:
    """Nodes in topological order, and the pattern that they match or else their one view.

    A quantized op is one node, together with the dequantize and quantize nodes around it.
    """

    nodes: Sequence[Node]
    form: Sequence[VisitorTarget] | Rotary
    # The views of the quantized ones.
    views: Mapping[Node, View]

    def match(self, current: Callable[[Value], Value]) -> Match:
        """The group on the `current` values of its operands. Raises `Refused`."""
        written = {value for node in self.nodes for value in node.results()}
        given = {v: current(v) for node in self.nodes for v in node.values() if v not in written}

        def on_given(node: Node) -> Node:
            inner = tuple(map(on_given, node.members))
            return dataclasses.replace(node, args=replace_values(node.args, given), members=inner)

        def view_on_given(view: View) -> View:
            return view._replace(**replace_values(view._fields(), given))

        members = tuple(map(on_given, self.nodes))
        if isinstance(self.form, Rotary):
            view = view_on_given(self.form)
        else:
            views = tuple(
                view_on_given(self.views[node]) if node.members else _view_as(member, kind)
                for node, member, kind in zip(self.nodes, members, self.form, strict=True)
            )
            if None in views:
                raise Refused("a node of the pattern has no view on its final operands")
            view = Chain(nodes=views)
        if not written.isdisjoint(view._operands()):
            raise Refused("an operand is computed inside the pattern")
        last, args = members[-1], {"operands": tuple(given.values())}
        return Match(Node(last.op, args, last.outputs, last.origin, members=members), view)


def model_node(node: Node) -> Node:
    """The node itself, or the op among a quantized group's members."""
    return next((member for member in node.members if not member.op.startswith("quant.")), node)


class PatternFinder:
    """The groups of one graph. It looks through reshapes and slices that change nothing."""

    def __init__(self, graph: Graph, quantized: QuantizedGroups) -> None:
        same: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}
        self._views: dict[Node, View] = {}
        # Float nodes together with their dequantize nodes, so that they can end a quantized chain.
        self._float_ends: dict[Node, Node] = {}
        covered: set[Node] = set()
        for node in graph.nodes:
            if node in covered:
                continue
            copy = dataclasses.replace(node, args=replace_values(node.args, same))
            if match := next(quantized.matches(node, same), None):
                self._copies[node], self._views[match.node] = match.node, match.view
                covered.update(match.node.members)
            elif operand := same_operand(copy):
                same[node.results()[0]] = operand[0]
            else:
                self._copies[node] = copy
                if match := next(quantized.matches(node, same, ends_pattern=True), None):
                    self._float_ends[node], self._views[match.node] = match.node, match.view
        outputs = [same.get(value, value) for value in graph.outputs]
        nodes = live_steps(
            list(self._copies.values()), outputs, Node.values, Node.results, lambda n: n.ordered
        )
        self._graph = Graph(graph.inputs, nodes, outputs)
        self._positions = {node: i for i, node in enumerate(nodes)}
        self._rotary = RotaryFinder(Graph(nodes=[node for node in nodes if not node.members]))

    def ending_at(self, node: Node, target: Target) -> Iterator[Group]:
        """The groups that the backend has visitors for, the longest first."""
        last, visitors = self._copies.get(node), target.plugin.visitors
        if last is None or last not in self._positions:
            return
        if Rotary in visitors and (view := self._rotary.ending_at(last)):
            yield Group(self._between(view._operands(), last), view, {})
        patterns = dict.fromkeys(tuple(visitor.pattern) for visitor, _ in visitors.get(Chain, ()))
        for pattern in sorted(patterns, key=len, reverse=True):
            for end in filter(None, (last, self._float_ends.get(node))):
                for nodes in self._chains(end, pattern):
                    if end is last or nodes[-2].members:
                        yield Group(nodes, pattern, self._views)

    def require_private(self, group: Group) -> None:
        """Raises `Refused` if a value inside the group is needed outside it."""
        on_integers = {node.outputs for node in group.nodes if node.members}
        for node in group.nodes[:-1]:
            for user in self._readers(node):
                is_direct = user is not None and not set(node.results()).isdisjoint(user.values())
                is_float_end = user is not None and user.outputs in on_integers
                if not (is_float_end or (is_direct and user in group.nodes)):
                    use = f"read by {user.origin.name}" if user else "an output"
                    raise Refused(f"the result of {node.origin.name} is also {use}")

    def _readers(self, node: Node) -> Iterator[Node | None]:
        """Those of the node's results, directly or once they are dequantized. None is an output."""
        for user in (user for value in node.results() for user in self._graph.users[value]):
            yield from self._readers(user) if user and user.op == DEQUANTIZE else (user,)

    def _chains(self, last: Node, pattern: Sequence[VisitorTarget]) -> Iterator[list[Node]]:
        kind = pattern[-1]
        if not (type(self._views[last]) is kind if last.members else _view_as(last, kind)):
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
