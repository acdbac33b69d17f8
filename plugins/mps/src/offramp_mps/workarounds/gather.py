"""MPSGraph's gathers pass integers through float32, which rounds those above 2**24."""

import functools

from offramp.sdk import Op, Value
from offramp_mps.workarounds.emitter import Emitter

_EXACT_BITS = 24
_WIDTHS = {"int32": 32, "int64": 64}


def _is_exact(x: Value) -> bool:
    if x.dtype not in _WIDTHS:
        return True
    return x.is_constant and max(-int(x.data.min()), int(x.data.max())) <= 2**_EXACT_BITS


def exact(emit: Emitter, op: Op) -> Value:
    """Gathers wide integers 24 bits at a time."""
    x, indices = op.inputs
    if _is_exact(x):
        return emit.keep(op)
    fields = []
    for shift in range(0, _WIDTHS[x.dtype], _EXACT_BITS):
        # With the mask, it does not matter whether the shift extends the sign.
        mask = 2 ** min(_EXACT_BITS, _WIDTHS[x.dtype] - shift) - 1
        field = emit.binary("bitwiseRightShift", x, shift) if shift else x
        field = emit.cast(emit.binary("bitwiseAND", field, mask), "int32")
        field = emit.op(op.type, [field, indices], op.outputs[0].fixed_shape, **op.attributes)
        field = emit.cast(field, x.dtype)
        fields.append(emit.binary("bitwiseLeftShift", field, shift) if shift else field)
    return functools.reduce(functools.partial(emit.binary, "bitwiseOR"), fields)
