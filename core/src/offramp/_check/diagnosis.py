"""Finds where a program parts from its model.

A payload does not show what is inside it. So the model is partitioned again as the program's plan
says, and ranges of each partition are built and run on PyTorch's values, as `verify` does.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from offramp._api import prepare
from offramp._check.report import CheckReport, LayerError
from offramp._check.reproducer import save_reproducer
from offramp._ir.dims import Sym
from offramp._ir.graph import Graph, Node, drop_dead_nodes
from offramp._ir.summary import PlanNode, QuantizationReport, Summary
from offramp._ir.values import Value
from offramp._lowering.claims import Policy
from offramp._lowering.job import Job
from offramp._lowering.recording import Claim, Target
from offramp._lowering.reference import evaluate, reference_values
from offramp._lowering.veto import Examiner, Fault
from offramp._plugin import discovery
from offramp._plugin.discovery import HOST, TORCH
from offramp._quantize.calibration import batch_of, relative_l2
from offramp._quantize.groups import IN_FLOAT, fold_clamps
from offramp._quantize.quantizer import value_names
from offramp._quantize.ranges import per_tensor
from offramp._quantize.rewrite import Rewriter
from offramp._runtime.blocks import steps_in
from offramp._runtime.program import Program

_MOST_MODULES = 3


def targets_of(program: Program) -> list[Target]:
    """The program's vendor backends with their options. Those that refused come first."""
    steps = {step.backend: step for step in steps_in(program._executable.main)}
    names = dict.fromkeys([*(refusal.backend for refusal in program.plan.refusals), *steps])
    plugins = [
        discovery.plugin(name) for name in names if name in steps and name not in (HOST, TORCH)
    ]
    return [Target(plugin, plugin.options(steps[plugin.name].options)) for plugin in plugins]


