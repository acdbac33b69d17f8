"""Finds where a program parts from its model.

A payload does not show what is inside it. So the model is partitioned again as the program's plan
says, and ranges of each partition are built and run on PyTorch's values, as `verify` does.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from offramp._api import prepare
from offramp._check.layers import quantized_layers
from offramp._check.outcome import Call, Outcome, error_of, program_outcome
from offramp._check.report import LayerDeviation
from offramp._check.reproducer import save_reproducer
from offramp._frontend.export import own_tensor
from offramp._frontend.model import Model
from offramp._ir.dims import Sym
from offramp._ir.graph import Node
from offramp._ir.summary import PlanNode
from offramp._lowering.claims import Policy
from offramp._lowering.job import Job
from offramp._lowering.recording import Claim, Target
from offramp._lowering.reference import evaluate, reference_values
from offramp._lowering.veto import Examiner, Fault
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH
from offramp._quantize.calibration import batch_of
from offramp._quantize.groups import IN_FLOAT
from offramp._runtime.blocks import steps_in
from offramp._runtime.program import Program

# Some fields of a `CheckReport`.
Finding: TypeAlias = dict[str, Any]

_MOST_MODULES = 3
# Two spellings of one computation in float32 may be this far apart.
_SAME = 1e-5


def targets_of(program: Program) -> list[Target]:
    """The program's vendor backends with their options. Those that refused come first."""
    steps = {step.backend: step for step in steps_in(program._executable.main)}
    names = dict.fromkeys([*(refusal.backend for refusal in program.plan.refusals), *steps])
    plugins = [
        discovery.plugin(name) for name in names if name in steps and name not in (HOST, TORCH)
    ]
    return [Target(plugin, plugin.options(steps[plugin.name].options)) for plugin in plugins]


def _imported(
    model: torch.nn.Module | ExportedProgram,
    program: Program,
    call: Call,
    excluded: Callable[[Node], object],
) -> Model:
    """The axes that the program leaves open stay open, so that the export has the same nodes."""
    if isinstance(model, ExportedProgram):
        return prepare(model, None, None, None, excluded)
    shapes: Any = ShapesCollection()
    leaves = program._convention.leaves(*call)
    for leaf, value in zip(leaves, program._executable.main.inputs, strict=False):
        if value.is_dynamic:
            shapes[leaf] = {
                i: Dim.AUTO for i, dim in enumerate(value.shape) if isinstance(dim, Sym)
            }
    return prepare(model, *call, shapes if len(shapes) else None, excluded)


class Diagnosis:
    """The model, lowered again for one call with the program's backends, refusals and ranges."""

    def __init__(
        self, model: torch.nn.Module | ExportedProgram, program: Program, call: Call
    ) -> None:
        refusals = [r for r in program.plan.refusals if not r.reason.startswith(IN_FLOAT)]
        pinned = {r.node.name: r.reason for r in refusals if r.reason.startswith("excluded by")}
        vetoes = {(refusal.node.name, refusal.backend): refusal.reason for refusal in refusals}

        def excluded(node: Node) -> str | None:
            return pinned.get(node.origin.name)

        self._call, self._targets = pytree.tree_map(own_tensor, call), targets_of(program)
        imported = _imported(model, program, self._call, excluded)
        self._float, self._batch = imported.graph, batch_of(imported, *self._call)
        report = program.plan.quantization
        self._l2 = report is not None
        quantized = report and quantized_layers(self._float, report, self._targets, excluded)
        if quantized:
            imported = dataclasses.replace(imported, graph=quantized.graph())
        host = Target(discovery.plugin(HOST), discovery.backend(HOST).options)
        policy = Policy(self._targets, host, excluded, vetoes=vetoes)
        self._job = Job(imported, policy, True, None)
        self._nodes = {n.name: n for part in self._job.summary.partitions for n in part.nodes}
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
        reference = reference_values(self._job.region, self._batch.inputs, sizes)
        culprits: dict[Claim, Fault] = {}
        drifting = []
        for part in self._job.region.partitions():
            if part.backend != TORCH and all(value in reference for value in part.outputs):
                examiner = Examiner(part, self._job.targets[part.backend], reference, sizes)
                if (error := examiner.whole_error()) > examiner.tolerance:
                    culprits |= examiner.culprits(error)
                    drifting.append(examiner)
        if culprits:
            first, fault = next(iter(culprits.items()))
            return self._blaming("wrong op", first, fault.reason.removeprefix("verify: ")) | {
                "exclusion": _exclusion([self._nodes[c.root.origin.name] for c in culprits]),
                "reproducer": save_reproducer(fault.claims, reference, sizes, reproducer),
            }
        if finding := self._before_the_engine(actual, expected):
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
            return self._blaming("rounding", claim, drifting[0].beyond_range(claim) or detail)
        detail = "each partition is right alone; the model amplifies their rounding"
        return {"cause": "rounding", "detail": detail}

    def _before_the_engine(self, actual: Outcome, expected: Outcome) -> Finding | None:
        """A cause that accounts for half of the error, and has nothing to do with rounding."""
        share = max(actual.error_against(expected, self._l2) / 2, _SAME)
        # Weights cannot be compared: what is folded depends on the state and the example sizes.
        twin = Program(self._job.lower(verify=False), simulate=True)
        if program_outcome(twin, self._call).error_against(actual, self._l2) >= share:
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

    def _blaming(self, cause: str, claim: Claim, detail: str) -> Finding:
        node = self._nodes[claim.root.origin.name]
        return {"cause": cause, "node": node, "backend": claim.backend, "detail": detail}


def _exclusion(nodes: Sequence[PlanNode]) -> dict[str, list[str]]:
    """A few modules if that covers the nodes, and else their ops."""
    modules = list(dict.fromkeys(node.module for node in nodes))
    if all(modules) and len(modules) <= _MOST_MODULES:
        return {"exclude_modules": modules}
    return {"exclude_ops": list(dict.fromkeys(node.op for node in nodes))}
