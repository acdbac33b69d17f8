"""Decides who runs each node: the first backend whose visitors take it, whole or in pieces."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from offramp._errors import Refused
from offramp._frontend.assembler import Assembler
from offramp._frontend.decompose import Decomposer, same_operand, type_key
from offramp._frontend.formulas import Formula
from offramp._frontend.readers import view_of
from offramp._frontend.rescaling import Rescaled, formula_for_op, written_out
from offramp._frontend.symbols import depends_on_data
from offramp._ir.graph import Graph, Node, replace_values
from offramp._ir.values import SCALAR_DTYPES, Value, is_float
from offramp._ir.views import movement
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Where
from offramp._ir.views.layers import Attention
from offramp._lowering.masks import with_masks
from offramp._lowering.recording import Claim, Target, claim_node, fallback_claim
from offramp._lowering.sharing import Decomposed
from offramp._plugin.discovery import HOST
from offramp._quantize.groups import IN_FLOAT, Groups, in_float
from offramp._quantize.nodes import quantization_view
from offramp._runtime.interpreter import sizes_in

_DEEPEST = 12
_IN_PIECES = "in its decomposition, "
_LOOK_UPS = (movement.Gather, movement.GatherElements, movement.Index)


@dataclass(frozen=True)
class Policy:
    """What the user asked for, and what lowering has learnt since."""

    targets: Sequence[Target]
    host: Target
    # Why a node must run in PyTorch, if it must.
    excluded: Callable[[Node], str | None]
    # Keep masks, integer arithmetic and lone shape ops on the backend, so that tests reach them.
    keep_all: bool = False
    # By node name and backend.
    vetoes: Mapping[tuple[str, str], str] = field(default_factory=dict)


@dataclass
class _Attempt:
    """The claims that one backend would make for one node, until they are all accepted."""

    root: Node
    target: Target
    claims: dict[Node, Claim] = field(default_factory=dict)
    on_host: set[Value] = field(default_factory=set)
    chain: set[Value] = field(default_factory=set)
    replaced: dict[Value, Value] = field(default_factory=dict)

    @contextmanager
    def on_trial(self, target: Target) -> Iterator[_Attempt]:
        """The same attempt for another backend. If that refuses, what it added is taken back."""
        claimed, replaced = len(self.claims), len(self.replaced)
        try:
            yield dataclasses.replace(self, target=target)
        except Refused:
            while len(self.claims) > claimed:
                self.claims.popitem()
            while len(self.replaced) > replaced:
                self.replaced.popitem()
            raise


class Claimer:
    """Claims the nodes of one graph, in order."""

    def __init__(self, policy: Policy, sizes: Mapping[str, int]) -> None:
        self.policy = policy
        self.refusals: list[tuple[Node, str, str]] = []
        self.decomposed: list[Decomposed] = []
        self._assembler = Assembler()
        self._decomposer = Decomposer(sizes, self._assembler)
        self._claims: dict[Node, Claim] = {}
        self._replaced: dict[Value, Value] = {}
        # The roundings that a quantized group has taken over.
        self._grouped: set[Node] = set()
        # Values that exist outside every vendor's engine, so that `host` reads them for free.
        self._on_host: set[Value] = set()
        # Of those, the masks, the integers, and what `host` has made of them alone.
        self._chain: set[Value] = set()
        self._rescaled: dict[Value, Rescaled] = {}
        # By a node's outputs: the last node of the written-out norm that it is part of.
        self._roots: dict[tuple[Value | None, ...], Node] = {}

    def claim_graph(self, graph: Graph) -> tuple[list[Claim], list[Value]]:
        """The claims in a topological order, and the values that stand for the graph's outputs."""
        self._outside(graph.inputs)
        groups = Groups(graph)
        limited = any(target.has_limited_range for target in self.policy.targets)
        if limited:
            self._rescaled = written_out(graph, self.policy.excluded)
        for node in graph.nodes:
            if node in self._grouped:
                continue
            if stand_in := in_float(node):
                self._replaced[node.results()[0]] = self._replaced.get(stand_in, stand_in)
                continue
            offers = list(groups.offers(node, self._replaced))
            remaining = self._rewired(node, self._replaced)
            if remaining is not None:
                self._place(remaining, offers, groups.is_meant_to_be_integer(node))
        outputs = [self._replaced.get(value, value) for value in graph.outputs]
        needed, live = set(outputs), []
        for claim in reversed(self._claims.values()):
            if claim.node.ordered or not needed.isdisjoint(claim.results):
                needed.update(claim.operands)
                live.append(claim)
        if not limited:
            return live[::-1], outputs
        return [
            dataclasses.replace(claim, root=self._roots.get(claim.root.outputs, claim.root))
            for claim in with_masks(live[::-1], outputs)
        ], outputs

    def _outside(self, values: Sequence[Value]) -> None:
        self._on_host.update(values)
        self._chain.update(filter(_is_discrete, values))

    def _rewired(self, node: Node, replaced: MutableMapping[Value, Value]) -> Node | None:
        """The node on the values that now stand for its operands, unless it has become needless."""
        if any(value in replaced for value in node.values()):
            node = dataclasses.replace(node, args=replace_values(node.args, replaced))
            if not node.operands() and not isinstance(folded := self._assembler.add(node), Node):
                pairs = zip(node.outputs, folded, strict=True)
                replaced.update((old, new) for old, new in pairs if old and new)
                return None
        if not self.policy.keep_all and (same := same_operand(node)):
            replaced[node.results()[0]] = same[0]
            return None
        return node

    def _place(self, node: Node, offers: Sequence[tuple[Node, View]], integer: bool) -> None:
        """`offers` are its forms as a quantized group; `integer` says that one should be taken."""
        obstacle = None if node.bodies else self.policy.excluded(node) or _obstacle(node)
        targets = [] if obstacle or node.bodies else [*self.policy.targets, self.policy.host]
        if obstacle:
            self.refusals += [
                (node, t.name, obstacle) for t in self.policy.targets or [self.policy.host]
            ]
        elif targets and self._belongs_to_host(node, self._chain.__contains__):
            targets = [self.policy.host, *targets[:-1]]
        for target in targets:
            attempt = _Attempt(node, target)
            try:
                if veto := self.policy.vetoes.get((node.origin.name, target.name)):
                    raise Refused(veto)
                in_floats = self._take_group(offers, attempt)
                if in_floats and not self._take_written_out(node, attempt):
                    self._take(node, attempt, {})
                    self._require_worthwhile(attempt)
            except Refused as refusal:
                if target.name != HOST or not self.policy.targets:
                    self.refusals.append((node, target.name, str(refusal)))
                continue
            if in_floats and integer:
                self.refusals.append((node, target.name, IN_FLOAT + in_floats))
            if node not in attempt.claims:
                results = [self._current(value, attempt) for value in node.results()]
                self.decomposed.append(Decomposed(node, target.name, results))
            self._claims |= attempt.claims
            self._replaced |= attempt.replaced
            self._on_host |= attempt.on_host
            self._chain |= attempt.chain
            return
        self._claims[node] = fallback_claim(node, node)
        self._outside(node.results())

    def _take_group(self, offers: Sequence[tuple[Node, View]], attempt: _Attempt) -> str:
        """Claim one of the node's quantized forms, or say why not."""
        reasons = []
        for group, view in offers:
            try:
                self._accept(claim_node(attempt.target, group, view, group), attempt)
            except Refused as refusal:
                # `host` looks rows up in a quantized table, which then never exists as floats.
                if isinstance(view, movement.Gather) and attempt.target.name != HOST:
                    raise
                reasons.append(str(refusal))
            else:
                self._grouped.update(group.members)
                return ""
        return reasons[0] if reasons else "its operands and result are not all quantized"

    def _belongs_to_host(self, node: Node, in_chain: Callable[[Value], bool]) -> bool:
        """Masks and integer arithmetic stay on `host`, where they cut no partition."""
        if self.policy.keep_all or not all(map(in_chain, node.operands())):
            return False
        view = view_of(node)
        return not (isinstance(view, _LOOK_UPS) and is_float(view.output.dtype))

    def _take(self, node: Node, attempt: _Attempt, ancestors: Mapping[Hashable, Node]) -> None:
        """Claim the node or all its pieces for the attempt's backend, or raise `Refused`."""
        view = view_of(node) or quantization_view(node)
        try:
            self._accept(claim_node(attempt.target, node, view, attempt.root), attempt)
            return
        except Refused as refusal:
            direct = refusal
        if attempt.target.has_limited_range:
            formula = formula_for_op(node, view)
            if formula and self._take_formula(formula, node, attempt, ancestors):
                return
            # Only outside such an engine do -inf and the lowest float in a mask differ.
            saturates = not attempt.target.plugin.backend.propagates_nan
            if saturates and isinstance(view, Attention) and view.mask in self._on_host:
                attempt.chain.add(view.mask)
        key = type_key(node)
        repeats = key in ancestors or len(ancestors) == _DEEPEST
        expansion = None if repeats else self._decomposer.expand(node, view)
        if expansion is None:
            raise direct
        try:
            for piece in expansion.nodes:
                self._take_piece(piece, attempt, {**ancestors, key: node})
        except Refused as refusal:
            own, deepest = str(direct), str(refusal).rpartition(_IN_PIECES)[2]
            if deepest == own or (
                attempt.target.has_visitor(node, view) and "no visitor" in deepest
            ):
                raise direct from None
            lead = f"{own}; " if attempt.target.has_visitor(node, view) else ""
            raise Refused(f"{lead}{_IN_PIECES}{deepest}") from None
        attempt.replaced |= {
            old: self._current(new, attempt)
            for old, new in expansion.results.items()
            if old is not new
        }

    def _take_written_out(self, node: Node, attempt: _Attempt) -> bool:
        """On an engine of little range, replace the last node of a norm with a safe formula."""
        found = self._rescaled.get(node.outputs[0]) if node.outputs and node.outputs[0] else None
        if not found or not attempt.target.has_limited_range:
            return False
        operands = tuple(v and self._current(v, attempt) for v in found.formula.operands)
        if not self._take_formula(found.formula._replace(operands=operands), node, attempt, {}):
            return False
        origins = (origin for step in found.absorbed for origin in (step.origin, *step.absorbed))
        root = dataclasses.replace(node, absorbed=(*node.absorbed, *origins))
        self._roots |= {step.outputs: root for step in (node, *found.absorbed)}
        return True

    def _take_formula(
        self, formula: Formula, node: Node, attempt: _Attempt, ancestors: Mapping[Hashable, Node]
    ) -> bool:
        """Claim the formula's pieces in the node's place, if the backend takes them all."""
        if expansion := self._decomposer.expand(formula.call(node.origin), formula):
            with suppress(Refused), attempt.on_trial(attempt.target) as trial:
                for piece in expansion.nodes:
                    self._take_piece(piece, trial, {**ancestors, type_key(node): node})
                for old, new in expansion.results.items():
                    attempt.replaced[old] = self._current(new, attempt)
                return True
        return False

    def _current(self, value: Value, attempt: _Attempt) -> Value:
        return attempt.replaced.get(value) or self._replaced.get(value, value)

    def _take_piece(
        self, piece: Node, attempt: _Attempt, ancestors: Mapping[Hashable, Node]
    ) -> None:
        # Pieces are shared: many layers make the same additive mask from one bool mask.
        first = piece.results()[0]
        if any(first in ancestor.outputs for ancestor in ancestors.values()):
            raise Refused(f"no visitor for {piece.op}, which would be a piece of itself")
        taken = piece in self._claims or piece in attempt.claims
        if taken or self._current(first, attempt) is not first:
            return
        node = self._rewired(piece, ChainMap(attempt.replaced, self._replaced))
        if node is None:
            return
        reasons = {}
        for owner in self._owners_of_piece(node, attempt):
            try:
                with attempt.on_trial(owner) as trial:
                    self._take(node, trial, ancestors)
            except Refused as refusal:
                reasons[owner.name] = refusal
                continue
            if node in attempt.claims:
                attempt.claims[piece] = attempt.claims.pop(node)
            return
        raise reasons[attempt.target.name]

    def _owners_of_piece(self, node: Node, attempt: _Attempt) -> list[Target]:
        """The attempt's backend, and `host` for a mask that does not wait for the engine."""

        def in_chain(value: Value) -> bool:
            return value in self._chain or value in attempt.chain

        if attempt.target.name == HOST:
            return [attempt.target]
        if self._belongs_to_host(node, in_chain):
            return [self.policy.host, attempt.target]
        operands = node.operands()
        free = all(value in self._on_host or value in attempt.on_host for value in operands)
        is_mask = all(map(in_chain, operands)) or _is_discrete(node.results()[0])
        return [attempt.target, self.policy.host] if free and is_mask else [attempt.target]

    def _accept(self, claim: Claim, attempt: _Attempt) -> None:
        attempt.claims[claim.node] = claim
        if claim.backend == HOST:
            attempt.on_host.update(claim.results)
            looks_up = isinstance(claim.view, _LOOK_UPS)
            derived = not looks_up and all(
                v in self._chain or v in attempt.chain for v in claim.operands
            )
            attempt.chain.update(v for v in claim.results if derived or _is_discrete(v))

    def _require_worthwhile(self, attempt: _Attempt) -> None:
        """`host` takes no float arithmetic apart: PyTorch's one kernel is faster and exact."""
        node = attempt.root
        if attempt.target.name != HOST or node in attempt.claims:
            return
        floats = not any(map(_is_discrete, (*node.operands(), *node.results())))
        moves = all(_only_moves(claim.view) for claim in attempt.claims.values())
        if floats and not moves and not self._chain.issuperset(node.operands()):
            raise Refused(f"no visitor for {node.op}")


def _is_discrete(value: Value) -> bool:
    return not is_float(value.dtype) and value.quantization is None


def _only_moves(view: View | None) -> bool:
    return isinstance(view, Where) or type(view).__module__ == movement.__name__


def _obstacle(node: Node) -> str | None:
    """Why no backend but PyTorch can take the node."""
    values = (*node.values(), *node.results())
    if depends_on_data([*sizes_in(node), *(dim for value in values for dim in value.shape)]):
        return "its shape depends on data"
    if node.op != "python.value" and any(value.dtype in SCALAR_DTYPES for value in values):
        return "it works on Python numbers that are computed at run time"
    if node.outputs and not node.results() and not node.op.startswith("aten."):
        return "nothing reads its result, so it is there only for what else it may do"
    return None