def _dynamic_shapes(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Leaves open the axes that the program does, so that the export has the same nodes."""
    executable = program._executable
    if not executable.signature.symbols:
        return None
    axes = {
        id(leaf): {axis: Dim.AUTO for axis, size in enumerate(value.shape) if isinstance(size, Sym)}
        for leaf, value in zip(
            program._convention.leaves(args, kwargs), executable.main.inputs, strict=False
        )
    }
    by_position, by_name = pytree.tree_map(lambda leaf: axes.get(id(leaf)) or None, (args, kwargs))
    return (
        dict(zip(executable.signature.positional, by_position, strict=False)) | by_name
        if kwargs
        else by_position
    )


class Diagnosis:
    def __init__(
        self,
        model: torch.nn.Module | ExportedProgram,
        program: Program,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        refusals = [r for r in program.plan.refusals if not r.reason.startswith(IN_FLOAT)]
        self._pinned = {
            r.node.name: r.reason for r in refusals if r.reason.startswith("excluded by")
        }
        self._program, self._targets = program, targets_of(program)
        if isinstance(model, ExportedProgram):
            imported = prepare(model, None, None, None, self._excluded)
        else:
            imported = prepare(
                model, args, kwargs, _dynamic_shapes(program, args, kwargs), self._excluded
            )
        self._batch = batch_of(imported, args, kwargs)
        self._float, self._layers = imported.graph, list[Node]()
        if report := program.plan.quantization:
            imported = dataclasses.replace(imported, graph=self._quantized(report))
        vetoes = {(refusal.node.name, refusal.backend): refusal.reason for refusal in refusals}
        host = Target(discovery.plugin(HOST), discovery.backend(HOST).options)
        self._job = Job(
            imported, Policy(self._targets, host, self._excluded, vetoes=vetoes), True, None
        )
        self._nodes = {n.name: n for part in self._job.summary.partitions for n in part.nodes}
        self._reference = reference_values(self._job.region, self._batch.inputs, self._batch.sizes)

    def _excluded(self, node: Node) -> str | None:
        return self._pinned.get(node.origin.name)

    def _quantized(self, report: QuantizationReport) -> Graph:
        """The graph that `quantize=` made, from the ranges that the program kept."""
        schemes = (target.plugin.backend.schemes.get(report.scheme) for target in self._targets)
        scheme = next(filter(None, schemes), None)
        if scheme is None:
            return self._float
        self._rewriter = Rewriter(self._float, scheme, self._excluded)
        values = {name: value for value, name in value_names(self._float).items()}
        self._ranges = {
            values[name]: per_tensor(scale, zero_point, str(scheme.activations), values[name].rank)
            for name, scale, zero_point in report._ranges
            if name in values
        }
        if self._rewriter.is_static and not self._ranges.keys() >= set(
            self._rewriter.activations()
        ):
            return self._float
        self._layers = [
            n for n in self._rewriter.layers if n.origin.name not in report.float_layers
        ]
        graph = self._rewriter.rewrite(set(self._layers), self._ranges)
        fold_clamps(graph)
        return graph

    def _layer_errors(self) -> Iterator[LayerError]:
        if not self._layers:
            return
        inputs, sizes = self._batch.inputs, self._batch.sizes
        clean, rounded = dict[Value, Any](), dict[Value, Any]()
        evaluate(self._float, inputs, sizes, clean.__setitem__)
        evaluate(
            self._rewriter.rewrite(set(self._layers), self._ranges),
            inputs,
            sizes,
            rounded.__setitem__,
        )
        for layer in self._layers:
            (result,), operands = layer.results(), layer.operands()
            graph = Graph(operands, self._rewriter.rewrite({layer}, self._ranges).nodes, [result])
            alone = evaluate(_between(graph), [clean[value] for value in operands], sizes)
            errors = (relative_l2([got], [[clean[result]]]) for got in (alone, [rounded[result]]))
            if layer.origin.name in self._nodes:
                yield LayerError(self._nodes[layer.origin.name], *errors)

    def explain(
        self, report: CheckReport, reproducer: str | os.PathLike[str] | None
    ) -> CheckReport:
        report = dataclasses.replace(report, layers=tuple(self._layer_errors()))
        if report.error <= report.tolerance:
            return report
        culprits: dict[Claim, Fault] = {}
        drifting = []
        for part in self._job.region.partitions():
            if part.backend != TORCH and all(value in self._reference for value in part.outputs):
                examiner = Examiner(
                    part, self._job.targets[part.backend], self._reference, self._batch.sizes
                )
                if (error := examiner.whole_error()) > examiner.tolerance:
                    culprits |= examiner.culprits(error)
                    drifting.append(examiner)
        if culprits:
            first, fault = next(iter(culprits.items()))
            return dataclasses.replace(
                self._blaming(report, "wrong op", first, fault.reason.removeprefix("verify: ")),
                exclusion=_exclusion([self._nodes[claim.root.origin.name] for claim in culprits]),
                reproducer=save_reproducer(
                    fault.claims, self._reference, self._batch.sizes, reproducer
                ),
            )
        # With state or dynamic sizes, even the right model may lower to other constants by now.
        executable = self._program._executable
        repeatable = not (executable.state or executable.signature.symbols)
        if (repeatable or not (report.layers or drifting)) and not self._lowers_alike():
            detail = "the program has other weights, nodes or state than this model; lower it again"
            return dataclasses.replace(report, cause="another model", detail=detail)
        if report.layers:
            worst = max(report.layers, key=lambda layer: layer.alone).node
            detail = "the engine is right; set max_error, or calibrate on such inputs"
            return dataclasses.replace(
                report,
                cause="quantization",
                node=worst,
                backend=self._targets[0].name,
                detail=detail,
                exclusion=_exclusion([worst]),
            )
        if drifting:
            claim = drifting[0].first_to_drift()
            detail = "each node is right alone; their rounding passes the tolerance here"
            return self._blaming(
                report, "rounding", claim, drifting[0].beyond_range(claim) or detail
            )
        detail = "each partition is right alone; the model amplifies their rounding"
        return dataclasses.replace(report, cause="rounding", detail=detail)

    def _blaming(self, report: CheckReport, cause: str, claim: Claim, detail: str) -> CheckReport:
        node = self._nodes[claim.root.origin.name]
        return dataclasses.replace(
            report, cause=cause, node=node, backend=claim.backend, detail=detail
        )

    def _lowers_alike(self) -> bool:
        """Whether this model gives the program's own weights and state."""
        again, executable = self._job.lower(verify=False), self._program._executable
        states = zip(again.state.values(), self._program._state, strict=False)
        return (
            sorted(again.weights._checksums) == sorted(executable.weights._checksums)
            and all(np.array_equal(value.data, current) for value, current in states)
            and _ops(again.summary) == _ops(executable.summary)
        )


def _ops(summary: Summary) -> list[str]:
    return sorted(node.op for partition in summary.partitions for node in partition.nodes)


def _between(graph: Graph) -> Graph:
    """Without the nodes that compute its inputs, or that its outputs do not need."""
    graph.nodes = [
        dataclasses.replace(n) for n in graph.nodes if set(graph.inputs).isdisjoint(n.outputs)
    ]
    drop_dead_nodes(graph)
    return graph


def _exclusion(nodes: Sequence[PlanNode]) -> dict[str, list[str]]:
    """A few modules if that covers the nodes, and else their ops."""
    modules = list(dict.fromkeys(node.module for node in nodes))
    if all(modules) and len(modules) <= _MOST_MODULES:
        return {"exclude_modules": modules}
    return {"exclude_ops": list(dict.fromkeys(node.op for node in nodes))}
