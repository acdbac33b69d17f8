"""Linear layers on few rows, with their operands swapped.

x @ weight.T   becomes   (weight @ x.T).T

XNNPACK keeps a block of the right operand in the cache, and streams the left one past it. With a
large weight on the right, its first pass waits for memory and computes little. On the left, the
weight is read as the work goes on, and needs no packing. Elementwise operations between two such
layers stay transposed.

The adapter does this, and not the serializer, since it depends on the sizes of a call.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from offramp.sdk import Dim, Op, Subgraph, Value, evaluate
from offramp_xnnpack.binding import BINARY, UNARY
from offramp_xnnpack.rewrites.writer import Writer

# The rows become the kernel's columns, and the widest kernel takes this many at once.
_COLUMNS = 32
# With more rows, the kernel is compute-bound anyway.
_MAX_ROWS = 128
# Smaller weights stay in the cache, and a short inner dimension does not repay the transposes.
_MIN_WEIGHTS, _MIN_DEPTH = 1 << 16, 256
_ELEMENTWISE = (UNARY.keys() | BINARY.keys()) - {"convert"}
_NO_LIMITS = {"output_min": -math.inf, "output_max": math.inf}


def stream_weights(graph: Subgraph, sizes: Mapping[str, int]) -> Subgraph:
    """`graph` must have been validated at these sizes."""
    transposed: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in graph.ops:
        writer, x, (output,) = Writer(op), op.inputs[0], op.outputs
        if _pays(op, sizes):
            _, weight, *bias = op.inputs
            result = writer.emit(
                "batch_matrix_multiply",
                [weight, transposed.get(x, x)],
                _swapped(output.shape),
                transpose_b=x not in transposed,
            )
            if bias:
                result = writer.emit("add", [result, Value.of(bias[0].data.reshape(-1, 1))])
            if op.attributes.keys() & _NO_LIMITS.keys():
                limits = {name: op.attributes.get(name, end) for name, end in _NO_LIMITS.items()}
                result = writer.emit("clamp", [result], **limits)
        elif op.type in _ELEMENTWISE and all(
            value in transposed and value.shape == output.shape for value in op.inputs
        ):
            result = writer.emit(op.type, [transposed[v] for v in op.inputs], **op.attributes)
        else:
            ops.append(op)
            continue
        transposed[output] = result
        axes = {"perm": _swapped(tuple(range(output.rank)))}
        ops += [*writer.ops, Op("static_transpose", (result,), op.outputs, axes, op.origin)]
    return replace(graph, ops=tuple(ops)).pruned() if transposed else graph


def _swapped(items: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return (*items[:-2], items[-1], items[-2])


def _pays(op: Op, sizes: Mapping[str, int]) -> bool:
    if op.type != "fully_connected" or op.inputs[0].rank < 2 or op.inputs[1].dtype != "float32":
        return False
    x, weight = op.inputs[:2]
    *batch, rows, depth = evaluate(x.shape, sizes)
    return (
        weight.is_constant
        and not x.is_constant
        and math.prod(batch) == 1
        and 0 < rows <= _MAX_ROWS
        and -rows % _COLUMNS <= rows // 16
        and math.prod(weight.fixed_shape) >= _MIN_WEIGHTS
        and depth >= _MIN_DEPTH
    )
