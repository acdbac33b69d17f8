"""Probes: extra scalar outputs that show when a value saturates inside a partition.

The runtime checks only what crosses a partition's boundary, and `x * y / z` is back in range by
then. A probe reduces `x * y` to its largest magnitude on the engine, so that the check sees it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim, claim_node
from offramp._compiler.partition.discarded import Branch, branches, sigmoid_divisors
from offramp._compiler.partition.host_rules import takes_whole_graph
from offramp._compiler.passes.norms import scalar_of
from offramp._errors import Refused
from offramp._ir.graph import Node
from offramp._ir.values import Value, is_float
from offramp._ir.views import movement
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Where
from offramp._ir.views.layers import Conv, GroupNorm, LayerNorm, Linear, RmsNorm
from offramp._ir.views.reduction import Softmax

_BOUNDED = ("sigmoid", "hardsigmoid", "tanh", "sin", "cos", "erf", "sign")
_GROWING = ("mul", "div", "pow", "square", "reciprocal", "exp", "exp2", "expm1", "sinh", "cosh")
_SHRINKING = ("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10", "log1p", "asinh", "acosh")
_DIVISIONS = ("div", "floor_divide", "trunc_divide", "remainder", "fmod", "atan2")
# Optional probes may make two passes over this share of a partition's work, counted in elements,
# or over so many elements as take less time than a call.
_SHARE, _FREE_ELEMENTS, _MACS_PER_ELEMENT = 0.025, 1 << 15, 128
# A masked score may have been scaled, or added to. So a row counts as masked below -65504 / 16.
_ROW_GAIN = 16.0
# Adding a residual can bring a saturated value just under the limit. So a norm's input counts as
# saturated from 65504 / 1.125.
_NORM_GAIN = 1.125

# An ATen op, its arguments after the first, and the shape of its result.
_Step = tuple[str, dict[str, Any], tuple[int, ...]]


class _Probe(NamedTuple):
    """A chain of `steps` on `x`, which runs right after the claim `anchor`."""

    anchor: Claim
    x: Value
    steps: list[_Step]
    is_mask: bool = False

    def claims(self) -> list[Claim]:
        values = [self.x, *(Value("float32", shape) for *_, shape in self.steps)]
        masks = self.anchor.masks & {self.x} | set(values[1 : None if self.is_mask else -1])
        root, claims = self.anchor.root, []
        for (op, args, _), (x, result) in zip(self.steps, pairwise(values), strict=True):
            node = Node(f"aten.{op}", {"self": x, **args}, (result,), root.origin)
            claim = claim_node(self.anchor.target, node, view_of(node), root)
            claims.append(dataclasses.replace(claim, masks=masks, is_probe=True))
        return claims


def with_probes(groups: Sequence[Sequence[Claim]], crossing: set[Value]) -> list[Sequence[Claim]]:
    """The partitions with the claims of their probes, whose results are added to `crossing`."""
    if not any(map(_is_probed, (group[0] for group in groups))):
        return list(groups)
    producers = {value: claim for group in groups for claim in group for value in claim.results}
    probes: list[_Probe] = []
    for group in groups:
        branch_of = branches(group, crossing) if _is_probed(group[0]) else {}
        probes += _of_peaks(group, crossing, branch_of)
        for claim in group:
            probes += _of_rows(claim, producers, crossing, branch_of)
    after: dict[Claim, list[Claim]] = {}
    for probe in probes:
        with suppress(Refused):
            claims = probe.claims()
            after.setdefault(probe.anchor, []).extend(claims)
            crossing.update(claims[-1].results)
    return [[each for c in group for each in (c, *after.get(c, ()))] for group in groups]


def _is_probed(claim: Claim) -> bool:
    """Nothing would read a probe in a `.pte`, or in a graph that is to stand alone."""
    target = claim.target
    return target.saturates and target.pte is None and not takes_whole_graph(target)


def _is_whole(claim: Claim) -> bool:
    """Whether it claims the model's own node, and not a piece of a decomposition."""
    return (claim.node.op, claim.node.outputs) == (claim.root.op, claim.root.outputs)


def _normalizes(claim: Claim) -> bool:
    """Whether it is a norm, or the division in a formula that replaced one."""
    match claim.view or view_of(claim.node):
        case GroupNorm() | LayerNorm() | RmsNorm():
            return True
        case Binary(function="div", right=divisor):
            return not (_is_whole(claim) or divisor.is_constant)
    return False


