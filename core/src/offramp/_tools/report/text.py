"""A plan as text that fits a screen, however large the model."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from offramp._ir.executable import FORWARD
from offramp._ir.summary import PlanNode, Refusal, Summary, variant_label
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST
from offramp._tools.report import tuning
from offramp._tools.report.data import compute_shares, engines_here
from offramp._tools.report.placement import BUILT_IN, nesting

_WIDTH = 120
_MAX_PARTITIONS = 8
_MAX_VARIANTS = 12
_MAX_NOTES = 4
_MAX_REASONS = 5
_ENGINES = {
    "simulator": "runs on a simulator here",
    "emulator": "runs on the emulator here",
    "unavailable": "cannot run here",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _ops(nodes: Sequence[PlanNode]) -> str:
    """The commonest ops, such as "conv2d x53, relu x49"."""
    names = Counter(node.op.removeprefix("aten.").rsplit(".", 1)[0] for node in nodes)
    shown = [name if n == 1 else f"{name} x{n}" for name, n in names.most_common(4)]
    return ", ".join(shown + ["..."] * (len(names) > 4))


def _backends(
    summary: Summary, shares: Mapping[str, float], engines: Mapping[str, str]
) -> Iterator[str]:
    for name, share in shares.items():
        parts = [part for part in summary.partitions if part.backend == name]
        nodes = counted(sum(len(part.nodes) for part in parts), "node")
        engine = f" ({_ENGINES[engines[name]]})" if engines[name] in _ENGINES else ""
        where = f"{nodes} in {counted(len(parts), 'partition')}{engine}"
        yield f"  {name:<9}{share:7.1%} of the compute, {where}"
        if name == HOST:
            yield f"{'':13}({BUILT_IN[HOST]})"


def _variants(summary: Summary) -> Iterator[str]:
    variants = list(summary.variants())
    width = max(len(variant.label) for _, variant in variants[:_MAX_VARIANTS])
    for positions, variant in variants[:_MAX_VARIANTS]:
        shares = ", ".join(f"{name} {x:.1%}" for name, x in compute_shares(variant).items())
        where = f"partition {positions.start}"
        if len(positions) > 1:
            where = f"partitions {positions[0]} to {positions[-1]}"
        yield f"  {variant.label:<{width}}  " + (f"{shares} ({where})" if shares else "no nodes")
    if len(variants) > _MAX_VARIANTS:
        yield f"  ... and {len(variants) - _MAX_VARIANTS:,} more: see plan.methods"


def _partitions(summary: Summary) -> Iterator[str]:
    parts, inside = summary.partitions, nesting(summary.flow)
    for index, part in enumerate(parts[:_MAX_PARTITIONS]):
        nodes = counted(len(part.nodes), "node")
        where = f"{variant_label(part.method, part.sizes)}: " if summary.parts else ""
        where += f"[{' > '.join(inside[index])}] " if inside.get(index) else ""
        yield f"  {index:>2} {part.backend:<9}{nodes:>12}  {where}{_ops(part.nodes)}"
    if len(parts) > _MAX_PARTITIONS:
        yield f"     ... and {len(parts) - _MAX_PARTITIONS:,} more"
    notes: dict[str, list[int]] = {}
    for index, part in enumerate(parts):
        for note in part.notes:
            notes.setdefault(note, []).append(index)
    # Notes of success come last.
    ranked = sorted(notes, key=lambda note: note.startswith("verified"))
    for note in ranked[:_MAX_NOTES]:
        some = notes[note]
        listed = f"partition{'s' * (len(some) > 1)} {', '.join(map(str, some))}"
        yield from _wrapped(f"{listed if len(some) < 5 else f'{len(some):,} partitions'}: {note}")


def _places(example: str, every: set[str], noun: str) -> str:
    return f"{counted(len(every), noun)}, such as {example}" if len(every) > 1 else example


def _refusals(refusals: Sequence[Refusal]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[PlanNode]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.backend, refusal.reason), []).append(refusal.node)
    ranked = sorted(groups.items(), key=lambda group: -sum(node.flops for node in group[1]))
    for (backend, reason), nodes in ranked[:_MAX_REASONS]:
        costliest = max(nodes, key=lambda node: node.flops)
        yield f"  {backend}: {reason}"
        modules = {node.module for node in nodes}
        where = _places(costliest.module or "the model itself", modules, "module")
        yield f"    {_ops(nodes)}" + (f" in {where}" if any(modules) else "")
        if costliest.source:
            yield "    " + _places(costliest.source, {node.source for node in nodes}, "line")
    if len(ranked) > _MAX_REASONS:
        yield f"  ... and {counted(len(ranked) - _MAX_REASONS, 'more reason')}: see plan.refusals"


def _placements(refusals: Sequence[Refusal]) -> Iterator[str]:
    """Each backend that `place=` skipped has a refusal. One line does for all of them."""
    groups: dict[str, dict[str, PlanNode]] = {}
    for refusal in refusals:
        groups.setdefault(refusal.reason, {})[refusal.node.name] = refusal.node
    for reason, named in groups.items():
        nodes = list(named.values())
        modules = {node.module for node in nodes}
        where = _places(nodes[0].module or "the model itself", modules, "module")
        yield f"  {_ops(nodes)} in {where}: {reason}"


def _extensions(summary: Summary, packages: Mapping[str, str]) -> Iterator[str]:
    claimed: dict[tuple[str, str], list[PlanNode]] = {}
    for part in summary.partitions:
        for node in part.nodes:
            if node.package not in ("", packages.get(part.backend, node.package)):
                claimed.setdefault((part.backend, node.package), []).append(node)
    for (backend, package), nodes in list(claimed.items())[:_MAX_NOTES]:
        yield f"  on {backend}, claimed by {package}: {_ops(nodes)}"


def _quantization(summary: Summary, of: str) -> Iterator[str]:
    report = summary.quantization
    if report is None:
        return
    error = "" if report.error is None else f", error {report.error:.3g} on the calibration data"
    budget = "" if report.max_error is None else f" (budget {report.max_error:g})"
    yield f"Quantized{of} to {report.scheme}: {counted(report.layers, 'layer')}{error}{budget}"
    if report.score is not None:
        scores = f"{report.score:.4g}, and {report.float_score:.4g} in float"
        yield f"  metric {scores} (max_drop {report.max_drop:g})"
    if report.float_layers:
        modules = {n.name: n.module or n.name for part in summary.partitions for n in part.nodes}
        names = ", ".join(modules.get(name, name) for name in report.float_layers)
        yield from _wrapped(f"{len(report.float_layers)} in float, most sensitive first: {names}")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="    ", max_lines=2)


def one_line(text: str) -> str:
    """The text without control characters, cut to the width of a screen."""
    printable = "".join(char if char.isprintable() else " " for char in text[: _WIDTH + 1])
    return printable if len(printable) <= _WIDTH else f"{printable[: _WIDTH - 3]}..."


def stand_ins(engines: Mapping[str, str], timed: bool = False) -> list[str]:
    """A line for each backend that ran on a simulator or an emulator."""
    line = "{} ran on its {}"
    if timed:
        line = f"  {line}, whose times say nothing of the hardware"
    return [line.format(name, engine) for name, engine in engines.items() if engine != "native"]


def render(summary: Summary) -> str:
    shares, engines = compute_shares(summary), engines_here(summary)
    packages = {n: discovery.plugin(n).package for n in shares if engines[n] != "unavailable"}
    nodes = sum(len(part.nodes) for part in summary.partitions)
    lines = [f"Plan: {counted(nodes, 'node')} in {counted(len(summary.partitions), 'partition')}"]
    if summary.partitions:
        lines += _backends(summary, shares, engines)
        if summary.parts or summary.label != FORWARD:
            lines += ["Methods:", *_variants(summary)]
        lines += ["Partitions:", *_partitions(summary)]
    lines += _extensions(summary, packages)
    for method, variant in {v.method: v for _, v in summary.variants() if v.quantization}.items():
        lines += _quantization(variant, f" {method}" if summary.parts else "")
    if summary.tuning:
        lines += [f"Tuned on {tuning.heading(summary.tuning)}:", *tuning.table(summary.tuning)]
    if placed := [refusal for refusal in summary.refusals if refusal.kind == "placed"]:
        lines += ["Placed:", *_placements(placed)]
    if refusals := [refusal for refusal in summary.refusals if refusal.kind != "placed"]:
        lines += ["Refusals, costliest first:", *_refusals(refusals)]
    return "\n".join(map(one_line, lines))
