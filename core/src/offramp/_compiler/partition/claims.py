"""Claims: a backend's statement that it runs one node or several, with the ops that do so."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from offramp._backends.torch.payload import op_for_node
from offramp._compiler.partition.recording import Recording, record, validate
from offramp._compiler.targets import TORCH_TARGET, Target
from offramp._errors import Refused
from offramp._ir.graph import Node
from offramp._ir.quantized_nodes import QUANTIZE
from offramp._ir.values import Value
from offramp._ir.views.base import View, call_of
from offramp._ir.views.chain import Chain
from offramp._ir.views.layers import Rotary

# The owner of control flow, which the runtime runs itself.
CONTROL = "control"


@dataclass(frozen=True)
class Match:
    """Several nodes that a backend may take as one op.

    `node` stands for them all and lists them as its `members`. `view` is what visitors receive.
    """

    node: Node
    view: View


@dataclass(frozen=True, eq=False)
class Claim:
    """`target` runs `node` with the ops of `recording`.

    `root` is the node of the model: `node` itself, or the one whose decomposition `node` is from.
    """

    node: Node
    root: Node
    view: View | None
    target: Target
    recording: Recording
    operands: list[Value]
    results: list[Value]
    # The operands and results whose very negative elements an engine may saturate without harm.
    masks: frozenset[Value] = frozenset()
    # It computes nothing for the model, only an output for the range check. See `probes.py`.
    is_probe: bool = False

    @property
    def backend(self) -> str:
        return CONTROL if self.node.bodies else self.target.name

    @property
    def is_pattern(self) -> bool:
        return isinstance(self.view, Chain | Rotary)

    @property
    def is_quantized(self) -> bool:
        return any(part.node.op == QUANTIZE or part.node.members for part in self.parts)

    @property
    def parts(self) -> "tuple[Claim, ...]":
        """For a pattern, a claim for each of its nodes, to describe it by. Otherwise itself."""
        return self._members if self.is_pattern else (self,)

    @cached_property
    def _members(self) -> "tuple[Claim, ...]":
        nodes = self.node.members
        views = self.view.nodes if isinstance(self.view, Chain) else [None] * len(nodes)
        return tuple(
            replace(
                self,
                node=node,
                root=node,
                view=view if node.members else None,
                operands=node.operands(),
                results=node.results(),
            )
            for node, view in zip(nodes, views, strict=True)
        )


class NodeRefusal(NamedTuple):
    node: Node
    backend: str
    refusal: Refused


def claim_node(target: Target, node: Node, view: View | None, root: Node) -> Claim:
    """The backend's claim on the node as it is: by its op's name, or else by its view."""
    views = [] if view is None else [view]
    if view is None or (node.op in target.plugin.visitors and not node.members):
        views.insert(0, call_of(node))
    refusals = []
    for candidate in views:
        try:
            recording = record(target, candidate, root.origin.name)
            validate(target, recording.ops)
        except Refused as refusal:
            refusals.append(refusal)
        else:
            return Claim(node, root, candidate, target, recording, node.operands(), node.results())
    raise next((r for r in reversed(refusals) if r.kind != "no_visitor"), refusals[-1])


def fallback_claim(node: Node, root: Node) -> Claim:
    """The claim of PyTorch, or of the runtime on control flow."""
    recording = Recording([] if node.bodies else [op_for_node(node)], "offramp")
    return Claim(node, root, None, TORCH_TARGET, recording, node.operands(), node.results())
