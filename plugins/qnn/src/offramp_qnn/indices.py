"""Keeps the indices of look-ups in range.

The NPU narrows them to 32 bits, and some of its kernels give 0 for one that is outside the table.
A visitor marks the op that first reads them with `_index_range`.
"""

from collections.abc import Sequence

from offramp.sdk import Array, EngineError, InputError, Subgraph

# An input's position, its least valid index, and the size of the axis that it indexes.
Range = tuple[int, int, int]


def input_ranges(graph: Subgraph) -> list[Range]:
    """What `check` must ask of the inputs. Raises `EngineError` if that would not be enough."""
    writers = {value: op for op in graph.ops for value in op.outputs}
    ranges = []
    for op in graph.ops:
        if "_index_range" not in op.attributes:
            continue
        (start, stop), source = op.attributes["_index_range"], op.inputs[0]
        while (writer := writers.get(source)) and writer.type in ("Reshape", "Cast"):
            source = writer.inputs[0]
        if writer is None and source.dtype in ("int32", "int64"):
            ranges.append((graph.inputs.index(source), start, stop))
        elif not (
            writer
            and writer.type in ("Argmax", "Argmin")
            and int(writer.inputs[0].shape[1]) <= stop
        ):
            raise EngineError("indices that are computed on the NPU cannot be checked for range")
    return ranges


def check(inputs: Sequence[Array], ranges: Sequence[Range]) -> None:
    for position, start, stop in ranges:
        for index in (int(inputs[position].min()), int(inputs[position].max())):
            if not start <= index < stop:
                raise InputError(f"index {index} is out of range for an axis of size {stop}")
