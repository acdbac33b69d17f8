"""Convolutions as pointwise ones, on patches that are first copied side by side (im2col).

With AVX2 but not AVX-512, XNNPACK's kernel for every other convolution has 40% of the pointwise
one's speed. The adapter does this, and not the serializer, since it depends on the CPU.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value, evaluate
from offramp_xnnpack.rewrites import cpu
from offramp_xnnpack.rewrites.writer import Writer, replace_ops

# Fewer output channels do not repay the copies. A wider window or stride needs too many of them.
_MIN_OUTPUTS, _MAX_SPAN = 48, 16
# Patch elements per block. Build time grows with the number of blocks.
_BLOCK, _MAX_BLOCKS = 1 << 19, 32
_POINTWISE = {"padding": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}


def suits_this_cpu() -> bool:
    return cpu.has("AVX2", "X86_V3") and not cpu.has("AVX512F", "X86_V4")


def copy_patches(graph: Subgraph, sizes: Mapping[str, int]) -> Subgraph:
    """`graph` must have been validated at these sizes."""
    if not suits_this_cpu():
        return graph
    return replace_ops(graph, lambda op: _in_blocks(op, sizes) if _pays(op, sizes) else None)


def _geometry(op: Op, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    return [evaluate(op.attributes[name], sizes) for name in _POINTWISE]


def _pays(op: Op, sizes: Mapping[str, int]) -> bool:
    """The answer is the same at all nonempty sizes, so that a weight is packed only once."""
    if op.type != "convolution_2d" or op.inputs[1].dtype != "float32":
        return False
    if 0 in evaluate(op.outputs[0].shape, sizes) or op.attributes["groups"] != 1:
        return False
    outputs, *kernel, _ = op.inputs[1].fixed_shape
    padding, stride, dilation = _geometry(op, sizes)
    spans = [(taps - 1) * apart + 1 for taps, apart in zip(kernel, dilation, strict=True)]
    pointwise = max(*kernel, *stride) == 1 and not any(padding)
    return not pointwise and outputs >= _MIN_OUTPUTS and max(*spans, *stride) <= _MAX_SPAN


def _in_blocks(op: Op, sizes: Mapping[str, int]) -> list[Op]:
    writer = Writer(op)
    x, weight, *bias = op.inputs
    outputs, *kernel, channels = weight.fixed_shape
    (top, _, _, left), stride, dilation = _geometry(op, sizes)
    *whole, _ = evaluate(op.outputs[0].shape, sizes)
    depth = math.prod(kernel) * channels
    matrix = Value.of(weight.data.reshape(outputs, 1, 1, depth))

    def extent(axis: int, windows: int) -> int:
        """The pixels that `windows` windows cover, rounded up to whole strides."""
        return (windows + (kernel[axis] - 1) * dilation[axis] // stride[axis]) * stride[axis]

    def side_by_side(x: Value, axis: int, outer: int, windows: int, *inner: int) -> Value:
        """[outer, pixels, a, b] becomes [outer, windows, 1, a, taps * b]."""
        step, shape = stride[axis], (outer, windows, 1, *inner)
        x = writer.reshape(x, (outer, extent(axis, windows) // step, step, *inner))
        starts = [divmod(tap * dilation[axis], step) for tap in range(kernel[axis])]
        return writer.concatenate([writer.slice(x, (0, *at, 0, 0), shape) for at in starts], 4)

    def block(spans: list[range]) -> Value:
        batch, rows, columns = map(len, spans)
        corner = spans[0].start, spans[1].start * stride[0], spans[2].start * stride[1], 0
        pixels = writer.slice(x, corner, (batch, extent(0, rows), extent(1, columns), channels))
        lines = side_by_side(pixels, 1, batch * extent(0, rows), columns, 1, channels)
        patches = side_by_side(lines, 0, batch, rows, columns, kernel[1] * channels)
        operands = [writer.reshape(patches, (batch, rows, columns, depth)), matrix, *bias]
        shape = batch, rows, columns, outputs
        return writer.emit(op.type, operands, shape, **{**op.attributes, **_POINTWISE})

    batch, height, width, _ = evaluate(x.shape, sizes)
    bottom = max(0, extent(0, whole[1]) - top - height)
    right = max(0, extent(1, whole[2]) - left - width)
    if top or left or bottom or right:
        shape = batch, top + height + bottom, left + width + right, channels
        padding = {"before": (0, top, left, 0), "after": (0, bottom, right, 0)}
        x = writer.emit("static_constant_pad", [x], shape, **padding, value=0.0)
    writer.in_blocks(whole, max(_BLOCK // depth, math.prod(whole) // _MAX_BLOCKS, 1), block)
    # Each block has been clamped.
    return [*writer.ops[:-1], replace(writer.ops[-1], outputs=op.outputs)]