def _of_peaks(
    group: Sequence[Claim], crossing: set[Value], branch_of: Mapping[Value, Branch | None]
) -> Iterator[_Probe]:
    """What enters a norm, division, root or logarithm. Then products and powers, in a budget."""
    if not _is_probed(group[0]):
        return
    harmless = sigmoid_divisors(group, crossing)
    unchecked: dict[Value, Claim] = {}
    unit: set[Value] = set()
    norms = {claim.root for claim in group if _normalizes(claim)}
    norm_inputs: list[Value] = []
    needed, optional, work = [], [], 0
    for claim in group:
        view, results = claim.view or view_of(claim.node), claim.results
        if claim.root in norms:
            read = (value for value in claim.operands if value in unchecked)
            norm_inputs += (value for value in read if unchecked[value].root is not claim.root)
        if len(results) != 1 or any(v.is_dynamic for v in (*claim.operands, *results)):
            continue
        function, (result,) = getattr(view, "function", None), results
        macs = math.prod(view.weight.fixed_shape[1:]) if isinstance(view, Conv | Linear) else 0
        work += int(result.numel) * (1 + macs // _MACS_PER_ELEMENT)
        sides = (view.left, view.right) if isinstance(view, Binary) else ()
        large = [v for v in sides if v not in unit and not abs(scalar_of(v)) <= 1]
        is_scaled_down = (function == "mul" and len(large) < 2) or (
            function == "div" and any(abs(scalar_of(v)) >= 1 for v in sides[1:])
        )
        # The pieces of a norm, and of other decompositions, keep their own values in range.
        is_whole = _is_whole(claim)
        if is_whole and function in _SHRINKING + _DIVISIONS and not is_scaled_down:
            needed += [value for value in claim.operands if value in unchecked]
        moves = type(view).__module__ == movement.__name__ or isinstance(view, Clamp)
        if (
            function in _BOUNDED
            or (isinstance(view, Softmax) and not view.log)
            or (isinstance(view, Cast) and view.input.dtype == "bool")
            or (moves and unit.issuperset(claim.operands))
        ):
            unit.add(result)
        elif (moves or function in ("abs", "neg")) and unchecked.keys().isdisjoint(claim.operands):
            pass
        elif result.dtype == "float32" and not (
            result in crossing or result in claim.masks or result in harmless
        ):
            unchecked[result] = claim
            if is_whole and function in _GROWING and not is_scaled_down:
                optional.append(result)
    budget = max(work * _SHARE, _FREE_ELEMENTS)
    for value in sorted((v for v in optional if v not in needed), key=lambda v: int(v.numel)):
        if (budget := budget - int(value.numel)) >= 0:
            needed.append(value)
    for x in dict.fromkeys(needed + norm_inputs):
        anchor = unchecked[x]
        steps: list[_Step] = [("abs.default", {}, x.fixed_shape)]
        if branch := branch_of.get(x):
            anchor, steps = branch.where, [*steps, _selected(branch, x.fixed_shape)]
        steps += _reduced("amax", steps[-1][2])
        if x in norm_inputs:
            steps.append(("mul.Scalar", {"other": _NORM_GAIN}, ()))
        yield _Probe(anchor, x, steps)


def _of_rows(
    claim: Claim,
    producers: Mapping[Value, Claim],
    crossing: set[Value],
    branch_of: Mapping[Value, Branch | None],
) -> Iterator[_Probe]:
    """The lowest row maximum of a softmax's scores, which saturates if a row is masked throughout.

    With -inf, PyTorch then gives NaN, and the engine equal weights. With the lowest float, both
    give equal weights. If only a call shows which it is, the probe is itself marked as a mask.
    """
    if "softmax" not in claim.node.op or "attention" in claim.root.op or claim.node.members:
        return
    x, axis = claim.node.args.get("self"), claim.node.args.get("dim")
    if not (isinstance(x, Value) and isinstance(axis, int) and x.rank) or x.is_dynamic:
        return
    chain = _mask_chain(x, producers)
    constants = [value for value in chain if value.is_constant and value.dtype == "float32"]
    is_certain = any(np.isneginf(value.data).any() for value in constants)
    if not is_certain and all(value.is_constant or value in producers for value in chain):
        return
    rows = tuple(1 if i == axis % x.rank else size for i, size in enumerate(x.fixed_shape))
    peaks: _Step = ("amax.default", {"dim": (axis % x.rank,), "keepdim": True}, rows)

    def lowest(*steps: _Step) -> list[_Step]:
        return [*steps, *_reduced("amin", steps[-1][2]), ("mul.Scalar", {"other": _ROW_GAIN}, ())]

    # Scores that leave an engine no longer show whether they were -inf, so probe them there.
    left = (v for v in chain[1:] if v in crossing and v in producers and v.shape == x.shape)
    for value in x, *left:
        anchors = (producers.get(x, claim), claim) if value is x else (producers[value],)
        anchor, steps = next(filter(_is_probed, anchors), None), lowest(peaks)
        # The model may replace the NaN, as in `softmax(x).masked_fill(mask, 0)`.
        if value is x and x not in crossing and (branch := branch_of.get(claim.results[0])):
            anchor, steps = branch.where, lowest(peaks, _selected(branch, rows))
        if anchor and value.dtype == "float32":
            yield _Probe(anchor, value, steps, is_mask=not is_certain)


def _mask_chain(x: Value, producers: Mapping[Value, Claim]) -> list[Value]:
    """`x`, and the values from which -inf could reach it."""
    found: dict[Value, None] = {}
    pending = [x]
    while pending:
        if (value := pending.pop()) in found or not is_float(value.dtype):
            continue
        found[value] = None
        if claim := producers.get(value):
            match view := claim.view or view_of(claim.node):
                case Binary(left=a, right=b) | Where(if_true=a, if_false=b):
                    pending += a, b
                case _ if isinstance(view, Cast) or type(view).__module__ == movement.__name__:
                    pending += claim.node.values()
    return list(found)


def _selected(branch: Branch, shape: tuple[int, ...]) -> _Step:
    """Zeros in place of the elements that the branch's `where` discards."""
    shape = np.broadcast_shapes(shape, branch.condition.fixed_shape)
    if branch.side:
        return "where.ScalarOther", {"condition": branch.condition, "other": 0.0}, shape
    return "masked_fill.Scalar", {"mask": branch.condition, "value": 0.0}, shape


def _reduced(name: str, shape: tuple[int, ...]) -> list[_Step]:
    axes = tuple(range(len(shape)))
    return [(f"{name}.default", {"dim": axes, "keepdim": False}, ())] if axes else []
