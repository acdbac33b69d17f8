"""A program's plan to and from its tables."""

import functools
import re
from collections.abc import Sequence

from offramp._errors import FormatError
from offramp._format import schema
from offramp._format.tuning import pack_tuning, unpack_tuning
from offramp._format.values import pick
from offramp._ir.sources import file_and_line, without_folders
from offramp._ir.summary import Crossing, Partition, PlanNode, QuantizationReport, Refusal, Summary

# A report repeats a node's text at each reference, so the total is limited.
MAX_PLAN_TEXT = 1 << 28
# How the reasons begin in files that store no kind of refusal.
_KIND_BY_PREFIX = {
    ("no visitor", "in its decomposition, no visitor"): "no_visitor",
    ("excluded by",): "excluded",
    ("its shape depends on data", "it works on Python numbers"): "data_dependent",
    ("its partition would only move data",): "not_worthwhile",
    ("ran in float",): "ran_in_float",
    ("verify", "values reach"): "wrong_result",
}
_NOTE_ON_NODE = re.compile(r"at node (\S+) \(")


def pack_summary(summary: Summary) -> schema.Summary:
    nodes: dict[PlanNode, int] = {}

    def number(node: PlanNode) -> int:
        return nodes.setdefault(node, len(nodes))

    def crossings(side: Sequence[Crossing]) -> tuple[schema.Crossing, ...]:
        return tuple(schema.Crossing(c.id, c.type, min(c.nbytes, schema.LARGEST)) for c in side)

    partitions = tuple(
        schema.Partition(
            p.backend,
            tuple(map(number, p.nodes)),
            crossings(p.inputs),
            crossings(p.outputs),
            p.notes,
        )
        for p in summary.partitions
    )
    refusals = tuple(
        schema.Refusal(number(r.node), r.backend, r.reason, r.kind) for r in summary.refusals
    )
    tables = tuple(
        schema.PlanNode(n.name, n.op, n.module, n.source, min(n.flops, schema.LARGEST), n.package)
        for n in nodes
    )
    report = None
    if q := summary.quantization:
        activations = tuple(schema.Activation(*activation) for activation in q._ranges)
        report = schema.QuantizationReport(
            q.scheme,
            q.layers,
            q.float_layers,
            q.error,
            q.max_error,
            activations,
            q.score,
            q.float_score,
            q.max_drop,
            q._adjustments,
        )
    return schema.Summary(tables, partitions, refusals, report, pack_tuning(summary.tuning))


def unpack_summary(table: schema.Summary) -> Summary:
    # A version 1 file may hold absolute paths and source text, in nodes, notes and reasons.
    short = functools.cache(file_and_line)
    nodes = [
        PlanNode(n.name, n.op, n.module, short(n.source), n.flops, n.package) for n in table.nodes
    ]
    sources = {node.name: node.source for node in table.nodes}

    def note(text: str) -> str:
        about = _NOTE_ON_NODE.match(text)
        source = sources.get(about[1], "") if about else ""
        return without_folders(text.replace(source, short(source), 1))

    if any(node.flops < 0 for node in nodes):
        raise FormatError("a node of the plan has a negative cost")

    def crossings(side: Sequence[schema.Crossing]) -> tuple[Crossing, ...]:
        return tuple(Crossing(*crossing) for crossing in side)

    partitions = tuple(
        Partition(
            p.backend,
            pick(nodes, p.nodes, "node"),
            crossings(p.inputs),
            crossings(p.outputs),
            tuple(map(note, p.notes)),
        )
        for p in table.partitions
    )
    refused = pick(nodes, [refusal.node for refusal in table.refusals], "node")
    refusals = tuple(
        Refusal(node, r.backend, without_folders(r.reason), r.kind or _migrated_kind(r.reason))
        for node, r in zip(refused, table.refusals, strict=True)
    )
    mentioned = [*refused, *(node for partition in partitions for node in partition.nodes)]
    text = sum(len(s) for n in mentioned for s in (n.name, n.op, n.module, n.source, n.package))
    if text > MAX_PLAN_TEXT:
        raise FormatError(f"its plan is over the limit of {MAX_PLAN_TEXT:,} characters")
    report = None
    if q := table.quantization:
        ranges = tuple((a.node, a.scale, a.zero_point) for a in q.activations)
        report = QuantizationReport(
            q.scheme,
            q.layers,
            q.float_layers,
            q.error,
            q.max_error,
            ranges,
            q.score,
            q.float_score,
            q.max_drop,
            q.adjustments,
        )
    return Summary(partitions, refusals, report, tuning=unpack_tuning(table.tuning))


def _migrated_kind(reason: str) -> str:
    kinds = (kind for prefixes, kind in _KIND_BY_PREFIX.items() if reason.startswith(prefixes))
    return next(kinds, "unsupported")
