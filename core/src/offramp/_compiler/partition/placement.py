"""Chooses who runs each node: the first backend that has a candidate for it, or else PyTorch."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp._compiler.decompose.rescaling import written_out
from offramp._compiler.options import Options
from offramp._compiler.partition import data_rules, host_rules
from offramp._compiler.partition.candidates import (
    Assignment,
    CandidateFinder,
    Request,
    is_table_lookup,
)
from offramp._compiler.partition.claims import Claim, Match, NodeRefusal, claim_node, fallback_claim
from offramp._compiler.partition.masks import with_masks
from offramp._compiler.partition.quantized_groups import QuantizedGroups, float_substitute
from offramp._compiler.partition.shared_pieces import Decomposed
from offramp._compiler.targets import HOST_TARGET, Target
from offramp._errors import OfframpError, Refused
from offramp._ir import data_sizes
from offramp._ir.graph import Graph, Node
from offramp._ir.half import HALF_DTYPES
from offramp._ir.liveness import live_steps
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._plugin.discovery import TORCH


@dataclass(frozen=True)
class Placement:
    """The claims in topological order, and the values that replace the graph's outputs."""

    claims: list[Claim]
    outputs: list[Value]
    refusals: list[NodeRefusal]
    decomposed: list[Decomposed]
    # The values whose shapes give the sizes that depend on data.
    binders: list[Value]


def place_nodes(graph: Graph, options: Options, sizes: Mapping[str, int]) -> Placement:
    return _Placer(graph, options, sizes).run()


