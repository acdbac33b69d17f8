"""Splits a large depthwise convolution into a sum of those that XNNPACK has fast kernels for."""

from dataclasses import replace
from itertools import product

from offramp.sdk import Dim, Op, Value
from offramp_xnnpack.rewrites.writer import Writer

MAX_TAPS = 25


def split_depthwise(op: Op) -> list[Op] | None:
    if op.type != "convolution_2d" or op.inputs[1].quantization:
        return None
    channels, height, width, inputs = map(int, op.inputs[1].shape)
    if inputs > 1 or not 1 < channels == op.attributes["groups"] or height * width <= MAX_TAPS:
        return None

    writer, total = Writer(op), None
    columns = min(width, MAX_TAPS)
    for tile in product(_tiles(height, MAX_TAPS // columns), _tiles(width, columns)):
        piece, offsets = _piece(op, *tile, biased=total is None)
        writer.ops.append(piece)
        part = writer.slice(piece.outputs[0], (0, *offsets, 0), op.outputs[0].shape)
        total = part if total is None else writer.emit("add", [total, part])
    return writer.finish()


def _tiles(size: int, max_length: int) -> list[slice]:
    """Runs of taps, the short one in the middle, where it is least likely to need a slice."""
    lengths = [max_length] * (size // max_length)
    if size % max_length:
        lengths.insert(len(lengths) // 2, size % max_length)
    return [slice(sum(lengths[:i]), sum(lengths[: i + 1])) for i in range(len(lengths))]


def _piece(op: Op, rows: slice, columns: slice, *, biased: bool) -> tuple[Op, list[int]]:
    """The convolution with one tile of the kernel, and where the wanted part of it starts.

    Leaving out taps takes away padding. Where that would be negative, the result is larger instead.
    """
    x, weight, *bias = op.inputs
    top, right, bottom, left = op.attributes["padding"]
    size: list[Dim] = []
    padding, offsets = [], []
    for axis, (taps, before, after) in enumerate([(rows, top, bottom), (columns, left, right)]):
        stride, dilation = op.attributes["stride"][axis], op.attributes["dilation"][axis]
        before -= taps.start * dilation
        after = max(0, after - (int(weight.shape[axis + 1]) - taps.stop) * dilation)
        offsets.append(max(0, -(before // stride)))
        before += offsets[-1] * stride
        padding.append((before, after))
        span = (taps.stop - taps.start - 1) * dilation + 1
        size.append((x.shape[axis + 1] + before + after - span) // stride + 1)
    (top, bottom), (left, right) = padding
    shape = weight.shape[0], rows.stop - rows.start, columns.stop - columns.start, 1
    tile = Value("float32", shape, lambda: weight.data[:, rows, columns])
    attributes = {name: op.attributes[name] for name in ("stride", "dilation", "groups")}
    return replace(
        op,
        inputs=(x, tile, *bias * biased),
        outputs=(Value("float32", (x.shape[0], *size, x.shape[3])),),
        attributes={**attributes, "padding": (top, right, bottom, left)},
    ), offsets
