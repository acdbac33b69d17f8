"""Gives the quantized operations of a partition what ENN needs of them.

A tensor's parameters there are a scale and a zero point. A narrower range than int8's, which is
how a folded ReLU or clamp arrives, takes a CLIP. So does a new scale after a move.
"""

from collections.abc import Iterator
from dataclasses import replace

from offramp.sdk import Op, Subgraph, Value
from offramp_enn.dtypes import KEEP_SCALE, QUANT_DTYPE, TAKE_QUANT_DTYPE, scaling

_INT8 = (-128, 127)


def completed(graph: Subgraph) -> Subgraph:
    return replace(graph, ops=tuple(_marked(step) for op in graph.ops for step in _clipped(op)))


def _marked(op: Op) -> Op:
    if op.type in TAKE_QUANT_DTYPE and op.inputs[0].quantization:
        return replace(op, attributes={**op.attributes, "quant_dtype": QUANT_DTYPE})
    return op


def _range(value: Value) -> tuple[int, int]:
    how = value.quantization
    low, high = (how.minimum, how.maximum) if how else (None, None)
    return _INT8[0] if low is None else low, _INT8[1] if high is None else high


def _clipped(op: Op) -> Iterator[Op]:
    outputs, clips = list(op.outputs), []
    for position, result in enumerate(op.outputs):
        # What the operation writes when left to itself.
        source = op.inputs[0] if op.type in KEEP_SCALE else result
        if result.quantization is None or source.quantization is None:
            continue
        low, high = _range(source) if op.type in KEEP_SCALE - {"PAD", "CONCAT"} else _INT8
        minimum, maximum = _range(result)
        if scaling(source) == scaling(result) and minimum <= low and high <= maximum:
            continue
        outputs[position] = unclipped = source.like(result.shape)
        (scale,), (zero_point,) = scaling(result)
        attributes = {
            "minimum": scale * (minimum - zero_point),
            "maximum": scale * (maximum - zero_point),
        }
        clips.append(Op("CLIP", (unclipped,), (result,), attributes, op.origin))
    yield replace(op, outputs=tuple(outputs))
    yield from clips
