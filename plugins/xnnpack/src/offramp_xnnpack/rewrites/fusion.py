"""Removes operations, or merges them into a neighbour."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value
from offramp_xnnpack.runtime.nodes import BIASED
from offramp_xnnpack.visitors.integers import DISGUISED

# Given an operation and the one that writes its first input for it alone, one that does both.
Fusion = Callable[[Op, Op], Op | None]


def simplify(graph: Subgraph) -> Subgraph:
    live = replace(graph, ops=tuple(_without_copies(graph.ops))).pruned()
    return replace(graph, ops=tuple(_fuse(live.ops, graph.outputs)))


def _without_copies(ops: Iterable[Op]) -> list[Op]:
    """Read through reshapes that change nothing, chains of them, and round trips through bytes."""
    writers: dict[Value, Op] = {}
    same: dict[Value, Value] = {}
    kept = []
    for op in ops:
        op = replace(op, inputs=tuple(same.get(value, value) for value in op.inputs))
        (result,), writer = op.outputs, writers.get(op.inputs[0])
        if writer and op.type == writer.type == "convert" and op.inputs[0].dtype in DISGUISED:
            op = replace(op, type="static_reshape", attributes={"shape": result.shape})
            op = replace(op, inputs=writer.inputs)
        elif writer and op.type == writer.type == "static_reshape":
            op = replace(op, inputs=writer.inputs)
        if op.type == "static_reshape" and op.inputs[0].shape == result.shape:
            same[result] = op.inputs[0]
        writers[result] = op
        kept.append(op)
    return kept


def _fuse(ops: Sequence[Op], outputs: Sequence[Value]) -> list[Op]:
    readers = Counter([*outputs, *(value for op in ops for value in op.inputs)])
    writers: dict[Value, Op] = {}
    for op in ops:
        source = op.inputs[0]
        if readers[source] == 1 and source in writers:
            for fusion in _FUSIONS:
                if fused := fusion(writers[source], op):
                    del writers[source]
                    op = fused
                    break
        writers[op.outputs[0]] = op
    return list(writers.values())


def _copy_into_writer(first: Op, second: Op) -> Op | None:
    if second.type == "static_reshape" and first.outputs[0].shape == second.outputs[0].shape:
        return replace(first, outputs=second.outputs)
    return None


def _clamp_into_product(first: Op, second: Op) -> Op | None:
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


_FUSIONS: tuple[Fusion, ...] = (
    _copy_into_writer,
    _clamp_into_product,
    _padding_into_convolution,
    _square_into_reduction,
)
