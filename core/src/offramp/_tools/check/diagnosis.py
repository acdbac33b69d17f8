"""Finds the node where a program first diverges from its model.

A payload is opaque. So the model is partitioned again as the program's plan
says, and ranges of each partition are built and run on PyTorch's values, as `verify` does.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from offramp._compiler.importer.entry import import_model
from offramp._compiler.importer.export import own_tensor
from offramp._compiler.importer.methods import import_methods
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import with_fixed_sizes
from offramp._compiler.options import Options
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import SPLIT_NOTE
from offramp._compiler.passes import run_passes
from offramp._compiler.pipeline import Planned, build_program, partition_model
from offramp._compiler.quantize.calibration import batch_of
from offramp._compiler.quantize.replay import quantized_layers
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import HOST_TARGET, TORCH_TARGET, Target
from offramp._compiler.verify.verifier import Fault, Verifier, reference_values
from offramp._errors import Refused
from offramp._example import Example
from offramp._ir.dims import Sym, symbols
from offramp._ir.executable import FORWARD, Executable
from offramp._ir.graph import Node
from offramp._ir.summary import PlanNode, Summary
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH
from offramp._program import Method, Program
from offramp._runtime.blocks import steps_in
from offramp._tools.check.outcome import Arguments, Outcome, error_of, program_outcome
from offramp._tools.check.report import LayerDeviation
from offramp._tools.check.reproducer import save_reproducer
from offramp._tools.methods import variants_of
from offramp._torch_internals import pytree

# Some fields of a `CheckReport`.
Finding: TypeAlias = dict[str, Any]

_MAX_MODULES = 3
# Equivalent float32 computations may differ by this much.
_FLOAT32_NOISE = 1e-5


def targets_of(variant: Executable) -> list[Target]:
    """The variant's vendor backends with their options. Those that refused come first."""
    steps = {step.backend: step for step in steps_in(variant.main)}
    names = dict.fromkeys([*(refusal.backend for refusal in variant.summary.refusals), *steps])
    plugins = [
        discovery.plugin(name) for name in names if name in steps and name not in (HOST, TORCH)
    ]
    return [Target(plugin, plugin.options(steps[plugin.name].options)) for plugin in plugins]


def _imported(
    model: torch.nn.Module | ExportedProgram, method: Method, variant: Executable, call: Arguments
) -> Model:
    """Import the model with the method's dynamic axes, so that it has the same nodes."""
    if isinstance(model, ExportedProgram):
        return import_model(model)
    shapes: Any = ShapesCollection()
    variants = variants_of(method)
    for position, leaf in enumerate(method._dispatcher.general.convention.leaves(*call)):
        sizes = zip(*(each.arguments[position].shape for each in variants), strict=True)
        dynamic = {
            axis: Dim.AUTO
            for axis, seen in enumerate(sizes)
            if isinstance(seen[0], Sym)
            or len(set(seen)) > 1
            or all(size in each.sizes.values() for size, each in zip(seen, variants, strict=True))
        }
        if dynamic:
            shapes[leaf] = dynamic
    shapes = shapes if len(shapes) else None
    if variant.method == FORWARD:
        return import_model(model, *call, shapes)
    return import_methods(model, None, {variant.method: Example(*call, dynamic_shapes=shapes)})[0]


def _fixed_symbols(model: Model, variant: Executable) -> set[str]:
    """The model's dynamic sizes that are static in the variant."""
    pairs = zip(model.graph.inputs, variant.arguments, strict=False)
    axes = (axis for ours, its in pairs for axis in zip(ours.shape, its.shape, strict=False))
    return set(symbols(ours for ours, its in axes if variant.sizes and isinstance(its, int)))


def _placements(summary: Summary, targets: Sequence[Target]) -> list[tuple[Any, Target]]:
    """`Options.place` for the nodes that `place=` moved. A piece on `host` counts last."""
    placed = {refusal.node.name for refusal in summary.refusals if refusal.kind == "placed"}
    placements = []
    for target in HOST_TARGET, TORCH_TARGET, *targets:
        parts = (part for part in summary.partitions if part.backend == target.name)
        if names := placed & {node.name for part in parts for node in part.nodes}:
            placements.append((lambda node, names=names: node.origin.name in names, target))
    return placements


def _placement_groups(summary: Summary) -> list[Callable[[Node], bool]]:
    """The nodes of each backend. The plan lists nodes that a pass has fused under the same one."""
    listed = [(part.backend, node.name) for part in summary.partitions for node in part.nodes]

    def group(backend: str) -> Callable[[Node], bool]:
        others = {name for _, name in listed} - {name for own, name in listed if own == backend}
        return lambda node: node.origin.name not in others

    return list(map(group, dict.fromkeys(backend for backend, _ in listed)))


