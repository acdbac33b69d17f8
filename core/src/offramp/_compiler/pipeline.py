"""The stages in order: from a model to partitions, and from partitions to a program."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp._compiler.importer.model import Model
from offramp._compiler.link.executable import assemble
from offramp._compiler.link.in_place import overwritable_state
from offramp._compiler.link.steps import build_step
from offramp._compiler.options import Options
from offramp._compiler.partition.regions import Part, Region, partition_graph
from offramp._compiler.partition.summarize import require_no_fallback, summarize
from offramp._compiler.passes import run_passes
from offramp._compiler.quantize.program import ProgramQuantizer
from offramp._compiler.variants import variants_of
from offramp._compiler.verify.partitions import Verification
from offramp._compiler.verify.verdicts import Verdicts
from offramp._errors import EngineError
from offramp._ir.executable import Executable, Step
from offramp._ir.half import Widened
from offramp._ir.summary import Summary
from offramp._ir.values import Value
from offramp._ir.weights import Weights


@dataclass(frozen=True)
class Partitioned:
    """One variant of one method, in which every node has a backend."""

    model: Model
    options: Options
    region: Region

    def summary(self, notes: Mapping[Part, Sequence[str]] | None = None) -> Summary:
        summary = summarize(self.region, self.model.sizes, notes or {})
        return summary.of_variant(self.model.method, self.model.fixed_sizes)


@dataclass(frozen=True)
class Planned:
    """A whole program that is ready to be built."""

    variants: Sequence[Partitioned]
    options: Options
    quantizer: ProgramQuantizer | None = None

    def with_report(self, summary: Summary, method: str) -> Summary:
        report = self.quantizer.report(method) if self.quantizer else None
        return dataclasses.replace(summary, quantization=report)


def plan_program(models: Sequence[Model], options: Options) -> Planned:
    """Optimize, quantize and partition the imported methods."""
    optimize(models, options)
    quantizer = None if options.quantize is None else ProgramQuantizer(models, options)
    return partition_all(quantizer.models if quantizer else models, options, quantizer)


def optimize(models: Sequence[Model], options: Options) -> None:
    """Run the passes on the graphs, in place."""
    widen, quantizing = computes_in_float32(options), options.quantize is not None
    widened: dict[Value, Value] = {}
    for model in models:
        run_passes(
            model.graph,
            options.excluded,
            widen=widen,
            widened=widened,
            quantizing=quantizing,
            groups=options.placement_groups(),
        )


def computes_in_float32(options: Options) -> bool:
    """False where half precision is best left as it is.

    That is if only PyTorch would run it, if an engine has 16-bit floats and no wider ones, or if
    the conformance kit is testing a backend's own visitors.
    """
    for target in options.vendors:
        dtypes = target.plugin.backend.dtypes
        if target.whole_graph or ("float32" not in dtypes and "float16" in dtypes):
            return False
    return bool(options.vendors or options.quantize or not options.fallback)


def _has_half_weights(plan: Planned) -> bool:
    nodes = (node for variant in plan.variants for node in variant.model.graph.walk())
    return any(isinstance(value, Widened) for node in nodes for value in node.values())


def partition_all(
    models: Sequence[Model], options: Options, quantizer: ProgramQuantizer | None = None
) -> Planned:
    variants = [partition_model(*variant) for variant in variants_of(models, options)]
    return Planned(variants, options, quantizer)


def partition_model(model: Model, options: Options) -> Partitioned:
    symbols = {symbol.name: symbol for symbol in model.signature.symbols}
    vendors = [dataclasses.replace(target, symbols=symbols) for target in options.vendors]
    options = dataclasses.replace(options, vendors=vendors)
    return _reviewed(
        Partitioned(model, options, partition_graph(model.graph, options, model.sizes))
    )


def _reviewed(plan: Partitioned) -> Partitioned:
    """The plan once its backends accept every partition."""
    accepted: set[Part] = set()
    while True:
        verdicts = Verdicts(plan.region)
        for part in plan.region.partitions():
            if part not in accepted:
                verdicts.review(part)
                accepted.add(part)
        if (revised := _revised(plan, verdicts)) is None:
            break
        plan = revised
    if not plan.options.fallback:
        require_no_fallback(plan.region, plan.model.sizes)
    return plan


def _revised(plan: Partitioned, verdicts: Verdicts) -> Partitioned | None:
    """None if there is nothing to change. Refusals go first, since they reshape the partitions."""
    if vetoes := verdicts.vetoes():
        options = dataclasses.replace(plan.options, vetoes={**plan.options.vetoes, **vetoes})
        region = partition_graph(plan.model.graph, options, plan.model.sizes)
        return Partitioned(plan.model, options, region)
    if verdicts.cuts:
        return dataclasses.replace(plan, region=plan.region.split(verdicts.cuts))
    return None


def build_program(plan: Planned, verify: bool | None) -> tuple[Planned, list[Executable]]:
    """The plan as it is in the end, and an executable for each of its variants.

    If the engines run here and the program misses its budget on them, more layers stay in float.
    """
    while True:
        weights, done = Weights._of((), (), narrows=_has_half_weights(plan)), {}
        # Static variants come last, so that an NPU's serializer can reuse the others' weights.
        for i, variant in sorted(
            enumerate(plan.variants), key=lambda v: len(v[1].model.fixed_sizes)
        ):
            done[i] = _build_without_faults(variant, weights, verify)
            weights = done[i][1].weights
        built = [done[i] for i in sorted(done)]
        plan = dataclasses.replace(plan, variants=[variant for variant, _ in built])
        executables = [dataclasses.replace(each, weights=weights) for _, each in built]
        quantizer = plan.quantizer
        if not quantizer or not _runs_natively(plan) or quantizer.accepts(executables):
            return plan, [
                dataclasses.replace(each, summary=plan.with_report(each.summary, each.method))
                for each in executables
            ]
        plan = partition_all(quantizer.models, plan.options, quantizer)


def _runs_natively(plan: Planned) -> bool:
    plugins = {part.target.plugin for each in plan.variants for part in each.region.partitions()}
    return all(plugin.availability().native for plugin in plugins)


def _build_without_faults(
    plan: Partitioned, earlier: Weights, verify: bool | None
) -> tuple[Partitioned, Executable]:
    """Nodes that a backend fails to compile, or gets wrong, move to the next backend.

    A partition that it rejects only as a whole is split.
    The executable's weights extend `earlier`, which are those of the variants before it.
    """
    while True:
        weights, verification = earlier._copy(), Verification(plan.model, plan.region, verify)
        steps = _build_steps(plan, weights, verification)
        if (revised := _revised(plan, verification.verdicts)) is None:
            summary = plan.summary(verification.notes)
            return plan, assemble(plan.model, plan.region, steps, weights, summary)
        plan = _reviewed(revised)


def _build_steps(
    plan: Partitioned, weights: Weights, verification: Verification
) -> dict[Part, Step]:
    state = overwritable_state(plan.region, len(plan.model.state))
    steps = {}
    for position, part in enumerate(plan.region.partitions()):
        try:
            steps[part], notes = build_step(part.claims, part.outputs, weights, position, state)
            verification.notes[part] += notes
            verification.check(part, steps[part], weights)
        except EngineError as failure:
            if not part.target.is_vendor:
                raise
            verification.blame(part, failure)
    return steps
