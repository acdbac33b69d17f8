"""Exports some samples as one module, and lowers, runs and judges it on each backend."""

import contextlib
import dataclasses
import re
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offramp._compiler.importer.entry import import_model
from offramp._compiler.importer.export import export
from offramp._compiler.options import Options
from offramp._compiler.pipeline import Partitioned, build_program, plan_program
from offramp._compiler.targets import with_whole_graph
from offramp._compiler.verify.verifier import Verifier, reference_values
from offramp._errors import OfframpError
from offramp._ir.quantized_nodes import QUANTIZE
from offramp._plugin.discovery import HOST, TORCH, ConfiguredBackend, plugin
from offramp._program import Plan, Program
from offramp._runtime.float_range import unchecked
from offramp.testing._judge import Precision, Verdict, is_identity, judge
from offramp.testing._results import Outcome
from offramp.testing._sample import Batch, Sample, seeded

_PATH = re.compile(r"calls\.(\d+)(\.convs\.)?")


class Finding(NamedTuple):
    """The fields of a `Result` that a trial decides."""

    outcome: Outcome
    detail: str = ""
    leniency: str = ""


class Unexportable(OfframpError):
    """PyTorch cannot run or export the samples, or they cannot share a module."""


class Trial:
    """The export and PyTorch's results, which all backends share."""

    # Whether a value beyond the backend's declared range raises an error, as it does for users.
    checks_ranges = False

    def __init__(self, samples: Sequence[Sample]) -> None:
        try:
            _require_dense([x for sample in samples for x in sample.tensors()])
            self.samples = samples = [sample.between_convs() for sample in samples]
            self.expected = [sample.eager() for sample in samples]
            _require_dense([x for results in self.expected for x in results])
            self.exported = export(Batch(samples), (self._inputs(),), None, self._dynamic_shapes())
        except Exception as error:
            raise Unexportable(first_line(error.__cause__ or error)) from error
        tags = (
            tag for node in self.exported.graph.nodes for tag in getattr(node.target, "tags", ())
        )
        if len(samples) > 1 and torch.Tag.nondeterministic_seeded in tags:
            raise Unexportable("random calls would share one generator")
        self._identities = [is_identity(s) for s in samples]
        self._without_vendor: list[Verdict] | None = None

    def _dynamic_shapes(self) -> Any:
        return None

    def run(self, backend: ConfiguredBackend) -> list[Finding]:
        """A finding for each sample. An exception counts as a crash of all of them."""
        try:
            with contextlib.nullcontext() if self.checks_ranges else unchecked():
                return self._run(backend)
        except Exception as error:
            frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1:]
            place = "".join(f" (in {f.filename}:{f.lineno})" for f in frame)
            finding = Finding("crashed", first_line(error) + place)
            return [self._unless_export_differs(finding, i) for i in range(len(self.samples))]

    def _run(self, backend: ConfiguredBackend) -> list[Finding]:
        planned = plan_program(
            [import_model(self.exported)], Options(vendors=with_whole_graph(backend))
        )
        (partitioned,) = planned.variants
        plan = Plan(partitioned.summary())
        used = any(partition.backend == backend.name for partition in plan.partitions)
        verdicts = None if used else self._without_vendor
        if verdicts is None:
            program = Program(*build_program(planned, verify=False)[1], simulate=True, threads=1)
            verdicts = self._verdicts(self._call(program), program.plan, backend)
            if any(v.unstable for v in verdicts) and _is_right_in_parts(partitioned, backend):
                excused = Verdict(leniency="rounded before a steep step")
                verdicts = [excused if verdict.unstable else verdict for verdict in verdicts]
            # A vendor's compiler may have vetoed nodes.
            plan = program.plan
            if not used:
                self._without_vendor = verdicts
        placements = self._placements(plan, backend.name)
        return [
            self._unless_export_differs(Finding("wrong", f"{verdict.fault} (on {where})"), i)
            if verdict.fault
            else finding._replace(leniency=verdict.leniency)
            for i, (verdict, (finding, where)) in enumerate(zip(verdicts, placements, strict=True))
        ]

    def _verdicts(
        self, actual: list[list[Any]], plan: Plan, backend: ConfiguredBackend
    ) -> list[Verdict]:
        precisions, verdicts = self._precisions(plan, backend), []
        for index, in_torch in enumerate(self._ops_on(plan, TORCH)):
            sample = self.samples[index]
            verdict = judge(sample, actual[index], self.expected[index], precisions[index])
            # Only a sample that runs partly in PyTorch can be excused as unstable.
            verdicts.append(verdict._replace(unstable=verdict.unstable and bool(in_torch)))
        return verdicts

    def _precisions(self, plan: Plan, backend: ConfiguredBackend) -> list[Precision]:
        """For each sample, the backend's precision if it has a part in it, or else `host`'s."""
        declared, exact = precision_of(backend), precision_of(ConfiguredBackend(HOST, None))
        # Whether `x / scale` is a half depends on the precision that it is computed in.
        return [
            dataclasses.replace(declared, any_tie=declared.is_half and QUANTIZE in ops)
            if ops
            else exact
            for ops in self._ops_on(plan, backend.name)
        ]

    def _ops_on(self, plan: Plan, backend: str) -> list[set[str]]:
        ops: list[set[str]] = [set() for _ in self.samples]
        for partition in plan.partitions:
            for node in partition.nodes if partition.backend == backend else ():
                ops[self._place(node.module)[0]].add(node.op)
        return ops

    def _inputs(self) -> list[list[Tensor]]:
        return [sample.inputs() for sample in self.samples]

    def _call(self, program: Any) -> list[list[Any]]:
        inputs = self._inputs()
        results = seeded(program, inputs)
        return [[*result, *given] for result, given in zip(results, inputs, strict=True)]

    def _place(self, module: str) -> tuple[int, bool]:
        """The sample that a node belongs to, and whether it is a convolution around it."""
        found = _PATH.match(module)
        if found:
            return int(found[1]), bool(found[2])
        if len(self.samples) > 1:
            raise LookupError(f"a node has the module path {module!r}, which names no sample")
        return 0, False

    def _placements(self, plan: Plan, backend: str) -> list[tuple[Finding, str]]:
        """Each sample's outcome if it is right, and the backends that ran it."""
        owners: dict[int, set[str]] = defaultdict(set)
        for partition in plan.partitions:
            for node in partition.nodes:
                index, is_conv = self._place(node.module)
                if not is_conv:
                    owners[index].add(partition.backend)
        reasons: dict[int, str] = {}
        for refusal in plan.refusals:
            index, is_conv = self._place(refusal.node.module)
            if refusal.backend == backend and not is_conv:
                reasons.setdefault(index, f"{refusal.node.op}: {refusal.reason}")

        placements = []
        for index, identity in enumerate(self._identities):
            where = " and ".join(sorted(owners[index])) or "no backend"
            if identity or not owners[index]:
                finding = Finding("no-op")
            elif owners[index] == {backend}:
                finding = Finding("delegated")
            else:
                finding = Finding("refused", reasons.get(index, f"runs on {where}"))
            placements.append((finding, where))
        return placements

    def _unless_export_differs(self, fault: Finding, index: int) -> Finding:
        """`fault`, unless PyTorch's own run of the exported program is already wrong."""
        if len(self.samples) > 1:
            return fault
        sample, exact = self.samples[index], precision_of(ConfiguredBackend(HOST, None))
        try:
            # A new export, since a run may change the state of this one.
            (actual,) = self._call(export(Batch([sample]), (self._inputs(),)).module())
            difference = judge(sample, actual, self.expected[index], exact).fault
        except Exception as error:
            difference = first_line(error)
        if difference:
            return Finding("unexportable", f"PyTorch's export differs from eager: {difference}")
        return fault


def _is_right_in_parts(plan: Partitioned, backend: ConfiguredBackend) -> bool:
    """Whether each of the backend's partitions is right on PyTorch's own inputs to it."""
    model, tolerance = plan.model, precision_of(backend).tolerance
    if model.examples is None:
        return False
    ours = [part for part in plan.region.partitions() if part.backend == backend.name]
    reference = reference_values(plan.region, model.examples, model.sizes)
    return all(Verifier(part, reference, model.sizes).whole_error() <= tolerance for part in ours)


def precision_of(backend: ConfiguredBackend) -> Precision:
    declared = plugin(backend.name).backend
    tolerance, largest = declared.tolerance, declared.max_magnitude
    return Precision(
        tolerance(backend.options) if callable(tolerance) else tolerance,
        largest(backend.options) if callable(largest) else largest,
        declared.propagates_nan,
    )


def _require_dense(items: list[Any]) -> None:
    if any(isinstance(item, Tensor) and item.layout != torch.strided for item in items):
        raise TypeError("a program's inputs and results are dense tensors")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:500]
