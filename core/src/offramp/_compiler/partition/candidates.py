"""Finds how one backend could run one node: fused with its neighbours, whole, or decomposed.

Nothing is decided here. `placement` chooses among the candidates.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from offramp._compiler.decompose.decomposer import Decomposer, Expansion, same_operand, type_key
from offramp._compiler.decompose.formulas import Formula
from offramp._compiler.decompose.rescaling import formula_for_op
from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.readers import read, view_of
from offramp._compiler.partition import host_rules
from offramp._compiler.partition.claims import Claim, Match, claim_node
from offramp._compiler.partition.weight_range import require_weights_in_range
from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir.graph import Node, replace_values
from offramp._ir.quantized_nodes import quantization_view
from offramp._ir.values import Value
from offramp._ir.views.layers import Attention
from offramp._ir.views.movement import Gather

_MAX_DEPTH = 12


@dataclass(frozen=True)
class Assignment:
    """Claims and what follows from them, as a layer over those that are already accepted.

    A candidate is a new layer. Accepting it merges the layer; rejecting it just drops it.
    """

    # By the node as the graph or the decomposer has it, before its operands were substituted.
    claims: ChainMap[Node, Claim] = dataclasses.field(default_factory=ChainMap)
    # Values that were decomposed, folded or skipped, and the ones that take their place.
    substitutes: ChainMap[Value, Value] = dataclasses.field(default_factory=ChainMap)
    # Values that exist outside every vendor's engine, each with whether it is a mask or an index.
    on_host: ChainMap[Value, bool] = dataclasses.field(default_factory=ChainMap)

    def new_layer(self) -> Assignment:
        return Assignment(
            self.claims.new_child(), self.substitutes.new_child(), self.on_host.new_child()
        )

    def accept(self, layer: Assignment) -> None:
        self.claims.update(layer.claims.maps[0])
        self.substitutes.update(layer.substitutes.maps[0])
        self.on_host.update(layer.on_host.maps[0])

    def new_claims(self) -> list[Claim]:
        """Those of this layer alone."""
        return list(self.claims.maps[0].values())

    def add(self, node: Node, claim: Claim) -> None:
        self.claims[node] = claim
        self.on_host.update(host_rules.results_on_host(claim, self.on_host))

    def current(self, value: Value) -> Value:
        return self.substitutes.get(value, value)


class Request(NamedTuple):
    """Who is asked to run a node of the model, and the nodes that are being decomposed for it."""

    target: Target
    root: Node
    ancestors: Mapping[Hashable, Node] = {}


class _RefusedPiece(Refused):
    """A node is refused since an op of its decomposition is, for the reason `cause`."""

    def __init__(self, prefix: str, cause: Refused) -> None:
        super().__init__(f"{prefix}in its decomposition, {cause}", kind=cause.kind)
        self.cause = cause


class CandidateFinder:
    """Finds candidates in one graph. It keeps decompositions, so that nodes can share their ops."""

    def __init__(self, sizes: Mapping[str, int], skip_no_ops: bool) -> None:
        self._folder = ConstantFolder()
        self._decomposer = Decomposer(sizes, self._folder)
        self._skip_no_ops = skip_no_ops

    def substituted(self, node: Node, state: Assignment) -> Node | None:
        """The node on its current operands, or None if it folds to constants or does nothing."""
        if any(value in state.substitutes for value in node.values()):
            node = dataclasses.replace(node, args=replace_values(node.args, state.substitutes))
            if not node.operands() and not isinstance(folded := self._folder.add(node), Node):
                pairs = zip(node.outputs, folded, strict=True)
                state.substitutes.update((old, new) for old, new in pairs if old and new)
                return None
        if self._skip_no_ops and (same := same_operand(node)):
            state.substitutes[node.results()[0]] = same[0]
            return None
        return node

    def fused(self, match: Match, target: Target, state: Assignment) -> Assignment:
        """One claim on all the nodes of a match. Raises `Refused`."""
        candidate = state.new_layer()
        candidate.add(match.node, claim_node(target, match.node, match.view, match.node))
        return candidate

    def single(self, node: Node, target: Target, state: Assignment) -> Assignment:
        """Claims on the node, or on every op of its decomposition. Raises `Refused`."""
        require_weights_in_range(node, target)
        candidate = self._claim(node, node, Request(target, node), state)
        if target.is_host and node not in candidate.claims:
            host_rules.require_worth_decomposing(node, candidate.new_claims(), state.on_host)
        return candidate

    def formula(
        self, formula: Formula, node: Node, request: Request, state: Assignment
    ) -> Assignment | None:
        """Claims on the ops of a formula that replaces the node, if the backend takes them all."""
        with suppress(Refused):
            if expansion := self._decomposer.expand(formula.call(node.origin), formula):
                layer = state.new_layer()
                return self._claim_pieces(expansion, node, request, layer)
        return None

    def _claim(self, key: Node, node: Node, request: Request, state: Assignment) -> Assignment:
        target, root, ancestors = request
        candidate = state.new_layer()
        view = view_of(node) or quantization_view(node)
        try:
            candidate.add(key, claim_node(target, node, view, root))
            return candidate
        except Refused as refusal:
            direct = refusal
        if target.max_magnitude is not None:
            formula = formula_for_op(node, view)
            if formula and (safe := self.formula(formula, node, request, state)):
                return safe
            # An engine that saturates -inf cannot tell it from the lowest float, so `host` must.
            mask = view.mask if isinstance(view, Attention) else None
            if target.saturates and mask and mask in state.on_host:
                candidate.on_host[mask] = True
        # If this call has no view although its op has one, that is the obstacle.
        reason = read(node) if view is None and direct.kind == "no_visitor" else None
        explained = Refused(reason) if isinstance(reason, str) else direct
        if type_key(node) in ancestors or len(ancestors) == _MAX_DEPTH:
            raise explained
        try:
            expansion = self._decomposer.expand(node, view)
        except Refused as failure:
            raise (failure if direct.kind == "no_visitor" else direct) from None
        if expansion is None:
            raise direct
        try:
            return self._claim_pieces(expansion, node, request, candidate)
        except Refused as refusal:
            raise _best_reason(explained, refusal) from None

    def _claim_pieces(
        self, expansion: Expansion, node: Node, request: Request, state: Assignment
    ) -> Assignment:
        """Add claims on every op of the node's decomposition to `state`, and return it."""
        request = request._replace(ancestors={**request.ancestors, type_key(node): node})
        for piece in expansion.nodes:
            self._claim_piece(piece, request, state)
        for old, new in expansion.results.items():
            if old is not new:
                state.substitutes[old] = state.current(new)
        return state

    def _claim_piece(self, piece: Node, request: Request, state: Assignment) -> None:
        result = piece.results()[0]
        if any(result in ancestor.outputs for ancestor in request.ancestors.values()):
            raise Refused(
                f"no visitor for {piece.op}, which decomposes into itself", kind="no_visitor"
            )
        # Decompositions share ops: many layers make the same additive mask from one bool mask.
        if piece in state.claims or result in state.substitutes:
            return
        node = self.substituted(piece, state)
        if node is None:
            return
        refusals = {}
        for owner in host_rules.owners_of_piece(node, request.target, state.on_host):
            try:
                return state.accept(self._claim(piece, node, request._replace(target=owner), state))
            except Refused as refusal:
                refusals[owner] = refusal
        raise refusals[request.target]


def _best_reason(direct: Refused, in_piece: Refused) -> Refused:
    """What to report when both a node and its decomposition are refused."""
    cause = in_piece.cause if isinstance(in_piece, _RefusedPiece) else in_piece
    has_visitor = direct.kind != "no_visitor"
    if cause.args == direct.args or (has_visitor and cause.kind == "no_visitor"):
        return direct
    return _RefusedPiece(f"{direct}; " if has_visitor else "", cause)


def is_table_lookup(matches: Sequence[Match]) -> bool:
    """Whether they gather rows of a quantized table."""
    return any(isinstance(match.view, Gather) for match in matches)
