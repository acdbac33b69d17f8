"""Writes the file, tries it in ExecuTorch's runtime, and finds the node that fails."""

import bisect
import dataclasses
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch

from offramp._compiler.compare import QUANTIZED_TOLERANCE, relative_error
from offramp._compiler.pipeline import Partitioned, Planned, build_program
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import TORCH_TARGET
from offramp._errors import EngineError, OfframpError
from offramp._integrations.executorch import ids, runner
from offramp._integrations.executorch.calls import (
    Body,
    Delegated,
    calls_of,
    describe,
    require_short_loops,
)
from offramp._integrations.executorch.methods import method_names
from offramp._integrations.executorch.module import serialize, with_literals
from offramp._integrations.executorch.shapes import leaves_of, require_bounds
from offramp._ir.executable import Tree
from offramp._ir.graph import Graph
from offramp._ir.summary import Summary
from offramp._ir.values import Value
from offramp._plugin.child import ChildProcess
from offramp._program import Plan

_RUNTIME = ChildProcess("ExecuTorch's runtime")
_TRIAL_SECONDS = 1800
# An error of this many tolerances is a fault, and not rounding that builds up.
_FAULT_FACTOR = 20
_REASON_LENGTH = 400


def write(
    planned: Planned, file: BinaryIO, verify: bool | None, constants: Mapping[str, Any]
) -> Plan:
    """Lower the plan into `file`, which has a name. The plan's notes say what the trial found."""
    names = method_names([plan.model for plan in planned.variants], constants)
    for name, plan in zip(names, planned.variants, strict=True):
        with _in_method(name, names):
            _require_writable(plan)
    planned, executables = build_program(planned, verify)
    summaries = [each.summary for each in executables]
    trials = [
        _Trial(name, plan, calls_of(plan, each, name), runs=verify is not False)
        for name, plan, each in zip(names, planned.variants, executables, strict=True)
    ]
    del executables
    try:
        kernels = _serialize({t.name: (t.model, t.main) for t in trials}, constants, file)
    except EngineError as failure:
        for trial in trials:
            with _in_method(trial.name, names):
                if len(trials) == 1 or not trial.serializes_alone():
                    raise trial.error_at_first_failure(failure) from failure
        reason = str(failure)[:_REASON_LENGTH]
        raise OfframpError(
            f"ExecuTorch cannot put these methods in one file: {reason}"
        ) from failure
    calls = (call for trial in trials for call in trial.main.walk())
    ids.fill_in(file.name, (call.delegate for call in calls if isinstance(call, Delegated)))
    variants = []
    for trial, summary in zip(trials, summaries, strict=True):
        with _in_method(trial.name, names):
            verdict = trial.run(file, kernels[trial.name])
        model = trial.model
        variants.append((model.method, model.fixed_sizes, _with_notes(summary, trial, verdict)))
    return Plan._of_variants(variants)


