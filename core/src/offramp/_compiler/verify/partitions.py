"""Verifies the partitions of one build, and collects the plan's notes and the nodes at fault."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from offramp._compiler.importer.model import Model
from offramp._compiler.partition.regions import Cuts, Part, Region
from offramp._compiler.verify.splitting import accepted_runs
from offramp._compiler.verify.verdicts import Verdicts
from offramp._compiler.verify.verifier import Verifier, reference_values
from offramp._errors import EngineError, Refused
from offramp._ir.data_sizes import measured
from offramp._ir.executable import Step
from offramp._ir.values import Value
from offramp._ir.weights import Weights


class Verification:
    """`verify` is the user's argument. None leaves it to each backend."""

    def __init__(self, model: Model, region: Region, verify: bool | None) -> None:
        self._model, self._region, self._verify = model, region, verify
        self.verdicts = Verdicts(region)
        self.notes: dict[Part, list[str]] = defaultdict(list)

    def check(self, part: Part, step: Step, weights: Weights) -> None:
        """Compare a built partition with PyTorch, if that is wanted. May raise `EngineError`."""
        notes = self.notes[part]
        if not self._is_wanted(part):
            return
        if obstacle := self._obstacle(part):
            return notes.append(f"not verified: {obstacle}")
        verifier = Verifier(part, self._reference, self._sizes)
        error = verifier.error_of(step, weights)
        here = part.target.plugin.availability()
        where = "" if here.native else f" on the {here.stand_in}"
        notes.append(f"verified{where}: within {error:.1e} of PyTorch's largest output")
        if error > verifier.tolerance:
            self._search(verifier, error)
            notes.append(
                "no node is wrong on PyTorch's inputs to it: this is rounding that builds up"
                + ", and it changes an integer or bool result" * math.isinf(error)
            )
        for claim in part.claims:
            if overflow := verifier.overflow_in(claim):
                origin = claim.root.origin
                notes.append(
                    f"at node {origin.name} ({origin.module or origin.source}), {overflow}"
                )
                break

    def blame(self, part: Part, failure: EngineError) -> None:
        """Find the nodes for which the vendor's compiler or engine failed, or where to split."""
        refusal = Refused(str(failure), kind="engine_error")
        if self.verdicts.refuse_named(part, failure.origins, refusal):
            return
        can_run = self._is_wanted(part) and not self._obstacle(part)
        sizes = self._sizes if can_run else self._model.sizes
        verifier = Verifier(part, self._reference if can_run else None, sizes)
        # No split brings a value into the engine's range.
        if any(map(verifier.overflow_in, part.claims)):
            return self._search(verifier, failure)
        count = len(part.claims)

        def rejection(span: range) -> Refused | None:
            return refusal if len(span) == count else verifier.rejection(span)

        runs, rejected = accepted_runs(count, lambda span: rejection(span) is None)
        for i in rejected:
            self.verdicts.refused[part.claims[i]] = rejection(range(i, i + 1)) or refusal
        if not rejected:
            self.verdicts.cuts[part] = Cuts([run.start for run in runs[1:]], str(failure))

    def _search(self, verifier: Verifier, outcome: EngineError | float) -> None:
        faults = verifier.find_faults(outcome)
        self.verdicts.refused |= {claim: fault.refusal for claim, fault in faults.items()}

    def _is_wanted(self, part: Part) -> bool:
        wanted = part.target.plugin.backend.verify if self._verify is None else self._verify
        return wanted and part.target.is_vendor

    def _obstacle(self, part: Part) -> str | None:
        here = part.target.plugin.availability()
        if self._model.examples is None:
            return "the exported program has no example inputs"
        if not (here.native or here.stand_in):
            return here.reason or "the backend cannot run here"
        if not all(value in self._reference for value in part.outputs):
            return "the example inputs do not reach it"
        return None

    @functools.cached_property
    def _sizes(self) -> Mapping[str, int]:
        return self._model.sizes | measured(self._reference.items())

    @functools.cached_property
    def _reference(self) -> Mapping[Value, Any]:
        return reference_values(self._region, self._model.examples or [], self._model.sizes)
