"""One model on its way to a program: partitioned at once, and lowered on request."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from offramp._errors import EngineError, OfframpError
from offramp._frontend.model import Model
from offramp._ir.executable import Block, Control, Executable, Step
from offramp._ir.summary import Summary
from offramp._ir.values import Value
from offramp._ir.weights import Weights
from offramp._lowering.build import build_step
from offramp._lowering.claims import Policy
from offramp._lowering.in_place import overwritable
from offramp._lowering.partitioner import Part, Region, partition_graph
from offramp._lowering.recording import Claim, Target
from offramp._lowering.reference import reference_values
from offramp._lowering.sharing import pieces_in_use
from offramp._lowering.summarize import summarize
from offramp._lowering.veto import Examiner, Fault
from offramp._plugin.discovery import HOST, TORCH, plugin
from offramp._quantize.quantizer import Quantizer


class Job:
    # The partitions of the last program that `lower` gave, after any vetoes.
    lowered: Region

    def __init__(
        self, model: Model, policy: Policy, fallback: bool, quantizer: Quantizer | None
    ) -> None:
        self.model, self.policy, self.fallback, self.quantizer = model, policy, fallback, quantizer
        torch = Target(plugin(TORCH), plugin(TORCH).options({}))
        self.targets = {target.name: target for target in (*policy.targets, policy.host, torch)}
        self._start()

    def _start(self) -> None:
        if self.quantizer:
            self.model = self.quantizer.model
        self.region, self.summary = self._partition(self.policy)

    def _reported(self, summary: Summary) -> Summary:
        report = self.quantizer.report() if self.quantizer else None
        return dataclasses.replace(summary, quantization=report)

    def _partition(self, policy: Policy) -> tuple[Region, Summary]:
        region = partition_graph(self.model.graph, policy, self.model.sizes)
        summary = summarize(region, self.model.sizes, {})
        if not self.fallback:
            _require_no_torch(summary)
        return region, self._reported(summary)

    def lower(self, verify: bool | None) -> Executable:
        """Build the program. Hold it to `max_error` on the engine, if that is here."""
        while True:
            executable = self._build(verify)
            engines = (self.targets[part.backend].plugin for part in executable.summary.partitions)
            measurable = self.quantizer and all(plugin.availability().native for plugin in engines)
            if not (self.quantizer and measurable) or self.quantizer.accepts(executable):
                return dataclasses.replace(executable, summary=self._reported(executable.summary))
            self._start()

    def _build(self, verify: bool | None) -> Executable:
        """Build every partition. Nodes that fail go to the next backend, and it starts over."""
        policy, region = self.policy, self.region
        while True:
            attempt = _Build(self, region, verify)
            if not attempt.vetoes:
                self.lowered = region
                return attempt.executable()
            vetoes = _vetoes(region, attempt.vetoes)
            policy = dataclasses.replace(policy, vetoes={**policy.vetoes, **vetoes})
            region, _ = self._partition(policy)


def _vetoes(region: Region, faults: Mapping[Claim, Fault]) -> dict[tuple[str, str], str]:
    """The reason for each node that has a faulty claim, or shares one, by its name and backend."""
    blamed = [(claim.root, claim) for claim in faults]
    for inner in region.walk():
        claims = [claim for part in inner.parts for claim in part.claims]
        blamed += [pair for pair in pieces_in_use(inner.decomposed, claims) if pair[1] in faults]
    return {(node.origin.name, claim.backend): faults[claim].reason for node, claim in blamed}


class _Build:
    """One pass over the partitions."""

    def __init__(self, job: Job, region: Region, verify: bool | None) -> None:
        self.model, self.region, self.verify = job.model, region, verify
        self.weights = Weights()
        self._states = overwritable(region, len(self.model.state))
        self.steps: dict[Part, Step] = {}
        self.notes: dict[Part, list[str]] = {}
        self.vetoes: dict[Claim, Fault] = {}
        self._reference: Mapping[Value, Any] | None = None
        for index, part in enumerate(region.partitions()):
            self._build(part, job.targets[part.backend], index)

    def _build(self, part: Part, target: Target, index: int) -> None:
        notes = self.notes[part] = []
        examiner = Examiner(part, target, self._values_to_verify(part, target), self.model.sizes)
        try:
            self.steps[part], said = build_step(
                part.claims, part.outputs, target, self.weights, index, self._states
            )
            notes += said
            error = examiner.error_of(self.steps[part], self.weights)
        except EngineError as failure:
            if target.name in (HOST, TORCH):
                raise
            self.vetoes |= examiner.culprits(failure)
            return
        if examiner.reference is None:
            return
        here = target.plugin.availability()
        where = "" if here.native else f" on the {here.stand_in}"
        notes.append(f"verified{where}: within {error:.1e} of PyTorch's largest output")
        if error > examiner.tolerance:
            self.vetoes |= examiner.culprits(error)
            notes.append(
                "no node is wrong on PyTorch's inputs to it: this is rounding that builds up"
                + ", and it changes an integer or bool result" * math.isinf(error)
            )
        for claim in part.claims:
            if excess := examiner.beyond_range(claim):
                origin = claim.root.origin
                notes.append(f"at node {origin.name} ({origin.module or origin.source}), {excess}")
                break

    def _values_to_verify(self, part: Part, target: Target) -> Mapping[Value, Any] | None:
        wanted = target.plugin.backend.verify if self.verify is None else self.verify
        if not wanted or target.name in (HOST, TORCH):
            return None
        here, examples = target.plugin.availability(), self.model.examples
        if examples is None:
            obstacle = "the exported program has no example inputs"
        elif not (here.native or here.stand_in):
            obstacle = here.reason or "the backend cannot run here"
        else:
            if self._reference is None:
                self._reference = reference_values(self.region, examples, self.model.sizes)
            if all(value in self._reference for value in part.outputs):
                return self._reference
            obstacle = "the example inputs do not reach it"
        self.notes[part].append(f"not verified: {obstacle}")
        return None

    def executable(self) -> Executable:
        owned: dict[Value, Value] = {}

        def own(value: Value) -> Value:
            """A constant in the program's own memory, which the user's model cannot change."""
            if value.is_constant and value not in owned:
                data = value.data
                stored = self.weights.get(self.weights.add(data), value.dtype, data.shape)
                owned[value] = Value(value.dtype, value.shape, stored)
            return owned.get(value, value)

        def step(part: Part) -> Step | Control:
            if not part.bodies:
                return self.steps[part]
            node = part.claims[0].node
            return Control(
                kind=node.op.removeprefix("control."),
                inputs=tuple(map(own, node.values())),
                outputs=tuple(node.results()),
                bodies=tuple(map(block, part.bodies)),
                count=node.args["count"],
                carried=node.args["carried"],
            )

        def block(region: Region) -> Block:
            return Block(
                region.inputs, tuple(map(own, region.outputs)), tuple(map(step, region.parts))
            )

        state = {name: own(value) for name, value in self.model.state.items()}
        summary = summarize(self.region, self.model.sizes, self.notes)
        return Executable(self.model.signature, block(self.region), state, self.weights, summary)


def _require_no_torch(summary: Summary) -> None:
    left = [node for part in summary.partitions if part.backend == TORCH for node in part.nodes]
    if not left:
        return
    reasons = {
        refusal.node.name: f"{refusal.backend}: {refusal.reason}"
        for refusal in summary.refusals[::-1]
    }
    lines = [
        f"  {node.op} ({node.source or node.module or node.name}): "
        + reasons.get(node.name, "no backend takes it")
        for node in left[:5]
    ]
    raise OfframpError(
        f"fallback=False, but {len(left)} of the model's nodes would run in PyTorch. "
        "Allow the fallback, add a backend, or change these:\n" + "\n".join(lines)
    )
