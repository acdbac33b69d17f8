"""Joins the plans of a program's methods and variants into one."""

import dataclasses
from collections.abc import Mapping, Sequence

from offramp._ir.summary import Body, ControlFlow, Crossing, PlanNode, Summary


def merged(summaries: Mapping[str, Summary]) -> Summary:
    """Takes the summaries by label. With several, a node's name starts with its label."""
    if len(summaries) == 1:
        return next(iter(summaries.values()))
    parts: list[Summary] = []
    for index, (label, summary) in enumerate(summaries.items()):
        start = sum(len(earlier.partitions) for earlier in parts)
        parts.append(_relabelled(summary, label, start, index, len(summaries)))
    reports = [part.quantization for part in parts if part.quantization]
    flow = None
    if any(summary.flow for summary in summaries.values()):
        bodies = [part.flow for part in parts if part.flow]
        flow = Body(sum((b.steps for b in bodies), ()), sum((b.outputs for b in bodies), ()))
    return Summary(
        sum((part.partitions for part in parts), ()),
        sum((part.refusals for part in parts), ()),
        max(reports, key=lambda report: (report.error or 0, report.layers), default=None),
        flow,
        parts=tuple(parts),
        tuning=next(iter(summaries.values())).tuning,
    )


def _straight(summary: Summary) -> Body:
    """The flow of a plan without control flow. Its outputs are what no partition reads."""
    read = {tensor.id for part in summary.partitions for tensor in part.inputs}
    written = (tensor for part in summary.partitions for tensor in part.outputs)
    steps = tuple(range(len(summary.partitions)))
    return Body(steps, tuple(tensor for tensor in written if tensor.id not in read))


def _relabelled(summary: Summary, label: str, start: int, index: int, count: int) -> Summary:
    """The summary with names, tensor ids and partition numbers that no other one has."""

    def node(old: PlanNode) -> PlanNode:
        return dataclasses.replace(old, name=f"{label}/{old.name}")

    def tensors(old: Sequence[Crossing]) -> tuple[Crossing, ...]:
        return tuple(dataclasses.replace(each, id=each.id * count + index) for each in old)

    def step(old: int | ControlFlow) -> int | ControlFlow:
        if isinstance(old, int):
            return start + old
        bodies = tuple(map(body, old.bodies))
        return ControlFlow(old.kind, tensors(old.inputs), tensors(old.outputs), bodies)

    def body(old: Body) -> Body:
        return Body(tuple(map(step, old.steps)), tensors(old.outputs))

    report = summary.quantization
    if report:
        names = tuple(f"{label}/{name}" for name in report.float_layers)
        report = dataclasses.replace(report, float_layers=names)
    return Summary(
        tuple(
            dataclasses.replace(
                p,
                nodes=tuple(map(node, p.nodes)),
                inputs=tensors(p.inputs),
                outputs=tensors(p.outputs),
            )
            for p in summary.partitions
        ),
        tuple(dataclasses.replace(r, node=node(r.node)) for r in summary.refusals),
        report,
        body(summary.flow or _straight(summary)),
        summary.method,
        summary.sizes,
    )
