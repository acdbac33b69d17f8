"""Removes operations, or merges them into a neighbour."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import add

from offramp.sdk import Op, Subgraph, Value
from offramp_xnnpack.validation.shapes import BIASED


def simplify(graph: Subgraph) -> Subgraph:
    graph = replace(graph, ops=tuple(_without_round_trips(graph.ops)))
    graph = _with_merged_slices(graph.without_copies("static_reshape"))
    ops = _with_late_slices(_fuse(graph.ops, graph.outputs), set(graph.inputs))
    return replace(graph, ops=tuple(ops))


def _without_round_trips(ops: Sequence[Op]) -> Iterator[Op]:
    """A conversion to bool or uint8 and back is lossless between visitors, so it becomes a copy."""
    sources = {op.outputs[0]: op.inputs for op in ops if op.type == "convert"}
    for op in ops:
        x = op.inputs[0]
        if op.type == "convert" and x in sources and x.dtype in ("bool", "uint8"):
            op = Op("static_reshape", sources[x], op.outputs, {"shape": x.shape}, op.origin)
        yield op


def _with_merged_slices(graph: Subgraph) -> Subgraph:
    """A slice is a copy, so a slice of a slice reads the first one's input."""
    slices: dict[Value, Op] = {}
    merged: dict[Op, Op] = {}
    for op in graph.ops:
        if op.type == "static_slice":
            if first := slices.get(op.inputs[0]):
                offsets = tuple(map(add, first.attributes["offsets"], op.attributes["offsets"]))
                attributes = {**op.attributes, "offsets": offsets}
                merged[op] = replace(op, inputs=first.inputs, attributes=attributes)
            slices[op.outputs[0]] = merged.get(op, op)
    if not merged:
        return graph
    return replace(graph, ops=tuple(merged.get(op, op) for op in graph.ops)).pruned()


def _with_late_slices(ops: Sequence[Op], inputs: set[Value]) -> Iterator[Op]:
    """Slices an input, such as a KV cache, just before its first reader, which finds it in L2."""
    waiting: dict[Value, Op] = {}
    for op in ops:
        if op.type == "static_slice" and op.inputs[0] in inputs:
            waiting[op.outputs[0]] = op
        else:
            yield from (waiting.pop(x) for x in op.inputs if x in waiting)
            yield op
    yield from waiting.values()


def _fuse(ops: Sequence[Op], outputs: Sequence[Value]) -> list[Op]:
    """Merges each operation with the producer of its first input, if it is the only user."""
    users = Counter([*outputs, *(value for op in ops for value in op.inputs)])
    producers: dict[Value, Op] = {}
    for op in ops:
        source = op.inputs[0]
        if users[source] == 1 and source in producers:
            for fusion in _FUSIONS:
                if fused := fusion(producers[source], op):
                    del producers[source]
                    op = fused
                    break
        producers[op.outputs[0]] = op
    return list(producers.values())


def _clamp_into_layer(first: Op, second: Op) -> Op | None:
    if second.type == "clamp" and first.type in BIASED and "output_min" not in first.attributes:
        attributes = {**first.attributes, **second.attributes}
        return replace(first, outputs=second.outputs, attributes=attributes)
    return None


def _padding_into_convolution(first: Op, second: Op) -> Op | None:
    if (first.type, second.type) != ("static_constant_pad", "convolution_2d"):
        return None
    batch, top, left, channels = first.attributes["before"]
    more_batch, bottom, right, more_channels = first.attributes["after"]
    added = top, right, bottom, left
    others = batch, channels, more_batch, more_channels, first.attributes["value"]
    if any(item != 0 for item in others) or not all(isinstance(n, int) for n in added):
        return None
    padding = tuple(a + b for a, b in zip(second.attributes["padding"], added, strict=True))
    inputs = first.inputs + second.inputs[1:]
    return replace(second, inputs=inputs, attributes={**second.attributes, "padding": padding})


def _square_into_reduction(first: Op, second: Op) -> Op | None:
    if first.type == "square" and second.type in ("reduce_sum", "reduce_mean"):
        return replace(second, type=f"{second.type}_squared", inputs=first.inputs)
    return None


_FUSIONS = _clamp_into_layer, _padding_into_convolution, _square_into_reduction
