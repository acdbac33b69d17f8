"""Splits a graph, and the bodies of its control flow, into partitions."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from offramp._compiler.options import Options
from offramp._compiler.partition.claims import Claim, NodeRefusal, claim_node, fallback_claim
from offramp._compiler.partition.host_rules import takes_whole_graph
from offramp._compiler.partition.placement import place_nodes
from offramp._compiler.partition.probes import with_probes
from offramp._compiler.partition.schedule import schedule
from offramp._compiler.partition.shared_pieces import Decomposed
from offramp._compiler.targets import HOST_TARGET, Target
from offramp._errors import Refused
from offramp._ir import data_sizes
from offramp._ir.executable import Block, Control, Step
from offramp._ir.graph import Graph
from offramp._ir.values import Value
from offramp._ir.views.movement import Expand, Permute, Reshape, Select, Slice, Split

_DATA_MOVEMENT = (Reshape, Permute, Slice, Select, Split, Expand)


# How the note on each piece of a split partition starts.
SPLIT_NOTE = "split from a larger partition: "


class Cuts(NamedTuple):
    """The positions of the claims that each start a new partition, in order, and why they do."""

    starts: Sequence[int]
    reason: str


@dataclass(frozen=True, eq=False)
class Part:
    """One partition, or one control flow node with its bodies."""

    claims: Sequence[Claim]
    outputs: tuple[Value, ...]
    bodies: tuple[Region, ...]
    notes: tuple[str, ...] = ()

    @property
    def target(self) -> Target:
        return self.claims[0].target

    @property
    def backend(self) -> str:
        return self.claims[0].backend

    @property
    def inputs(self) -> tuple[Value, ...]:
        written = {value for claim in self.claims for value in claim.results}
        read = (value for claim in self.claims for value in claim.operands)
        return tuple(dict.fromkeys(value for value in read if value not in written))

    @cached_property
    def probes(self) -> set[Value]:
        """The values that are computed only for the range check."""
        return {value for claim in self.claims if claim.is_probe for value in claim.results}

    def outputs_of(self, span: range) -> tuple[Value, ...]:
        """What these claims would have to give as a partition of their own."""
        later = {*self.outputs, *(v for claim in self.claims[span.stop :] for v in claim.operands)}
        claims = self.claims[span.start : span.stop]
        return tuple(value for claim in claims for value in claim.results if value in later)

    def split(self, cuts: Mapping[Part, Cuts]) -> list[Part]:
        """Claims are in topological order, so consecutive runs of them cannot form a cycle."""
        if self.bodies:
            return [dataclasses.replace(self, bodies=tuple(b.split(cuts) for b in self.bodies))]
        if self not in cuts:
            return [self]
        starts, reason = cuts[self]
        return [
            Part(self.claims[a:b], self.outputs_of(range(a, b)), (), (SPLIT_NOTE + reason,))
            for a, b in itertools.pairwise((0, *starts, len(self.claims)))
        ]


@dataclass(frozen=True, eq=False)
class Region:
    """A partitioned graph."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    parts: Sequence[Part]
    refusals: Sequence[NodeRefusal]
    decomposed: Sequence[Decomposed]

    def walk(self) -> Iterator[Region]:
        """This region, and the bodies of its control flow."""
        yield self
        for part in self.parts:
            for body in part.bodies:
                yield from body.walk()

    def partitions(self) -> Iterator[Part]:
        """Every partition in the order of the plan, those inside control flow included."""
        for part in self.parts:
            if not part.bodies:
                yield part
            for body in part.bodies:
                yield from body.partitions()

    def split(self, cuts: Mapping[Part, Cuts]) -> Region:
        return dataclasses.replace(self, parts=[p for part in self.parts for p in part.split(cuts)])

    def graph(self) -> Graph:
        """The claimed nodes as a graph that PyTorch can run. Decomposed nodes are in pieces."""
        nodes = [
            dataclasses.replace(claim.node, bodies=tuple(body.graph() for body in part.bodies))
            if part.bodies
            else claim.node
            for part in self.parts
            for claim in part.claims
        ]
        return Graph(list(self.inputs), nodes, list(self.outputs))


def partition_graph(graph: Graph, options: Options, sizes: Mapping[str, int]) -> Region:
    if chosen := data_sizes.declared(data_sizes.in_shapes(graph.producers)):
        targets = [dataclasses.replace(t, symbols={**t.symbols, **chosen}) for t in options.vendors]
        options = dataclasses.replace(options, vendors=targets)
        sizes = {name: symbol.example or 0 for name, symbol in chosen.items()} | dict(sizes)
    placement = place_nodes(graph, options, sizes)
    claims, refusals = placement.claims, placement.refusals
    vendors = [target.name for target in options.vendors]
    groups = schedule(claims, vendors)

    if idle := {claim for group in groups if _only_moves_data(group, options) for claim in group}:
        reason = "its partition would only move data, which is not worth a call to the engine"
        refusal = Refused(reason, kind="not_worthwhile")
        refusals += dict.fromkeys(
            NodeRefusal(claim.root, claim.backend, refusal) for claim in claims if claim in idle
        )
        groups = schedule([_off_the_engine(c) if c in idle else c for c in claims], vendors)

    home = {value: group for group in groups for claim in group for value in claim.results}
    crossing = {*placement.outputs, *placement.binders}
    for group in groups:
        crossing.update(v for claim in group for v in claim.operands if home.get(v) is not group)
    parts = [
        Part(
            group,
            tuple(value for claim in group for value in claim.results if value in crossing),
            tuple(partition_graph(body, options, sizes) for body in group[0].node.bodies),
        )
        for group in with_probes(groups, crossing)
    ]
    outputs = tuple(placement.outputs)
    return Region(tuple(graph.inputs), outputs, parts, refusals, placement.decomposed)


def _only_moves_data(claims: Sequence[Claim], options: Options) -> bool:
    target = claims[0].target
    moves = (isinstance(c.view, _DATA_MOVEMENT) and not c.node.members for c in claims)
    is_wanted = takes_whole_graph(target) or any(options.placed_on(claim.root) for claim in claims)
    return target.is_vendor and all(moves) and not is_wanted


def _off_the_engine(claim: Claim) -> Claim:
    try:
        return claim_node(HOST_TARGET, claim.node, claim.view, claim.root)
    except Refused:
        return fallback_claim(claim.node, claim.root)


def block_of(
    region: Region,
    step_of: Callable[[Part], Step],
    value_of: Callable[[Value], Value] = lambda value: value,
) -> Block:
    """The region as a block of a program. `value_of` maps the values that may be constants."""

    def step(part: Part) -> Step | Control:
        if not part.bodies:
            return step_of(part)
        node = part.claims[0].node
        return Control(
            kind=node.op.removeprefix("control."),
            inputs=tuple(map(value_of, node.values())),
            outputs=tuple(node.results()),
            bodies=tuple(block_of(body, step_of, value_of) for body in part.bodies),
            count=node.args["count"],
            carried=node.args["carried"],
        )

    outputs = tuple(map(value_of, region.outputs))
    return Block(region.inputs, outputs, tuple(map(step, region.parts)))
