"""Trials of quantized ops. The oracle is PyTorch's run of the same quantized graph."""

from collections.abc import Sequence

from offramp._compiler.compare import QUANTIZED_TOLERANCE, relative_error
from offramp._compiler.importer.entry import import_model
from offramp._compiler.options import Options
from offramp._compiler.pipeline import build_program, plan_program
from offramp._compiler.quantize.quantizer import NothingToQuantize
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import with_whole_graph
from offramp._plugin.discovery import ConfiguredBackend, plugin
from offramp._program import Program
from offramp.testing._sample import Sample
from offramp.testing._trial import Finding, Trial, precision_of

_WORST_FIRST = ("wrong", "refused", "delegated", "no-op")


class QuantizedTrial(Trial):
    """With `by_scheme` the samples are float layers, and each gets its worst scheme's finding."""

    def __init__(self, samples: Sequence[Sample], by_scheme: bool) -> None:
        super().__init__(samples)
        self._by_scheme = by_scheme

    def _run(self, backend: ConfiguredBackend) -> list[Finding]:
        schemes = list(plugin(backend.name).backend.schemes) if self._by_scheme else [None]
        runs, reason = [], "the backend declares no scheme"
        for scheme in schemes:
            try:
                runs.append(self._run_scheme(backend, scheme))
            except NothingToQuantize as error:
                reason = str(error)
        if not runs:
            return [Finding("refused", reason)] * len(self.samples)
        return [
            min(findings, key=lambda finding: _WORST_FIRST.index(finding.outcome))
            for findings in zip(*runs, strict=True)
        ]

    def _run_scheme(self, backend: ConfiguredBackend, scheme: str | None) -> list[Finding]:
        calibration = [(self._inputs(),)] if scheme else None
        options = Options(
            vendors=with_whole_graph(backend), quantize=scheme, calibration=calibration
        )
        plan = plan_program([import_model(self.exported)], options)
        expected = [results[0] for results in self.expected]
        if scheme:
            expected = evaluate(
                plan.variants[0].model.graph, [x for xs in self._inputs() for x in xs], {}
            )
        program = Program(*build_program(plan, verify=False)[1], simulate=True, threads=1)
        actual = [results[0] for results in self._call(program)]
        in_float = {
            self._place(refusal.node.module)[0]: f"{refusal.node.op}: {refusal.reason}"
            for refusal in program.plan.refusals
            if refusal.backend == backend.name and refusal.kind == "ran_in_float"
        }
        findings = []
        for index, (finding, where) in enumerate(self._placements(program.plan, backend.name)):
            if self._by_scheme:
                tolerance = max(QUANTIZED_TOLERANCE, precision_of(backend).tolerance)
            else:
                # One op on exact integers: only its own rounding may go to the other neighbour.
                step = self.samples[index].kwargs["scale"]
                tolerance = 1.5 * step / float(expected[index].abs().max())
            error = relative_error(actual[index], expected[index])
            if not error <= tolerance:
                detail = f"error {error:.2g} against a tolerance of {tolerance:.2g} (on {where})"
                finding = Finding("wrong", detail)
            elif index in in_float:
                finding = Finding("refused", in_float[index])
            if scheme and finding.detail:
                finding = finding._replace(detail=f"quantize={scheme!r}: {finding.detail}")
            findings.append(finding)
        return findings