@contextmanager
def _in_method(name: str, names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OfframpError as error:
        if len(names) == 1:
            raise
        raise OfframpError(f"method {name!r}: {error}") from error


def _require_writable(plan: Partitioned) -> None:
    require_bounds(plan.model)
    if plan.model.signature.repeats:
        raise OfframpError(
            "the program was exported with one tensor as two inputs, so a .pte would ignore one "
            "of them; export it with distinct tensors"
        )
    require_short_loops(plan.region)


def _with_notes(summary: Summary, trial: "_Trial", verdict: str) -> Summary:
    delegated = {target.name for target in trial.plan.options.vendors}
    renamed = trial.name != trial.model.method
    named = (f"in the .pte's method {trial.name}",) if renamed else ()

    def notes(backend: str) -> tuple[str, ...]:
        return *named, verdict if backend in delegated else "runs on ExecuTorch's own kernels"

    partitions = (
        dataclasses.replace(part, notes=part.notes + notes(part.backend))
        for part in summary.partitions
    )
    return dataclasses.replace(summary, partitions=tuple(partitions))


def _serialize(
    methods: Mapping[str, Any], constants: Mapping[str, Any], file: Any, **options: bool
) -> dict[str, list[str]]:
    try:
        return serialize(methods, constants, file, **options)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise EngineError(f"{type(error).__name__}: {cause}") from error


class _Trial:
    """Runs one method of the file in a child process, and compares it with PyTorch."""

    def __init__(self, name: str, plan: Partitioned, main: Body, runs: bool) -> None:
        self.name, self.plan, self.model, self.main = name, plan, plan.model, main
        self.inputs: list[Any] | None = None
        if runs and self.model.examples is not None:
            examples = [x.detach().clone() for x in self.model.examples]
            self.inputs = with_literals(self.model.signature.arguments, examples)

    def run(self, file: BinaryIO, kernels: Sequence[str]) -> str:
        """Return a sentence for the plan. `kernels` are those that the method names."""
        delegates = [call for call in self.main.walk() if isinstance(call, Delegated)]
        try:
            if not all(call.runs_on_host for call in delegates):
                if kernels:
                    _RUNTIME.call(runner.require_kernels, kernels, timeout=_TRIAL_SECONDS)
                if len(delegates) < len(list(self.main.walk())):
                    self._try_first(len(self.main.calls))
                return "the .pte has a delegate that runs only on its device, and was not run whole"
            outputs = self._call(file.name)
        except EngineError as failure:
            raise self.error_at_first_failure(failure) from failure
        if self.inputs is None:
            return "the .pte loads in ExecuTorch's runtime, and was not run"
        if any(claim.node.ordered for p in self.plan.region.partitions() for claim in p.claims):
            return "the .pte ran in ExecuTorch's runtime; it is random, so nothing was compared"
        return f"the .pte ran in ExecuTorch's runtime: {self._compare(outputs)}"

    def serializes_alone(self) -> bool:
        try:
            with tempfile.TemporaryFile() as file:
                _serialize({self.name: (self.model, self.main)}, {}, file)
        except EngineError:
            return False
        return True

    def _call(self, path: str) -> list[Any]:
        return _RUNTIME.call(runner.run, path, self.name, self.inputs, timeout=_TRIAL_SECONDS)

    def _try_first(self, count: int) -> None:
        with tempfile.NamedTemporaryFile(suffix=".pte") as file:
            method = {self.name: (self.model, self.main.until(count))}
            _serialize(method, {}, file.file, whole=False, device_delegates=False)
            self._call(file.name)

    def error_at_first_failure(self, failure: EngineError) -> OfframpError:
        """The error for the first call with which the program fails."""
        failures: dict[int, EngineError] = {}

        def fails(position: int) -> bool:
            try:
                self._try_first(position + 1)
            except EngineError as error:
                failures[position] = error
            return position in failures

        position = bisect.bisect(range(len(self.main.calls)), False, key=fails)
        reason = str(failures.get(position, failure))[:_REASON_LENGTH]
        if position not in failures:
            return OfframpError(f"ExecuTorch cannot run this program: {reason}")
        call = self.main.calls[position]
        if isinstance(call, Delegated):
            advice = "Keep the nodes at fault off that backend with exclude_ops or exclude_modules"
        else:
            refusals = [
                f"\n{backend} refused it: {why}"
                for node, backend, why in self.plan.region.refusals
                if node.origin.name == call.node.origin.name
            ]
            reason += "".join(refusals)
            advice = "Write it with other operators, or move it out of the model and into the app"
        return OfframpError(f"ExecuTorch cannot run {describe(call)}: {reason}\n{advice}")

    def _compare(self, outputs: Sequence[Any]) -> str:
        """Compare with PyTorch. Integers computed from floats may differ through rounding."""
        assert self.model.examples is not None
        graph, signature = self.plan.region.graph(), self.model.signature
        reference = evaluate(graph, self.model.examples, self.model.sizes)
        rounded = _from_floats(graph)
        # The new values of mutated inputs come first, in the order of the inputs.
        start = len(reference) - len(self.model.state) - len(signature.mutated)
        mutated = [i for _, i in sorted(zip(signature.mutated, itertools.count(start)))]
        order = [*mutated, *_positions(signature.results)]
        claims = [claim for part in self.plan.region.partitions() for claim in part.claims]
        tolerance = max(target.tolerance for target in (*self.plan.options.vendors, TORCH_TARGET))
        if any(claim.is_quantized or claim.node.op.startswith("quant.") for claim in claims):
            tolerance = max(tolerance, QUANTIZED_TOLERANCE)
        worst, remark = 0.0, ""
        for position, (actual, index) in enumerate(zip(outputs, order, strict=True)):
            wanted = None if index is None else reference[index]
            if not isinstance(wanted, torch.Tensor):
                continue
            error = relative_error(actual, wanted)
            integral = not (wanted.is_floating_point() or wanted.is_complex())
            if integral and actual.shape == wanted.shape and graph.outputs[index] in rounded:
                remark = f", but the integers of result {position} differ" if error else remark
                continue
            precision = torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
            if error > _FAULT_FACTOR * max(tolerance, precision):
                found = "differs" if integral else "differs in NaN or shape"
                found = f"is off by {error:.1e}" if error < math.inf else found
                raise OfframpError(
                    f"in ExecuTorch's runtime, result {position} {found} from PyTorch's on the "
                    "example inputs. Move nodes off the backend with exclude_ops or "
                    "exclude_modules, or pass verify=False to write the file as it is"
                )
            worst = max(worst, error)
        return f"within {worst:.1e} of PyTorch's largest output{remark}"


def _positions(results: Tree) -> list[Any]:
    """For each of the file's results, its position among the graph's, or None for a literal."""
    positions = itertools.count()
    return [next(positions) if leaf.kind == "leaf" else None for leaf in leaves_of(results)]


def _from_floats(graph: Graph) -> set[Value]:
    """The values that depend on a float."""
    found: set[Value] = set()
    for node in graph.nodes:
        values = [*node.values(), *node.results()]
        floats = any(v in found or "float" in v.dtype or "complex" in v.dtype for v in values)
        if floats or node.bodies or node.members:
            found.update(node.results())
    return found
