"""Adds the CLIPs that ENN's quantized operations need.

ENN's qparams are only a scale and a zero point. So a range narrower than int8's (a folded ReLU or
clamp) takes a CLIP, as does a change of scale across an operator that keeps its input's.
"""

from collections.abc import Iterator
from dataclasses import replace

from offramp.sdk import Op, Subgraph
from offramp_enn.validation.dtypes import KEEP_SCALE, qparams


def with_clips(graph: Subgraph) -> Subgraph:
    return replace(graph, ops=tuple(step for op in graph.ops for step in _clipped(op)))


def _clipped(op: Op) -> Iterator[Op]:
    outputs, clips = list(op.outputs), []
    for position, result in enumerate(op.outputs):
        # The tensor whose qparams the operation writes with.
        source = op.inputs[0] if op.type in KEEP_SCALE else result
        if result.quantization is None or source.quantization is None:
            continue
        keeps_range = op.type in KEEP_SCALE and op.type not in ("PAD", "CONCAT")
        low, high = source.quantization.integer_range("int8") if keeps_range else (-128, 127)
        minimum, maximum = result.quantization.integer_range("int8")
        if qparams(source) == qparams(result) and minimum <= low and high <= maximum:
            continue
        outputs[position] = unclipped = source.like(result.shape)
        (scale,), (zero,) = qparams(result)
        bounds = {"minimum": scale * (minimum - zero), "maximum": scale * (maximum - zero)}
        clips.append(Op("CLIP", (unclipped,), (result,), bounds, op.origin))
    yield replace(op, outputs=tuple(outputs))
    yield from clips
