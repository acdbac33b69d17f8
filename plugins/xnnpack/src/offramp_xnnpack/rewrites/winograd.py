"""A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each 4 pixels, and not 36."""

from functools import cache

import numpy as np

from offramp.sdk import Array, Op, Value
from offramp_xnnpack.rewrites.writer import Writer

# Narrower layers lose the gain to the transforms. In wider ones the weights, which grow by 16/9,
# cost more to read and to hold than the products save.
_CHANNELS = range(128, 257)
_FEWEST_PIXELS = 128

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
# Along one axis, each transformed input is a sum of two cells: their signs, how far apart they are,
# and the padding that puts them in place.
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
        or (isinstance(pixels, int) and pixels < _FEWEST_PIXELS)
    ):
        return None

    writer = Writer(op)
    tiles = batch, (height + 1) // 2, (width + 1) // 2

    @cache
    def transformed() -> Array:
        taps = np.ascontiguousarray(weight.data.transpose(1, 2, 0, 3)).reshape(9, -1)
        return np.asarray(np.kron(_FILTER, _FILTER) @ taps).reshape(4, 4, outputs, inputs)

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
        matrix = Value("float32", (outputs, inputs), lambda: transformed()[i, j])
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