class Diagnosis:
    """The model, lowered again for one call with the variant's backends, refusals and ranges."""

    def __init__(
        self,
        model: torch.nn.Module | ExportedProgram,
        method: Method,
        variant: Executable,
        call: Arguments,
    ) -> None:
        summary = variant.summary
        vetoes = {
            (refusal.node.name, refusal.backend): Refused(refusal.reason)
            for refusal in summary.refusals
            if refusal.kind not in ("ran_in_float", "placed")
        }
        pinned = {r.node.name for r in summary.refusals if r.kind == "excluded"}

        def excluded(node: Node) -> Refused | None:
            return Refused("excluded", kind="excluded") if node.origin.name in pinned else None

        self._call, self._targets = pytree.tree_map(own_tensor, call), targets_of(variant)
        imported = _imported(model, method, variant, self._call)
        quantizing = summary.quantization is not None
        place = _placements(summary, self._targets)
        groups = _placement_groups(summary) if place else []
        run_passes(
            imported.graph,
            excluded,
            widen=bool(self._targets),
            quantizing=quantizing,
            groups=groups,
        )
        self._float, self._batch = imported.graph, batch_of(imported, *self._call)
        report = summary.quantization
        self._l2 = report is not None
        quantized = report and quantized_layers(
            self._float, report, self._targets, excluded, variant.weights
        )
        if quantized:
            imported = dataclasses.replace(imported, graph=quantized.graph())
        if fixed := _fixed_symbols(imported, variant):
            imported = with_fixed_sizes(imported, {n: self._batch.sizes[n] for n in fixed})
        options = Options(vendors=self._targets, excluded=excluded, place=place, vetoes=vetoes)
        self._plan = partition_model(imported, options)
        if any(note.startswith(SPLIT_NOTE) for part in summary.partitions for note in part.notes):
            (self._plan,) = build_program(Planned([self._plan], options), verify=False)[0].variants
        self._nodes = {n.name: n for part in self._plan.summary().partitions for n in part.nodes}
        self.layers = tuple(
            LayerDeviation(self._nodes[name], alone, cumulative)
            for name, alone, cumulative in (quantized.errors(self._batch) if quantized else ())
            if name in self._nodes
        )

    def explain(
        self, actual: Outcome, expected: Outcome, reproducer: str | os.PathLike[str] | None
    ) -> Finding:
        """Why the program's outcome is not the model's, when both start from the same state."""
        sizes = self._batch.sizes
        reference = reference_values(self._plan.region, self._batch.inputs, sizes)
        faults: dict[Claim, Fault] = {}
        drifting = []
        for part in self._plan.region.partitions():
            if part.backend != TORCH and all(value in reference for value in part.outputs):
                verifier = Verifier(part, reference, sizes)
                if (error := verifier.whole_error()) > verifier.tolerance:
                    faults |= verifier.find_faults(error)
                    drifting.append(verifier)
        if faults:
            first, fault = next(iter(faults.items()))
            return self._finding_at("wrong op", first, str(fault.refusal)) | {
                "exclusion": _exclusion([self._nodes[c.root.origin.name] for c in faults]),
                "reproducer": save_reproducer(fault.claims, reference, sizes, reproducer),
            }
        if finding := self._model_mismatch(actual, expected):
            return finding
        if self.layers:
            worst = max(self.layers, key=lambda layer: layer.alone).node
            return {
                "cause": "quantization",
                "node": worst,
                "backend": self._targets[0].name,
                "detail": "the engine is right; set max_error, or calibrate on such inputs",
                "exclusion": _exclusion([worst]),
            }
        if drifting:
            claim = drifting[0].first_to_drift()
            detail = "each node is right alone; their rounding passes the tolerance here"
            return self._finding_at("rounding", claim, drifting[0].overflow_in(claim) or detail)
        detail = "each partition is right alone; the model amplifies their rounding"
        return {"cause": "rounding", "detail": detail}

    def _model_mismatch(self, actual: Outcome, expected: Outcome) -> Finding | None:
        """Whether a changed model or the export explains at least half of the error."""
        share = max(actual.error_against(expected, self._l2) / 2, _FLOAT32_NOISE)
        # Weights cannot be compared: what is folded depends on the state and the example sizes.
        replica = Program(
            *build_program(Planned([self._plan], self._plan.options), verify=False)[1],
            simulate=True,
        )
        outcome = program_outcome(replica, self._plan.model.method, self._call)
        if outcome.error_against(actual, self._l2) >= share:
            detail = "this model, lowered now, gives other results than the program; lower it again"
            return {"cause": "another model", "detail": detail}
        outputs = evaluate(self._float, self._batch.inputs, self._batch.sizes)
        got, wanted = (list(filter(torch.is_tensor, x)) for x in (outputs, expected.results))
        if error_of(got[: len(wanted)], wanted, self._l2) >= share:
            detail = (
                "the exported graph differs from the model even in PyTorch; look for autocast, "
                "or for code that acts otherwise while it is exported"
            )
            return {"cause": "export", "detail": detail}
        return None

    def _finding_at(self, cause: str, claim: Claim, detail: str) -> Finding:
        node = self._nodes[claim.root.origin.name]
        return {"cause": cause, "node": node, "backend": claim.backend, "detail": detail}


def _exclusion(nodes: Sequence[PlanNode]) -> dict[str, list[str]]:
    """A few modules if that covers the nodes, and else their ops."""
    modules = list(dict.fromkeys(node.module for node in nodes))
    if all(modules) and len(modules) <= _MAX_MODULES:
        return {"exclude_modules": modules}
    return {"exclude_ops": list(dict.fromkeys(node.op for node in nodes))}
