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
from offramp._compiler.quantize.quantizer import Quantizer, calibrate
from offramp._compiler.verify.partitions import Verification
from offramp._errors import EngineError
from offramp._ir.executable import Executable, Step
from offramp._ir.summary import Summary
from offramp._ir.weights import Weights


@dataclass(frozen=True)
class Partitioned:
    """A model whose nodes all have a backend. `model` is the quantized one, if there is one."""

    model: Model
    options: Options
    region: Region
    quantizer: Quantizer | None

    def summary(self, notes: Mapping[Part, Sequence[str]] | None = None) -> Summary:
        summary = summarize(self.region, self.model.sizes, notes or {})
        report = self.quantizer.report() if self.quantizer else None
        return dataclasses.replace(summary, quantization=report)


def plan_model(model: Model, options: Options) -> Partitioned:
    """Optimize, quantize and partition an imported model."""
    run_passes(model.graph, options.excluded)
    if options.quantize is None:
        return partition_model(model, options)
    quantizer = calibrate(model, options)
    return partition_model(quantizer.model, options, quantizer)


def partition_model(
    model: Model, options: Options, quantizer: Quantizer | None = None
) -> Partitioned:
    region = partition_graph(model.graph, options, model.sizes)
    if not options.fallback:
        require_no_fallback(region, model.sizes)
    return Partitioned(model, options, region, quantizer)


def build_program(plan: Partitioned, verify: bool | None) -> tuple[Partitioned, Executable]:
    """The program, and the partitions that it has in the end.

    If its engines run here and it misses `max_error` on them, more layers stay in float.
    """
    while True:
        built, executable = _build_without_faults(plan, verify)
        quantizer, parts = plan.quantizer, built.region.partitions()
        if not quantizer or not all(part.target.plugin.availability().native for part in parts):
            return built, executable
        if quantizer.accepts(executable):
            summary = dataclasses.replace(executable.summary, quantization=quantizer.report())
            return built, dataclasses.replace(executable, summary=summary)
        plan = partition_model(quantizer.model, plan.options, quantizer)


def _build_without_faults(plan: Partitioned, verify: bool | None) -> tuple[Partitioned, Executable]:
    """Nodes that a backend fails to compile, or gets wrong, move to the next backend."""
    while True:
        weights, verification = Weights(), Verification(plan.model, plan.region, verify)
        steps = _build_steps(plan, weights, verification)
        vetoes = verification.vetoes()
        if not vetoes:
            summary = plan.summary(verification.notes)
            return plan, assemble(plan.model, plan.region, steps, weights, summary)
        options = dataclasses.replace(plan.options, vetoes={**plan.options.vetoes, **vetoes})
        plan = partition_model(plan.model, options, plan.quantizer)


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
