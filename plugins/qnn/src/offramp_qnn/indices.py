"""Checks at run time that the indices of gathers are in range.

The NPU narrows them to 32 bits, and some of its kernels give 0 for one that is outside the table.
A visitor marks the op that first reads them with `_index_range`.
"""

from collections.abc import Sequence

from offramp.sdk import Array, EngineError, InputError, Subgraph

# An input's position, its minimum valid index, and the size of the axis that it indexes.
Range = tuple[int, int, int]


def input_ranges(graph: Subgraph) -> list[Range]:
    """The valid range of each index input. Raises `EngineError` if an index cannot be checked."""
    producers = {value: op for op in graph.ops for value in op.outputs}
    ranges = []
    for op in graph.ops:
        if "_index_range" not in op.attributes:
            continue
        (start, stop), source = op.attributes["_index_range"], op.inputs[0]
        while (producer := producers.get(source)) and producer.type in ("Reshape", "Cast"):
            source = producer.inputs[0]
        if producer is None and source.dtype in ("int32", "int64"):
            ranges.append((graph.inputs.index(source), start, stop))
        elif not (
            producer
            and producer.type in ("Argmax", "Argmin")
            and int(producer.inputs[0].shape[1]) <= stop
        ):
            raise EngineError("indices that are computed on the NPU cannot be checked for range")
    return ranges


def check(inputs: Sequence[Array], ranges: Sequence[Range]) -> None:
    for position, start, stop in ranges:
        for index in (int(inputs[position].min()), int(inputs[position].max())):
            if not start <= index < stop:
                raise InputError(f"index {index} is out of range for an axis of size {stop}")
