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
from offramp._compiler.partition.patterns import Group, PatternFinder, has_patterns, model_node
from offramp._compiler.partition.quantized_groups import QuantizedGroups, float_substitute
from offramp._compiler.partition.shared_pieces import Decomposed
from offramp._compiler.partition.weight_range import require_weights_in_range, saturated_factors
from offramp._compiler.targets import HOST_TARGET, Target
from offramp._errors import OfframpError, Refused
from offramp._ir import data_sizes
from offramp._ir.graph import Graph, Node
from offramp._ir.half import HALF_DTYPES
from offramp._ir.liveness import live_steps
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._plugin.discovery import TORCH

# Identifies a node, whatever its operands were replaced with.
_Outputs = tuple[Value | None, ...]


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
    placement = _Placer(graph, options, sizes).run()
    # Which values are masks is known only once every node has a claim.
    vetoes = saturated_factors(placement.claims)
    if vetoes.keys() <= options.vetoes.keys():
        return placement
    options = dataclasses.replace(options, vetoes={**options.vetoes, **vetoes})
    return place_nodes(graph, options, sizes)


class _Placer:
    def __init__(self, graph: Graph, options: Options, sizes: Mapping[str, int]) -> None:
        self._graph, self._options = graph, options
        # The conformance kit tests a backend's visitors even on nodes that change nothing.
        self._keeps_no_ops = any(target.whole_graph for target in options.vendors)
        self._finder = CandidateFinder(sizes, skip_no_ops=not self._keeps_no_ops)
        self._groups = QuantizedGroups(graph)
        whole = [target for target in options.vendors if host_rules.takes_whole_graph(target)]
        self._for_masks = [*whole, HOST_TARGET, *(t for t in options.vendors if t not in whole)]
        self._with_patterns = [target for target in options.vendors if has_patterns(target)]
        self._patterns = PatternFinder(graph, self._groups) if self._with_patterns else None
        # By a node's outputs: the vendors that may take it in a pattern, and the pattern it is in.
        self._open_to: dict[_Outputs, Sequence[Target]] = {}
        self._in_pattern: dict[_Outputs, set[_Outputs]] = {}
        # By a node's outputs: the error for a `place=` that only a pattern can still fulfil.
        self._misplaced: dict[_Outputs, OfframpError] = {}
        self._limited_range = any(target.max_magnitude is not None for target in options.vendors)
        self._norms = written_out(graph, options.excluded) if self._limited_range else {}
        # By a node's outputs: the last node of the written-out norm that it is part of.
        self._norm_roots: dict[_Outputs, Node] = {}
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
                self._place(node, current, matches)
            for value in node.results() if self._has_data_sizes else ():
                for name, _ in data_sizes.bindings(value):
                    self._binders.setdefault(name, state.current(value))
        for error in self._misplaced.values():
            raise error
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

    def _place(self, original: Node, node: Node, matches: Sequence[Match]) -> None:
        """`node` is the graph's `original` on its current operands."""
        placed, is_quantized = self._options.placed_on(node), self._groups.is_quantized(original)
        targets = self._targets_for(node, placed)
        may_join = self._with_patterns and self._may_join_pattern(node)
        for position, target in enumerate(targets):
            unfused: list[str] = []
            if may_join:
                self._open_to[node.outputs] = targets[: position + 1]
                if target in self._with_patterns and self._claim_pattern(original, target, unfused):
                    return
            try:
                candidate = self._candidate(node, matches, is_quantized, target)
            except Refused as alone:
                is_explained = (
                    not unfused or (node.origin.name, target.name) in self._options.vetoes
                )
                refusal = (
                    alone if is_explained else Refused(f"{alone}; {unfused[0]}", kind=alone.kind)
                )
                if placed and target.name == placed.name:
                    error = _refused_placement(node, target, refusal)
                    if target is targets[-1] and not may_join:
                        raise error from None
                    self._misplaced[node.outputs] = error
                # What `host` lacks is news only if there is no vendor's refusal to show.
                if target is not HOST_TARGET or not self._options.vendors:
                    self._refusals.append(NodeRefusal(node, target.name, refusal))
            else:
                self._misplaced.pop(node.outputs, None)
                self._state.accept(candidate)
                return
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
            if not is_host_work or self._keeps_no_ops:
                return own
            is_first = host_rules.takes_whole_graph(own[0])
            return [*own, HOST_TARGET] if is_first else [HOST_TARGET, *own]
        if obstacle:
            names = [target.name for target in vendors or [HOST_TARGET]]
            self._refusals += [NodeRefusal(node, name, obstacle) for name in names]
            return []
        if host_rules.prefers_host(node, self._state.on_host):
            return self._for_masks
        return [*vendors, HOST_TARGET]

    def _claim_pattern(self, node: Node, target: Target, refusals: list[str]) -> bool:
        """Claim a group that ends at the node, or add to `refusals`.

        Its other nodes already have claims of their own. Nothing reads those now, so they die.
        """
        assert self._patterns is not None
        for group in self._patterns.ending_at(node, target):
            try:
                self._require_available(group, target)
                self._patterns.require_private(group)
                match = group.match(self._state.current)
                for member in match.node.members:
                    require_weights_in_range(model_node(member), target)
                self._state.accept(self._finder.fused(match, target, self._state))
            except Refused as refusal:
                others = ", ".join(member.origin.name for member in group.nodes[:-1])
                refusals.append(f"not fused with {others}: {refusal}")
                continue
            taken = {model_node(member).outputs for member in group.nodes}
            self._in_pattern |= dict.fromkeys(taken, taken)
            for member in group.nodes[:-1]:
                self._open_to[model_node(member).outputs] = [target]
            # The quantize nodes go too: those inside, and the one after the last op.
            taken = taken | {member.outputs for member in group.nodes}
            self._covered.add(self._graph.producers[match.node.results()[0]])
            names = [vendor.name for vendor in self._options.vendors]
            earlier = names[: names.index(target.name)]
            self._misplaced = {k: v for k, v in self._misplaced.items() if k not in taken}
            self._decomposed = [d for d in self._decomposed if d.node.outputs not in taken]
            self._refusals = [
                r for r in self._refusals if r.node.outputs not in taken or r.backend in earlier
            ]
            return True
        return False

    def _require_available(self, group: Group, target: Target) -> None:
        """A pattern takes no node from an earlier backend, and all of another pattern or none."""
        nodes = list(map(model_node, group.nodes))
        members = {node.outputs for node in nodes}
        for node in nodes:
            name = node.origin.name
            if veto := self._options.vetoes.get((name, target.name)):
                raise Refused(f"{name} is refused: {veto}")
            if target not in self._open_to.get(node.outputs, ()):
                raise Refused(f"{name} has to run elsewhere, or on its own")
            if not self._in_pattern.get(node.outputs, members) <= members:
                raise Refused(f"{name} is part of another pattern")

    def _may_join_pattern(self, node: Node) -> bool:
        needs_formula = any(value in self._norms for value in node.results())
        has_data_sizes = self._has_data_sizes and data_sizes.in_node(node)
        return not (node.ordered or needs_formula or has_data_sizes)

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
