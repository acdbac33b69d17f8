"""Keeps constants that float16 cannot hold away from fp16 engines."""

from collections.abc import Sequence

import numpy as np

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim
from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir.graph import Node
from offramp._ir.half import Widened
from offramp._ir.views.elementwise import Binary, Where
from offramp._ir.views.layers import Attention

# Below this, float16 has fewer significant bits than bfloat16.
_SMALLEST = 2.0**-17
# A constant that is added or selected, and is below this, is a mask. An engine may saturate it.
_MASK = -1e8
_TERMS = "add", "sub", "maximum", "minimum"


def require_weights_in_range(node: Node, target: Target) -> None:
    """Raises `Refused` if a constant would overflow, or if all of a factor would underflow."""
    limit = target.max_magnitude
    for value in node.values() if limit is not None else ():
        if not isinstance(value, Widened) or value.source.dtype != "bfloat16":
            continue
        view, data = view_of(node), value.data
        is_term = isinstance(view, Where | Attention) or (
            isinstance(view, Binary) and view.function in _TERMS
        )
        counted = np.isfinite(data) & (data > _MASK if is_term else True)
        peak = float(np.abs(data).max(initial=0, where=counted))
        is_factor = not is_term and value is not node.args.get("bias") and "norm" not in node.op
        if peak > (limit or 0) or (is_factor and 0 < peak < _SMALLEST):
            raise Refused(
                f"the largest element of a bfloat16 constant is {peak:.3g}, which the engine's "
                "16-bit floats cannot hold"
            )


def saturated_factors(claims: Sequence[Claim]) -> dict[tuple[str, str], Refused]:
    """Vetoes for the nodes that scale by a constant which their engine would saturate.

    The result would be wrong and yet in range. Only a product that is a mask may have one.
    """
    vetoes = {}
    for claim in claims:
        view, limit = claim.view, claim.target.max_magnitude
        if limit is None or not claim.target.saturates:
            continue
        if not isinstance(view, Binary) or view.function in _TERMS:
            continue
        if view.function == "mul" and view.output in claim.masks:
            continue
        for value in view.left, view.right:
            if value.is_constant and value.dtype == "float32" and np.abs(value.data).max() > limit:
                reason = f"a constant is beyond {limit:g}, the largest of the engine's floats"
                vetoes[claim.root.origin.name, claim.target.name] = Refused(reason)
    return vetoes
