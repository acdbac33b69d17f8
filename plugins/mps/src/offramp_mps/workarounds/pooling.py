"""MPSGraph's average pooling carries rounding errors along a row, from window to window.

After many large values, a window of zeros can come out negative.
"""

import math

import numpy as np

from offramp.sdk import Op, Value
from offramp_mps.limits import MAX_KERNEL
from offramp_mps.workarounds.convolution import in_pieces
from offramp_mps.workarounds.emitter import Emitter


def average(emit: Emitter, op: Op) -> Value:
    """Sums each window on its own: a small one by a depthwise convolution with ones."""
    (x,), shape, window = op.inputs, op.outputs[0].fixed_shape, dict(op.attributes)
    kernel, counts_padding = window.pop("kernel"), window.pop("includeZeroPad")
    is_small, total, counts = math.prod(kernel) <= MAX_KERNEL, x, []
    if is_small:
        ones = emit.full((1, shape[1], *kernel), 1, x.dtype)
        # PyTorch, whose route is the best tested, convolves a single channel in the plain way.
        kind, groups = (
            ("depthwiseConvolution", {}) if shape[1] > 1 else ("convolution", {"groups": 1})
        )
        total = in_pieces(emit, emit.make(kind, [x, ones], shape, **window, **groups))
    for at, axis in enumerate((2, 3)):
        size, stride = kernel[at], window["strides"][at]
        before, after = window["padding"][2 * at : 2 * at + 2]
        if not is_small:
            padded = emit.pad(total, axis, before, after)
            total = _window_sums(emit, padded, axis, size, stride, shape[axis])
        if counts_padding or before == after == 0:
            counts.append(np.array([size]))
        else:
            starts = np.arange(shape[axis]) * stride - before
            counts.append(np.minimum(starts + size, x.fixed_shape[axis]) - np.maximum(starts, 0))
    return emit.binary("division", total, Value.of(np.outer(*counts).astype(x.dtype)))


def _window_sums(emit: Emitter, x: Value, axis: int, size: int, stride: int, count: int) -> Value:
    """Adds up sums of 1, 2, 4, ... neighbours, one for each bit of `size`."""
    if count == 1:
        shape = [1 if other == axis else n for other, n in enumerate(x.fixed_shape)]
        return emit.op("reductionSum", [emit.slice(x, axis, 0, size)], shape, axes=(axis,))
    terms, width = [], 1
    while True:
        if size & width:
            terms.append(emit.slice(x, axis, size % width, count, stride))
        if size < 2 * width:
            return emit.sum(terms)
        length = x.fixed_shape[axis] - width
        x = emit.sum(emit.slice(x, axis, start, length) for start in (0, width))
        width *= 2
