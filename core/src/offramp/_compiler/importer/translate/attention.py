"""Gives the operands of attention one symbol for each size that they must share.

Export does not relate the lengths of the keys, the values and the mask, so each tensor of a KV
cache keeps a symbol of its own.
"""

from collections.abc import Callable
from typing import Any

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.translate.emitter import Emitter
from offramp._ir.dims import Dim, Sym, apply
from offramp._ir.graph import Origin
from offramp._ir.values import Value


def with_shared_sizes(
    args: dict[str, Any], emitter: Emitter, origin: Origin, require: Callable[[Dim, str], None]
) -> dict[str, Any]:
    """The arguments, reshaped where needed. `require` gets each equality that this assumes."""
    # What the last two axes of each operand count. The axes before the heads are the batch.
    roles = {
        "query": ("query length", "head size"),
        "attn_mask": ("query length", "key length"),
        "key": ("key length", "head size"),
        "value": ("key length", "value size"),
    }
    shared: dict[str | int, Sym] = {}
    args = dict(args)
    for name, last_two in roles.items():
        if (x := args[name]) is None:
            continue
        shape = list(x.shape)
        for axis in range(-x.rank, 0):
            if isinstance(size := shape[axis], Sym) and not (axis == -3 and args["enable_gqa"]):
                shape[axis] = shared.setdefault(last_two[axis] if axis >= -2 else axis, size)
                if shape[axis] != size:
                    problem = f"attention's {name} does not fit its other operands"
                    require(apply("==", shape[axis], size), problem)
        if tuple(shape) != x.shape:
            result = Value(x.dtype, shape)
            args[name] = emitter.tensor(aten.reshape.default, result, origin, x, result.shape)
    return args
