"""Splits a graph, and the bodies of its control flow, into partitions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from offramp._errors import Refused
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Value
from offramp._ir.views.movement import Expand, Permute, Reshape, Select, Slice, Split
from offramp._lowering.claims import Claimer, Policy
from offramp._lowering.recording import Claim, claim_node, fallback_claim
from offramp._lowering.schedule import schedule
from offramp._lowering.sharing import Decomposed

_ONLY_MOVES = (Reshape, Permute, Slice, Select, Split, Expand)


@dataclass(frozen=True, eq=False)
class Part:
    """One partition, or one control flow node with its bodies."""

    claims: Sequence[Claim]
    outputs: tuple[Value, ...]
    bodies: tuple[Region, ...]

    @property
    def backend(self) -> str:
        return self.claims[0].backend


@dataclass(frozen=True, eq=False)
class Region:
    """A partitioned graph. Each refusal is a node, a backend and a reason."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    parts: Sequence[Part]
    refusals: Sequence[tuple[Node, str, str]]
    decomposed: Sequence[Decomposed]

    def walk(self) -> Iterator[Region]:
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


def partition_graph(graph: Graph, policy: Policy, sizes: Mapping[str, int]) -> Region:
    claimer = Claimer(policy, sizes)
    claims, outputs = claimer.claim_graph(graph)
    vendors = [target.name for target in policy.targets]
    groups = schedule(claims, vendors)

    idle = {
        claim
        for group in groups
        if group[0].backend in vendors
        and all(isinstance(c.view, _ONLY_MOVES) and not c.node.members for c in group)
        for claim in group
    }
    if idle and not policy.keep_all:
        reason = "its partition would only move data, which is not worth a call to the engine"
        claimer.refusals += dict.fromkeys((c.root, c.backend, reason) for c in claims if c in idle)
        groups = schedule([_handed_over(c, policy) if c in idle else c for c in claims], vendors)

    home = {value: group for group in groups for claim in group for value in claim.results}
    crossing = set(outputs)
    for group in groups:
        crossing.update(v for claim in group for v in claim.operands if home.get(v) is not group)
    parts = [
        Part(
            group,
            tuple(value for claim in group for value in claim.results if value in crossing),
            tuple(partition_graph(body, policy, sizes) for body in group[0].node.bodies),
        )
        for group in groups
    ]
    return Region(tuple(graph.inputs), tuple(outputs), parts, claimer.refusals, claimer.decomposed)


def _handed_over(claim: Claim, policy: Policy) -> Claim:
    try:
        return claim_node(policy.host, claim.node, claim.view, claim.root)
    except Refused:
        return fallback_claim(claim.node, claim.root)
