"""Compares partitions with PyTorch, and narrows a failure down to the nodes at fault."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from offramp._backends.torch.interpreter import from_torch
from offramp._compiler.compare import QUANTIZED_TOLERANCE, relative_error
from offramp._compiler.link.steps import build_step
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Part, Region
from offramp._compiler.reference import evaluate
from offramp._errors import EngineError, Refused
from offramp._ir.executable import Step
from offramp._ir.half import HALF_DTYPES, widen
from offramp._ir.values import Array, Value, is_float
from offramp._ir.weights import Weights
from offramp._plugin.discovery import blame
from offramp._runtime.steps import StepRunner, open_step, settings_for

# An error of this many tolerances, within this many nodes, is a fault and not rounding.
_FAULT_TOLERANCES = 20
_FAULT_NODES = 4
# An error as large as the result itself is a fault however many nodes it takes.
_TOTAL_ERROR = 1.0


def reference_values(
    region: Region, inputs: Sequence[Any], sizes: Mapping[str, int]
) -> dict[Value, Any]:
    """Every value as a tensor or a number. In a loop, those of the first iteration."""
    kept: dict[Value, Any] = {}
    evaluate(region.graph(), inputs, sizes, kept.setdefault)
    return kept


@dataclass(frozen=True)
class Fault:
    """One claim that is wrong alone, or a run of them that is wrong only together."""

    claims: Sequence[Claim]
    refusal: Refused


def _blamed(claims: Sequence[Claim], refusal: Refused) -> dict[Claim, Fault]:
    return dict.fromkeys(claims, Fault(claims, refusal))


class Verifier:
    """Bisects one partition: builds ranges of its claims, and runs each on PyTorch's values.

    Without `reference` values, it can only ask the vendor's compiler.
    """

    def __init__(
        self, part: Part, reference: Mapping[Value, Any] | None, sizes: Mapping[str, int]
    ) -> None:
        self.part, self.target, self.reference, self.sizes = part, part.target, reference, sizes
        self.tolerance = part.target.tolerance
        if any(claim.is_quantized for claim in part.claims):
            self.tolerance = max(self.tolerance, QUANTIZED_TOLERANCE)
        self._masks = {value for claim in part.claims for value in claim.masks}
        self._tried: dict[range, tuple[float, Refused]] = {}

    def error_of(self, step: Step, weights: Weights) -> float:
        """How far the step's results are from PyTorch's. Raises `EngineError`."""
        if self.reference is None:
            return 0.0
        plugin, reference = self.target.plugin, self.reference
        inputs = [
            np.require(from_torch(v, reference[v]), requirements=["C", "A"]) for v in step.inputs
        ]
        with blame(plugin.package, "running a partition"):
            adapter = open_step(
                step, weights, settings_for(plugin, torch.get_num_threads(), True, {})
            )
            try:
                results = StepRunner(step, adapter).run(inputs, self.sizes)
            finally:
                adapter.close()
        pairs = zip(step.outputs, results, strict=True)
        probes = self.part.probes
        return max((self._difference(v, x) for v, x in pairs if v not in probes), default=0.0)

    def _difference(self, value: Value, actual: Array) -> float:
        assert self.reference is not None
        expected = from_torch(value, self.reference[value])
        if value.quantization and actual.shape == expected.shape:
            steps = np.abs(actual.astype(np.int64) - expected).max(initial=0)
            return float(steps / 2**value.quantization.bits)
        if is_float(value.dtype) and actual.shape == expected.shape:
            if value.dtype in HALF_DTYPES:
                # The slightest difference in float32 can round to the next 16-bit number.
                steps = np.abs(actual.view(np.int16).astype(np.int32) - expected.view(np.int16))
                actual, expected = widen(actual, value.dtype), widen(expected, value.dtype)
                is_next = (steps == 1) & np.isfinite(actual) & np.isfinite(expected)
                actual = np.where(is_next, expected, actual)
            largest = self.target.max_magnitude
            if largest is not None and value in self._masks:
                kept = ~(expected <= -largest)
                actual, expected = actual[kept], expected[kept]
        return relative_error(actual, expected)

    def _trial(self, span: range) -> tuple[float, Refused]:
        """The error of these claims alone, and the refusal to give if they are at fault."""
        if span not in self._tried:
            try:
                self._remember(span, self._error_of_span(span))
            except EngineError as failure:
                self._remember(span, failure)
        return self._tried[span]

    def rejection(self, span: range) -> Refused | None:
        """Why the compiler or the engine fails on these claims alone, if it does."""
        refusal = self._trial(span)[1]
        return refusal if refusal.kind == "engine_error" else None

    def _error_of_span(self, span: range) -> float:
        claims = self.part.claims[span.start : span.stop]
        outputs = self.part.outputs_of(span)
        weights = Weights()
        return self.error_of(build_step(claims, outputs, weights)[0], weights) if outputs else 0.0

    def _remember(self, span: range, outcome: EngineError | float) -> None:
        if isinstance(outcome, EngineError):
            self._tried[span] = math.inf, Refused(str(outcome), kind="engine_error")
            return
        found = (
            "differs" if math.isinf(outcome) else f"is off by {outcome:.1e} of its largest output"
        )
        reason = (
            f"verify: given PyTorch's inputs, the result {found} (tolerance {self.tolerance:.0e})"
        )
        self._tried[span] = outcome, Refused(reason, kind="wrong_result")

    def find_faults(self, outcome: EngineError | float) -> dict[Claim, Fault]:
        """The claims at fault, given the whole partition's failure or its error."""
        whole = range(len(self.part.claims))
        self._remember(whole, outcome)
        found = self._search(whole)
        if not found and isinstance(outcome, EngineError):
            return _blamed(self.part.claims, self._tried[whole][1])
        return found

    def first_to_drift(self) -> Claim:
        """The first claim at which the accumulated rounding error passes the tolerance."""
        ends = range(1, len(self.part.claims))
        position = bisect.bisect(
            ends, False, key=lambda n: self._trial(range(n))[0] > self.tolerance
        )
        return self.part.claims[position]

    def whole_error(self) -> float:
        return self._trial(range(len(self.part.claims)))[0]

    def _search(self, span: range) -> dict[Claim, Fault]:
        error, refusal = self._trial(span)
        if error <= self.tolerance:
            return {}
        if len(span) == 1:
            return _blamed([self.part.claims[span.start]], self._out_of_range(span) or refusal)
        middle = len(span) // 2
        found = self._search(span[:middle]) | self._search(span[middle:])
        if found or error <= _FAULT_TOLERANCES * self.tolerance:
            return found
        # Each half is right alone. Some engines go wrong only on a certain run of neighbours.
        span = self._shrunk(
            span, lambda trial: self._trial(trial)[0] > _FAULT_TOLERANCES * self.tolerance
        )
        error, refusal = self._trial(span)
        claims = self.part.claims[span.start : span.stop]
        # Rounding alone can flip an integer or a bool, such as an argmax, that is computed later.
        all_floats = all(is_float(value.dtype) for claim in claims for value in claim.results)
        is_rounding = len(span) > _FAULT_NODES and error < _TOTAL_ERROR
        if refusal.kind == "wrong_result" and (is_rounding or not all_floats):
            return {}
        return _blamed(claims, self._out_of_range(span) or refusal)

    @staticmethod
    def _shrunk(span: range, fails: Callable[[range], bool]) -> range:
        step = len(span) // 2
        while step:
            shorter = next(
                (s for s in (span[step:], span[:-step]) if len(s) > 1 and fails(s)), None
            )
            span, step = (shorter, step) if shorter else (span, step // 2)
        return span

    def _out_of_range(self, span: range) -> Refused | None:
        overflows = filter(None, map(self.overflow_in, self.part.claims[span.start : span.stop]))
        return next((Refused(reason, kind="wrong_result") for reason in overflows), None)

    def overflow_in(self, claim: Claim) -> str | None:
        """A message if the claim reads or writes a value that the engine's floats cannot hold."""
        largest = self.target.max_magnitude
        if largest is None or self.reference is None:
            return None
        for value in (*claim.results, *claim.operands):
            if is_float(value.dtype) and (tensor := self.reference[value]).numel():
                tensor = tensor.float().nan_to_num(0, math.inf, -math.inf)
                is_mask = value in self._masks and not claim.is_probe
                peak = float((tensor if is_mask else tensor.abs()).max())
                if peak > largest:
                    return f"values reach {peak:.3g}, and the engine holds at most {largest:g}"
        return None
