"""A batched matmul by a constant, as a grouped pointwise convolution.

XNNPACK's matmul bypasses the weights cache, so the runtime for each set of dynamic sizes would hold
a packed copy of its own. Its convolution uses the cache, and runs the same kernel.
"""

import math

import numpy as np

from offramp.sdk import Op, Value
from offramp_xnnpack.rewrites.writer import Writer


def as_grouped_convolution(op: Op) -> list[Op] | None:
    if op.type != "batch_matrix_multiply" or not op.inputs[1].is_constant:
        return None
    writer, (x, weight), transposed = Writer(op), op.inputs, op.attributes["transpose_b"]
    *batch, rows, columns = op.outputs[0].shape
    depth, last = int(x.shape[-1]), len(batch)
    counts = (1,) * (last + 2 - weight.rank) + weight.fixed_shape[:-2]
    groups = math.prod(counts)

    def transpose(x: Value, order: list[int]) -> Value:
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return writer.reshape(x, tuple(x.shape[axis] for axis in order))
        return writer.transpose(x, order)

    if x.shape != (*batch, rows, depth):
        ones = Value.of(np.ones((*counts, 1, 1), np.float32))
        x = writer.emit("multiply", [x, ones], (*batch, rows, depth))
    shared = [axis for axis, count in enumerate(counts) if count == 1]
    order = [*shared, last, *(axis for axis in range(last) if axis not in shared), last + 1]
    x = transpose(x, order)
    pixels = math.prod(x.shape[: len(shared) + 1])
    shape = groups * int(columns), 1, 1, depth
    filters = Value(
        "float32",
        shape,
        lambda: (weight.data if transposed else weight.data.swapaxes(-1, -2)).reshape(shape),
    )
    y = writer.emit(
        "convolution_2d",
        [writer.reshape(x, (1, pixels, 1, groups * depth)), filters],
        (1, pixels, 1, shape[0]),
        padding=(0, 0, 0, 0),
        stride=(1, 1),
        dilation=(1, 1),
        groups=groups,
    )
    transpose(writer.reshape(y, (*x.shape[:-1], columns)), np.argsort(order).tolist())
    return writer.finish()
