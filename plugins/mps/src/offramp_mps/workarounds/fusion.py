"""Keeps MPSGraph from fusing a matmul with its neighbours, where the fusion has known faults.

- With an addition: on macOS 26 the kernel drops the addend, or wraps a batch index at 65,536.
- With a softmax and a second matmul: from macOS 15 the attention kernel has given NaN and other
  wrong results, and has leaked memory.
- With the reshape of an operand that has over four axes, some of size 1: macOS 27 aborts.
"""

import dataclasses
from collections.abc import Sequence

from offramp.sdk import Op, Value
from offramp_mps.vocabulary import FLOAT
from offramp_mps.workarounds.emitter import Emitter

_ENDS_A_FUSION = ("addition", "subtraction", "softMax")
# What a fusion may reach across: layout, precision, a scale and a mask.
_INSIDE_A_FUSION = ("reshape", "transpose", "cast", "multiplication", "division", "select")


def _barrier(emit: Emitter, x: Value) -> Value:
    """`x` unchanged, in a form that no compiler folds. MPSGraph sees through `x + 0` and identity.

    PyTorch adds 1e-20 instead, but that changes zeros, and is itself an addend or a mask.
    """
    is_nan, negated = emit.unary("isNaN", x, "bool"), emit.unary("negative", x, x.dtype)
    op = emit.make("select", [negated, x], x.fixed_shape)
    return emit.keep(dataclasses.replace(op, inputs=(is_nan, *op.inputs)))


def prevent(ops: Sequence[Op]) -> tuple[Op, ...]:
    result: list[Op] = []
    from_matmul: set[Value] = set()
    flattened: set[Value] = set()
    for op in ops:
        fusible = set()
        if op.type == "matrixMultiplication":
            fusible = flattened.intersection(op.inputs)
            from_matmul.update(op.outputs)
        elif op.type in _ENDS_A_FUSION and op.outputs[0].dtype in FLOAT:
            fusible = from_matmul.intersection(op.inputs)
        elif op.type in _INSIDE_A_FUSION and not from_matmul.isdisjoint(op.inputs):
            from_matmul.update(op.outputs)
        if op.type == "reshape":
            (source,) = op.inputs
            if source in flattened or (source.rank > 4 and 1 in source.shape):
                flattened.update(op.outputs)
        if fusible:
            emit = Emitter(result, op.origin)
            inputs = tuple(_barrier(emit, x) if x in fusible else x for x in op.inputs)
            op = dataclasses.replace(op, inputs=inputs)
        result.append(op)
    return tuple(result)
