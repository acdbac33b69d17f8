"""Verifies the partitions of one build, and collects the plan's notes and the nodes at fault."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from offramp._compiler.importer.model import Model
from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Part, Region
from offramp._compiler.partition.shared_pieces import pieces_in_use
from offramp._compiler.verify.verifier import Fault, Verifier, reference_values
from offramp._errors import EngineError, Refused
from offramp._ir.data_sizes import measured
from offramp._ir.executable import Step
from offramp._ir.values import Value
from offramp._ir.weights import Weights


class Verification:
    """`verify` is the user's argument. None leaves it to each backend."""

    def __init__(self, model: Model, region: Region, verify: bool | None) -> None:
        self._model, self._region, self._verify = model, region, verify
        self._faults: dict[Claim, Fault] = {}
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
            self._faults |= verifier.find_faults(error)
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
        """Find the nodes for which the vendor's compiler or engine failed."""
        can_run = self._is_wanted(part) and not self._obstacle(part)
        sizes = self._sizes if can_run else self._model.sizes
        verifier = Verifier(part, self._reference if can_run else None, sizes)
        self._faults |= verifier.find_faults(failure)

    def vetoes(self) -> dict[tuple[str, str], Refused]:
        """The nodes that have a faulty claim, or share one, by their name and the backend's."""
        faults = self._faults
        blamed = [(claim.root, claim) for claim in faults]
        for region in self._region.walk() if faults else ():
            claims = [claim for part in region.parts for claim in part.claims]
            blamed += [
                pair for pair in pieces_in_use(region.decomposed, claims) if pair[1] in faults
            ]
        return {(node.origin.name, claim.backend): faults[claim].refusal for node, claim in blamed}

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
