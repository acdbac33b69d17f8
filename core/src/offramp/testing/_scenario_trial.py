"""Trials of samples that are called several times, with the run-time checks that users have."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.export import Dim

from offramp._compiler.importer.entry import import_model
from offramp._compiler.options import Options
from offramp._compiler.pipeline import build_program, plan_program
from offramp._compiler.targets import with_whole_graph
from offramp._errors import EngineError, InputError
from offramp._plugin.discovery import ConfiguredBackend
from offramp._program import Program, load
from offramp.testing._judge import Precision, judge
from offramp.testing._sample import Sample, SampleModule, seeded
from offramp.testing._trial import Finding, Trial, first_line


class _Call(NamedTuple):
    """One call, whose sample holds the state before it, and PyTorch's results or its error."""

    label: str
    sample: Sample
    expected: list[Any] | Exception


class ScenarioTrial(Trial):
    """Each sample in turn makes its calls, while the others of the model repeat their first."""

    checks_ranges = True

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__(samples)
        self._calls = [list(_eager_calls(sample)) for sample in self.samples]

    def _dynamic_shapes(self) -> Any:
        shapes = [_dynamic_axes(sample, f"n{i}") for i, sample in enumerate(self.samples)]
        return (shapes,) if any(map(any, shapes)) else None

    def _program(self, backend: ConfiguredBackend) -> Program:
        options = Options(vendors=with_whole_graph(backend))
        planned = plan_program([import_model(self.exported)], options)
        return Program(*build_program(planned, verify=False)[1], simulate=True, threads=1)

    def _run(self, backend: ConfiguredBackend) -> list[Finding]:
        program = self._program(backend)
        precisions = self._precisions(program.plan, backend)
        findings = []
        for index, (placed, where) in enumerate(self._placements(program.plan, backend.name)):
            # Judged after the last call, in case a call overwrites the results of an earlier one.
            made = list(self._make_calls(program, index))
            found = [_finding(call, actual, precisions[index]) for call, actual in made]
            wrong = next((each for each in found if each.outcome == "wrong"), None)
            if wrong:
                wrong = wrong._replace(detail=f"{wrong.detail} (on {where})")
                findings.append(self._unless_export_differs(wrong, index))
            else:
                refused = next((each for each in found if each.outcome == "refused"), placed)
                leniency = next((each.leniency for each in found if each.leniency), "")
                findings.append(refused._replace(leniency=leniency))
        return findings

    def _make_calls(self, program: Program, index: int) -> Iterator[tuple[_Call, Any]]:
        def make(call: _Call) -> tuple[_Call, Any]:
            inputs = self._inputs()
            inputs[index] = call.sample.inputs()
            try:
                return call, [*seeded(program, inputs)[index], *inputs[index]]
            except (InputError, EngineError) as error:
                if call is first or not (call.sample.may_raise or _raises(call)):
                    raise
                return call, error

        first, *later = self._calls[index]
        program.reset()
        yield make(first)
        state = program.get_state()
        yield from map(make, later)
        if state and later:
            program.set_state(state)
            yield make(later[0]._replace(label=f"{later[0].label} again, after set_state"))
            program.reset()
            yield make(first._replace(label=f"{first.label} again, after reset"))


class SavedTrial(ScenarioTrial):
    """Calls the program as a device does: loaded from a file, and on the default threads."""

    def _program(self, backend: ConfiguredBackend) -> Program:
        with tempfile.TemporaryDirectory() as folder:
            super()._program(backend).save(path := Path(folder, "model.offramp"))
            return load(path, simulate=True)


def _raises(call: _Call) -> bool:
    return isinstance(call.expected, Exception)


def _finding(call: _Call, actual: list[Any] | Exception, precision: Precision) -> Finding:
    if isinstance(call.expected, Exception):
        if isinstance(actual, Exception):
            return Finding("delegated")
        problem = f"returns a result where PyTorch raises {first_line(call.expected)}"
        return Finding("wrong", f"{call.label}: {problem}; raise InputError")
    if isinstance(actual, Exception):
        return Finding("refused", f"{call.label}: {first_line(actual)}")
    verdict = judge(call.sample, actual, call.expected, precision)
    if verdict.fault:
        return Finding("wrong", f"{call.label}: {verdict.fault}")
    return Finding("delegated", leniency=verdict.leniency)


def _eager_calls(sample: Sample) -> Iterator[_Call]:
    function = sample.function
    for number, args in enumerate((sample.args, *sample.later), 1):
        current = dataclasses.replace(sample, function=function, args=args)
        module, inputs = SampleModule(current), current.inputs()
        expected: list[Any] | Exception
        try:
            expected = [*seeded(module, inputs), *inputs]
            function = module.function
        except (IndexError, RuntimeError) as error:
            expected = error
        yield _Call(f"call {number}", current, expected)


def _dynamic_axes(sample: Sample, prefix: str) -> list[dict[int, Any] | None]:
    """For each input, the axes whose size varies. Those that vary alike share a `Dim`."""
    calls = [dataclasses.replace(sample, args=args) for args in (sample.args, *sample.later)]
    dims: dict[tuple[int, ...], Any] = {}
    found: list[dict[int, Any] | None] = []
    for tensors in zip(*(call.inputs(lambda x: x) for call in calls), strict=True):
        axes = {}
        for axis, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True)):
            if min(sizes) < max(sizes):
                dim = Dim(f"{prefix}_{len(dims)}", min=min(sizes), max=max(sizes))
                axes[axis] = dims.setdefault(sizes, dim)
        found.append(axes or None)
    return found
