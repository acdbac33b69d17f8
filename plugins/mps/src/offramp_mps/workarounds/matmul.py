"""Large matmuls are wrong, without an error.

M1 and M2 read past the operands from a depth of 32,767. Some releases of macOS fail from 32,769
rows or columns.
"""

from offramp.sdk import Op, Value
from offramp_mps.workarounds.emitter import Emitter, chunks

_FAULTY_SIDE = 32767
_TILE = 16384


def in_tiles(emit: Emitter, op: Op) -> Value:
    """Cuts each side that is too long into tiles."""
    (a, b), shape = op.inputs, op.outputs[0].fixed_shape
    if max(a.fixed_shape[-1], *shape[-2:]) < _FAULTY_SIDE:
        return emit.keep(op)
    rows, columns = len(shape) - 2, len(shape) - 1
    b_depth, b_columns = (columns, rows) if op.attributes["transposeSecondary"] else (rows, columns)

    def tiles(x: Value, axis: int) -> list[Value]:
        size = x.fixed_shape[axis]
        step = size if size < _FAULTY_SIDE else _TILE
        return [emit.slice(x, axis, *chunk) for chunk in chunks(size, step)]

    def block(band: list[Value], panel: list[Value]) -> Value:
        sizes = (*shape[:-2], band[0].fixed_shape[rows], panel[0].fixed_shape[b_columns])
        pairs = zip(band, panel, strict=True)
        return emit.sum(emit.op(op.type, pair, sizes, **op.attributes) for pair in pairs)

    bands = [tiles(band, columns) for band in tiles(a, rows)]
    panels = [tiles(panel, b_depth) for panel in tiles(b, b_columns)]
    blocks = [[block(band, panel) for panel in panels] for band in bands]
    return emit.concat([emit.concat(row, columns) for row in blocks], rows)