class _Placer:
    def __init__(self, graph: Graph, options: Options, sizes: Mapping[str, int]) -> None:
        self._graph, self._options = graph, options
        self._whole_graph = any(target.whole_graph for target in options.vendors)
        self._finder = CandidateFinder(sizes, skip_no_ops=not self._whole_graph)
        self._groups = QuantizedGroups(graph)
        self._limited_range = any(target.max_magnitude is not None for target in options.vendors)
        self._norms = written_out(graph, options.excluded) if self._limited_range else {}
        # By a node's outputs: the last node of the written-out norm that it is part of.
        self._norm_roots: dict[tuple[Value | None, ...], Node] = {}
        self._state = Assignment()
        self._refusals: list[NodeRefusal] = []
        self._decomposed: list[Decomposed] = []
        # Nodes that a claim on an earlier node already covers.
        self._covered: set[Node] = set()
        # The sizes that depend on data and are known so far, and the values that bind them.
        self._has_data_sizes = bool(data_sizes.in_shapes([*graph.inputs, *graph.producers]))
        self._binders: dict[str, Value] = {}

    def run(self) -> Placement:
        state = self._state
        state.on_host.update((v, host_rules.is_discrete(v)) for v in self._graph.inputs)
        for node in self._graph.nodes:
            if node in self._covered or data_sizes.is_marker(node):
                continue
            if substitute := float_substitute(node):
                state.substitutes[node.results()[0]] = state.current(substitute)
                continue
            matches = list(self._groups.matches(node, state.substitutes))
            if current := self._finder.substituted(node, state):
                self._place(current, matches, self._groups.is_quantized(node))
            for value in node.results() if self._has_data_sizes else ():
                for name, _ in data_sizes.bindings(value):
                    self._binders.setdefault(name, state.current(value))
        outputs = list(map(state.current, self._graph.outputs))
        claims = live_steps(
            state.new_claims(),
            [*outputs, *self._binders.values()],
            reads=lambda claim: claim.operands,
            writes=lambda claim: claim.results,
            has_effect=lambda claim: claim.node.ordered,
        )
        if self._limited_range:
            claims = [
                dataclasses.replace(
                    claim, root=self._norm_roots.get(claim.root.outputs, claim.root)
                )
                for claim in with_masks(claims, outputs)
            ]
        binders = list(self._binders.values())
        return Placement(claims, outputs, self._refusals, self._decomposed, binders)

    def _place(self, node: Node, matches: Sequence[Match], is_quantized: bool) -> None:
        placed = self._options.placed_on(node)
        for target in self._targets_for(node, placed):
            try:
                candidate = self._candidate(node, matches, is_quantized, target)
            except Refused as refusal:
                if placed and target.name == placed.name:
                    raise _refused_placement(node, target, refusal) from None
                # What `host` lacks is news only if there is no vendor's refusal to show.
                if target is not HOST_TARGET or not self._options.vendors:
                    self._refusals.append(NodeRefusal(node, target.name, refusal))
            else:
                return self._state.accept(candidate)
        self._state.add(node, fallback_claim(node, node))

    def _targets_for(self, node: Node, placed: Target | None) -> list[Target]:
        """The backends to ask, in order."""
        vendors = self._options.vendors
        if node.bodies:
            return []
        obstacle = self._options.excluded(node) or _obstacle(node)
        if self._has_data_sizes:
            obstacle = obstacle or data_rules.obstacle(node, self._binders.keys())
        if placed and not (obstacle and obstacle.kind == "excluded"):
            if obstacle and placed.name != TORCH:
                raise _refused_placement(node, placed, obstacle)
            elsewhere = Refused(f"placed on {placed.name} by place=", kind="placed")
            earlier = itertools.takewhile(lambda target: target.name != placed.name, vendors)
            self._refusals += [NodeRefusal(node, target.name, elsewhere) for target in earlier]
            if placed.name == TORCH:
                return []
            own = [target for target in vendors if target.name == placed.name] or [placed]
            # Masks, indices and embedding lookups stay with `host`, as they would without `place`.
            is_stored = any(value.dtype in HALF_DTYPES for value in node.results())
            is_host_work = is_stored or host_rules.reads_only_masks(node, self._state.on_host)
            return [HOST_TARGET, *own] if is_host_work and not self._whole_graph else own
        if obstacle:
            names = [target.name for target in vendors or [HOST_TARGET]]
            self._refusals += [NodeRefusal(node, name, obstacle) for name in names]
            return []
        if not self._whole_graph and host_rules.prefers_host(node, self._state.on_host):
            return [HOST_TARGET, *vendors]
        return [*vendors, HOST_TARGET]

    def _candidate(
        self, node: Node, matches: Sequence[Match], is_quantized: bool, target: Target
    ) -> Assignment:
        """The backend's best candidate: a fused match before the node alone. Raises `Refused`."""
        if veto := self._options.vetoes.get((node.origin.name, target.name)):
            raise veto.with_traceback(None)
        if self._has_data_sizes and target.is_vendor:
            data_rules.require_fit_for_engine(node, target)
        elif self._has_data_sizes and not data_rules.bound_by(node) <= self._binders.keys():
            return self._whole(node, target)
        unfused = []
        for match in matches:
            try:
                candidate = self._finder.fused(match, target, self._state)
            except Refused as refusal:
                unfused.append(refusal)
            else:
                self._covered.update(match.node.members)
                return candidate
        # `host` can gather from the quantized table, which then never exists as floats.
        if target.is_vendor and is_table_lookup(matches):
            raise unfused[0]
        candidate = self._safe_norm(node, target) or self._finder.single(node, target, self._state)
        if node not in candidate.claims:
            results = list(map(candidate.current, node.results()))
            self._decomposed.append(Decomposed(node, target.name, results))
        if is_quantized:
            why = unfused[0] if unfused else "its operands and result are not all quantized"
            in_float = Refused(f"ran in float: {why}", kind="ran_in_float")
            self._refusals.append(NodeRefusal(node, target.name, in_float))
        return candidate

    def _whole(self, node: Node, target: Target) -> Assignment:
        """A claim on a node that binds a size. Only a visitor for its op can compute that size."""
        candidate = self._state.new_layer()
        candidate.add(node, claim_node(target, node, None, node))
        return candidate

    def _safe_norm(self, node: Node, target: Target) -> Assignment | None:
        """On an fp16 engine, a formula that cannot overflow, for a written-out norm's last node."""
        norm = self._norms.get(node.results()[0]) if self._norms and node.results() else None
        if not norm or target.max_magnitude is None:
            return None
        operands = tuple(value and self._state.current(value) for value in norm.formula.operands)
        formula = norm.formula._replace(operands=operands)
        candidate = self._finder.formula(formula, node, Request(target, node), self._state)
        if candidate:
            origins = (origin for step in norm.absorbed for origin in (step.origin, *step.absorbed))
            root = dataclasses.replace(node, absorbed=(*node.absorbed, *origins))
            self._norm_roots |= {step.outputs: root for step in (node, *norm.absorbed)}
        return candidate


def _refused_placement(node: Node, target: Target, refusal: Refused) -> OfframpError:
    where = ", ".join(filter(None, (node.origin.module, node.origin.source)))
    return OfframpError(
        f"place= sends {node.op} ({where}) to {target.name}, which refuses it: {refusal}. "
        "Place a smaller module, or send this op to PyTorch with exclude_ops"
    )


def _obstacle(node: Node) -> Refused | None:
    """Why no backend but PyTorch can take the node."""
    values = (*node.values(), *node.results())
    if node.op != "python.value" and any(value.dtype in SCALAR_DTYPES for value in values):
        reason = "it works on Python numbers that are computed at run time"
        return Refused(reason, kind="data_dependent")
    if node.outputs and not node.results() and not node.op.startswith("aten."):
        return Refused("nothing reads its result, so it runs only for its side effects")
    return None
