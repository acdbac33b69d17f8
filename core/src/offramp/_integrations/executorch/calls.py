"""A lowered program as the calls that ExecuTorch's runtime will make, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Part, Region
from offramp._compiler.pipeline import Partitioned
from offramp._errors import OfframpError
from offramp._integrations.executorch.ids import with_placeholder
from offramp._ir.dims import Dim
from offramp._ir.executable import Executable
from offramp._ir.graph import Node
from offramp._ir.values import Value
from offramp._plugin.delegate import Delegate
from offramp._plugin.discovery import blame
from offramp._plugin.pte import PteDelegate
from offramp._runtime.blocks import steps_in

_MAX_ITERATIONS = 256


# Export takes the `repr` of each key in a module's dicts, and this one's would be a whole model.
@dataclass(frozen=True, eq=False, repr=False)
class Delegated:
    """A vendor's partition."""

    part: Part
    operands: Sequence[Value]
    results: Sequence[Value]
    delegate: PteDelegate
    runs_on_host: bool


@dataclass(frozen=True, eq=False)
class Flow:
    """A `cond`, `map` or `scan`. Its operands and bodies are as for a `Control`."""

    node: Node
    operands: Sequence[Value]
    results: Sequence[Value]
    bodies: Sequence[Body]


# A claim of `host` or `torch` is a call to ExecuTorch's own kernels.
Instruction: TypeAlias = Claim | Delegated | Flow


@dataclass(frozen=True, eq=False)
class Body:
    """The main program, or a branch or loop body."""

    inputs: Sequence[Value]
    calls: Sequence[Instruction]
    outputs: Sequence[Value]

    def walk(self) -> Iterator[Instruction]:
        """Every call, those in bodies included."""
        for call in self.calls:
            yield call
            for body in call.bodies if isinstance(call, Flow) else ():
                yield from body.walk()

    def until(self, count: int) -> Body:
        """The first calls alone. All that they compute and do not use is an output.

        So is what only a delegate that cannot run here uses, or it would be dropped as dead code.
        """
        calls = self.calls[:count]
        running = (c for c in calls if not isinstance(c, Delegated) or c.runs_on_host)
        used = {value for call in running for value in call.operands}
        return Body(self.inputs, calls, [v for c in calls for v in c.results if v not in used])


def describe(call: Instruction | Node) -> str:
    """The call's op and its place in the model, for an error message."""
    if isinstance(call, Delegated):
        first = describe(call.part.claims[0])
        return f"the {call.part.backend} partition that starts at {first}"
    node = call if isinstance(call, Node) else call.root if isinstance(call, Claim) else call.node
    origin = node.origin
    place = ", ".join(filter(None, (f"node {origin.name}", origin.module, origin.source)))
    return f"{origin.op or node.op} ({place})"


def calls_of(plan: Partitioned, executable: Executable, method: str) -> Body:
    """`executable` is what `plan` was lowered to, and `method` is its name in the file."""
    steps = {step.partition: step for step in steps_in(executable.main)}
    numbers: Mapping[Part, int] = {part: i for i, part in enumerate(plan.region.partitions())}

    def calls(part: Part) -> Sequence[Instruction]:
        if part.bodies:
            node = part.claims[0].node
            return [Flow(node, [*node.values()], node.results(), [*map(body, part.bodies)])]
        target, step = part.target, steps[numbers[part]]
        if target.pte is None:
            return part.claims
        delegate = Delegate(
            payload=step.payload,
            payload_version=step.payload_version,
            weights=executable.weights,
            options=target.options,
            inputs=step.inputs,
            outputs=step.outputs,
            compiled=step.compiled,
        )
        with blame(target.plugin.package, "writing a partition for ExecuTorch"):
            target.pte.method = method
            written = target.pte.write(delegate, plan.model.sizes)
            written = with_placeholder(written, method, numbers[part])
        return [Delegated(part, step.inputs, step.outputs, written, target.pte.runs_on_host)]

    def body(region: Region) -> Body:
        return Body(region.inputs, [c for p in region.parts for c in calls(p)], region.outputs)

    return body(plan.region)


def require_short_loops(region: Region, repeats: int = 1) -> None:
    """A `map` or a `scan` is unrolled. `repeats` is the iteration count of the outer loops."""
    for part in (part for part in region.parts if part.bodies):
        node = part.claims[0].node
        iterations: Dim = 1
        if node.op == "control.map":
            iterations = [*node.values()][node.args["carried"]].shape[0]
        fixed = node.op != "control.while_loop" and isinstance(iterations, int)
        if not (fixed and 0 < repeats * int(iterations) <= _MAX_ITERATIONS):
            raise OfframpError(
                f"a .pte file cannot hold the loop {describe(node)}, since it is not a map or "
                f"scan of a fixed length from 1 to {_MAX_ITERATIONS}. Export its body, and loop in "
                "the app"
            )
        for body in part.bodies:
            require_short_loops(body, repeats * int(iterations))
