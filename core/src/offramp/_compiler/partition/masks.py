"""Finds the values in which a very negative number only means "masked".

An fp16 engine saturates -inf and the lowest float. That is harmless where every path
from the value ends in an op, such as softmax, that gives the same for any very negative number.
"""

import dataclasses
from collections.abc import Sequence

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim
from offramp._compiler.passes.norms import scalar_of
from offramp._ir.values import Value
from offramp._ir.views import movement
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Unary, Where
from offramp._ir.views.layers import Attention
from offramp._ir.views.reduction import Reduce, Softmax

# A saturated score times this is still far below any that softmax would notice.
_MIN_SCALE = 1 / 256


def with_masks(claims: Sequence[Claim], outputs: Sequence[Value]) -> list[Claim]:
    """The claims, in their topological order, each with its `masks` filled in."""
    exact = set(outputs)
    for claim in reversed([each for whole in claims for each in whole.parts]):
        harmless = _harmless(claim, passes_on=exact.isdisjoint(claim.results))
        exact.update(value for value in claim.operands if value not in harmless)
    return [
        dataclasses.replace(claim, masks=frozenset({*claim.operands, *claim.results} - exact))
        for claim in claims
    ]


def _harmless(claim: Claim, passes_on: bool) -> Sequence[Value | None]:
    """The operands that may be saturated. With `passes_on`, the results may be too."""
    if claim.node.members:
        return ()
    if "attention" in claim.root.op and isinstance(root := view_of(claim.root), Attention):
        return [v for v in claim.operands if v not in (root.query, root.key, root.value)]
    if claim.root.op in ("aten.logsumexp.default", "aten._safe_softmax.default"):
        return claim.operands
    match view := claim.view or view_of(claim.node):
        case Softmax(log=False) | Unary(function="exp" | "sigmoid" | "tanh"):
            return claim.operands
        case Reduce(function="max") | Binary(function="maximum"):
            return claim.operands
        case Clamp(minimum=float()):
            return claim.operands
        case _ if not passes_on:
            return ()
        case Binary(function="sub"):
            return [view.left]
        case Binary(function="mul") if scalar_of(view.right) >= _MIN_SCALE:
            return [view.left]
        case Binary(function="div") if 0 < scalar_of(view.right) <= 1 / _MIN_SCALE:
            return [view.left]
        case Binary(function="add" | "minimum") | Softmax() | Where() | Cast() | Clamp():
            return claim.operands
    return claim.operands if type(view).__module__ == movement.__name__ else ()
