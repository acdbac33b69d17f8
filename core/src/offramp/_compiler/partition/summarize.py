"""Describes a partitioned graph for the plan."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Part, Region, block_of
from offramp._compiler.partition.work import expected_sizes, hidden_flops
from offramp._errors import OfframpError
from offramp._ir.dims import Dim, evaluate, symbols
from offramp._ir.executable import Step
from offramp._ir.flow import flow_of, width
from offramp._ir.graph import Node, Origin
from offramp._ir.sources import without_folders
from offramp._ir.summary import Crossing, Partition, PlanNode, Refusal, Summary
from offramp._ir.values import Value
from offramp._ir.views import layers
from offramp._ir.views.movement import Reshape
from offramp._plugin.discovery import TORCH


def _work(claim: Claim, example: Callable[[Dim], int]) -> Dim:
    """FLOPs for matmuls, convolutions and attention. For other ops, the elements written."""
    view = claim.view or view_of(claim.node)
    if isinstance(view, layers.Conv | layers.Linear):
        return 2 * view.output.numel * math.prod(view.weight.shape[1:])
    if isinstance(view, layers.ConvTranspose):
        return 2 * view.input.numel * math.prod(view.weight.shape[1:])
    if isinstance(view, layers.MatMul):
        return 2 * view.output.numel * view.left.shape[-1]
    if isinstance(view, layers.Attention):
        return 2 * (view.query.numel + view.output.numel) * view.key.shape[-2]
    if isinstance(view, Reshape):
        return 0
    written = sum(value.numel for value in claim.results)
    return written if view or claim.target.is_host else hidden_flops(claim.node, example) or written


def summarize(
    region: Region, sizes: Mapping[str, int], notes: Mapping[Part, Sequence[str]]
) -> Summary:
    parts = list(region.partitions())
    claims = {p: [each for c in p.claims if not c.is_probe for each in c.parts] for p in parts}
    sizes = expected_sizes((claim.node for part in parts for claim in claims[part]), sizes)

    def example(dim: Dim) -> int:
        return evaluate(dim, {name: sizes.get(name, 1) for name in symbols([dim])})

    flops: Counter[Node] = Counter()
    # A node is listed where its last piece on a vendor's engine runs, or else its last piece.
    listed: dict[Node, tuple[Part, Claim]] = {}
    for part in parts:
        for claim in claims[part]:
            flops[claim.root] += example(_work(claim, example))
            if not claim.target.is_host or listed.get(claim.root, (part, claim))[1].target.is_host:
                listed[claim.root] = part, claim

    def describe(op: str, origin: Origin, work: int, package: str) -> PlanNode:
        return PlanNode(origin.name, op, origin.module, origin.source, work, package)

    nodes = {
        root: describe(root.op, root.origin, flops[root], claim.recording.package)
        for root, (_, claim) in listed.items()
    }
    ids: dict[Value, int] = {}

    def crossing(value: Value) -> Crossing:
        nbytes = example(value.numel) * width(value)
        return Crossing(ids.setdefault(value, len(ids)), repr(value), nbytes)

    def partition(part: Part) -> Partition:
        members: list[PlanNode] = []
        for claim in claims[part]:
            root, package = claim.root, claim.recording.package
            if listed[root][1] is claim:
                members += [nodes[root], *(describe(o.op, o, 0, package) for o in root.absorbed)]
            elif listed[root][0].backend != part.backend:
                members.append(describe(claim.node.op, root.origin, 0, package))
        return Partition(
            part.backend,
            tuple(
                members
                or [describe(c.node.op, c.root.origin, 0, c.recording.package) for c in part.claims]
            ),
            tuple(map(crossing, part.inputs)),
            tuple(crossing(value) for value in part.outputs if value not in part.probes),
            tuple(map(without_folders, (*part.notes, *notes.get(part, ())))),
        )

    named = {node.name: node for node in nodes.values()}
    refusals = tuple(
        Refusal(named[node.origin.name], backend, without_folders(str(refusal)), refusal.kind)
        for inner in region.walk()
        for node, backend, refusal in inner.refusals
        if node.origin.name in named
    )
    summary = Summary(tuple(map(partition, parts)), refusals)
    if not any(part.bodies for part in region.parts):
        return summary
    steps = {
        part: Step(part.backend, "", {}, part.inputs, part.outputs, b"", 0, position)
        for position, part in enumerate(parts)
    }
    return dataclasses.replace(summary, flow=flow_of(block_of(region, steps.__getitem__), summary))


def require_no_fallback(region: Region, sizes: Mapping[str, int]) -> None:
    """Raise an error that lists the nodes which would run in PyTorch, if there are any."""
    if all(part.backend != TORCH for part in region.partitions()):
        return
    summary = summarize(region, sizes, {})
    left = [node for part in summary.partitions if part.backend == TORCH for node in part.nodes]
    reasons = {r.node.name: f"{r.backend}: {r.reason}" for r in reversed(summary.refusals)}
    lines = [
        f"  {node.op} ({node.source or node.module or node.name}): "
        + reasons.get(node.name, "no backend takes it")
        for node in left[:5]
    ]
    raise OfframpError(
        f"fallback=False, but {len(left)} of the model's nodes would run in PyTorch. "
        "Allow the fallback, add a backend, or change these:\n" + "\n".join(lines)
    )
