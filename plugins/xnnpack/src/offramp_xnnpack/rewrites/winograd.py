"""A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each 4 pixels, and not 36.

A payload holds it as one operation with transformed filters, (4, 4, out, in). The adapter expands
that, and can also run it as a plain convolution: the transforms turn an infinity into NaN.
"""

from dataclasses import replace

import numpy as np

from offramp.sdk import Array, FormatError, Op, Subgraph, Value
from offramp_xnnpack.rewrites.writer import Writer, replace_ops
from offramp_xnnpack.validation.shapes import WINOGRAD

# Narrower layers lose the gain to the transforms. In wider ones the weights, which grow by 16/9,
# cost more to read and to hold than the products save.
_CHANNELS = range(128, 257)
_MIN_PIXELS = 128

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_INVERSE = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]], np.float32)
# Along one axis, each transformed input is a sum of two pixels: their signs, their distance,
# and the padding that aligns them.
_INPUT = [((1, -1), 2, (1, 1)), ((1, 1), 1, (0, 1)), ((-1, 1), 1, (0, 1)), ((1, -1), 2, (0, 2))]
_PLAIN = {"padding": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), "groups": 1}


def winograd(op: Op) -> list[Op] | None:
    if op.type != "convolution_2d" or any(op.attributes[name] != x for name, x in _PLAIN.items()):
        return None
    x, weight, *bias = op.inputs
    outputs, *kernel, inputs = map(int, weight.shape)
    batch, height, width, _ = x.shape
    pixels = batch * height * width
    if (
        weight.quantization
        or kernel != [3, 3]
        or not (inputs in _CHANNELS and outputs in _CHANNELS)
        or (isinstance(pixels, int) and pixels < _MIN_PIXELS)
        or not np.isfinite(weight.data).all()
    ):
        return None

    def transformed() -> Array:
        taps = np.ascontiguousarray(weight.data.transpose(1, 2, 0, 3)).reshape(9, -1)
        return np.asarray(np.kron(_FILTER, _FILTER) @ taps).reshape(4, 4, outputs, inputs)

    filters = Value("float32", (4, 4, outputs, inputs), transformed)
    limits = {name: x for name, x in op.attributes.items() if name.startswith("output_")}
    return [replace(op, type=WINOGRAD, inputs=(x, filters, *bias), attributes=limits)]


def plain_filters(transformed: Array) -> Array:
    """The original (out, 3, 3, in) filters. A centre tap within rounding error of 0 becomes 0."""
    taps = np.tensordot(np.kron(_INVERSE, _INVERSE).reshape(3, 3, 4, 4), transformed)
    taps[1, 1][np.abs(taps[1, 1]) < 2.0**-21 * np.abs(taps).max((0, 1))] = 0
    return taps.transpose(2, 0, 1, 3)


def expand_winograd(graph: Subgraph) -> Subgraph:
    return replace_ops(graph, lambda op: _expanded(op) if op.type == WINOGRAD else None)


def _expanded(op: Op) -> list[Op]:
    if not (
        len(op.inputs) > 1
        and [value.rank for value in (*op.inputs[:2], *op.outputs)] == [4, 4, 4]
        and all(value.dtype == "float32" for value in (*op.inputs, *op.outputs))
        and op.inputs[1].is_constant
        and op.inputs[1].shape[:2] == (4, 4)
        and op.inputs[0].shape[:3] == op.outputs[0].shape[:3]
    ):
        raise FormatError(f"a {WINOGRAD} does not take {list(op.inputs)}; lower the model again")
    writer, (x, filters, *bias) = Writer(op), op.inputs
    *_, outputs, inputs = filters.fixed_shape
    batch, height, width, _ = x.shape
    tiles = batch, (height + 1) // 2, (width + 1) // 2

    def product(i: int, j: int) -> Value:
        (rows, down, (top, bottom)), (columns, across, (left, right)) = _INPUT[i], _INPUT[j]
        signs = np.tile(np.outer(rows, columns).astype(np.float32)[..., None], (inputs, 1, 1, 1))
        cells = writer.emit(
            "convolution_2d",
            [x, Value.of(signs)],
            (*tiles, inputs),
            padding=(top, right, bottom, left),
            stride=(2, 2),
            dilation=(down, across),
            groups=inputs,
        )
        matrix = Value.of(filters.data[i, j])
        # This product alone is added to all four pixels of a tile.
        operands = [cells, matrix, *bias * (i == j == 1)]
        return writer.emit("fully_connected", operands, (*tiles, outputs))

    def combined(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
        first = writer.emit("add", [writer.emit("add", [a, b]), c])
        return [first, writer.emit("subtract", [writer.emit("subtract", [b, c]), d])]

    rows = [combined(*(product(i, j) for j in range(4))) for i in range(4)]
    columns = [combined(*column) for column in zip(*rows, strict=True)]
    lines = [writer.concatenate(pair, 3) for pair in zip(*columns, strict=True)]
    shape = batch, 2 * tiles[1], 2 * tiles[2], outputs
    image = writer.reshape(writer.concatenate(lines, 2), shape)
    writer.slice(image, (0, 0, 0, 0), op.outputs[0].shape)
    return writer.finish()
