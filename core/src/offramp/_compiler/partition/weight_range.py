"""Keeps bfloat16 constants that float16 cannot hold away from fp16 engines."""

import numpy as np

from offramp._compiler.importer.readers import view_of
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


def require_weights_in_range(node: Node, target: Target) -> None:
    """Raises `Refused` if a constant would overflow, or if all of a factor would underflow."""
    limit = target.max_magnitude
    for value in node.values() if limit is not None else ():
        if not isinstance(value, Widened) or value.source.dtype != "bfloat16":
            continue
        view, data = view_of(node), value.data
        is_term = isinstance(view, Where | Attention) or (
            isinstance(view, Binary) and view.function in ("add", "sub", "maximum", "minimum")
        )
        counted = np.isfinite(data) & (data > _MASK if is_term else True)
        peak = float(np.abs(data).max(initial=0, where=counted))
        is_factor = not is_term and value is not node.args.get("bias") and "norm" not in node.op
        if peak > (limit or 0) or (is_factor and 0 < peak < _SMALLEST):
            raise Refused(
                f"the largest element of a bfloat16 constant is {peak:.3g}, which the engine's "
                "16-bit floats cannot hold"
            )
