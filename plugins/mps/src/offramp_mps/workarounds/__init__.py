"""Rewrites the operations on which MPSGraph aborts or is wrong, on some chip or release of macOS.

It runs when a graph is built, with every size known. So it serves dynamic sizes too, and a saved
program gets the workarounds of the plugin that loads it.
"""

import dataclasses
from collections.abc import Callable

from offramp.sdk import Op, Subgraph, Value
from offramp_mps.vocabulary import CONVOLUTIONS
from offramp_mps.workarounds import convolution, fusion, gather, matmul, pooling
from offramp_mps.workarounds.emitter import Emitter

# Each emits the operation or its replacement, and returns the result.
_REWRITES: dict[str, Callable[[Emitter, Op], Value]] = {
    **dict.fromkeys(CONVOLUTIONS, convolution.in_pieces),
    **dict.fromkeys(("gather", "gatherAlongAxis"), gather.exact),
    "matrixMultiplication": matmul.in_tiles,
    "avgPooling": pooling.average,
}


def apply(graph: Subgraph) -> Subgraph:
    """An equivalent of a valid graph with fixed sizes, that avoids the known faults."""
    ops: list[Op] = []
    replaced: dict[Value, Value] = {}
    for op in graph.ops:
        if any(value in replaced for value in op.inputs):
            op = dataclasses.replace(op, inputs=tuple(replaced.get(x, x) for x in op.inputs))
        if op.type in _REWRITES:
            replaced[op.outputs[0]] = _REWRITES[op.type](Emitter(ops, op.origin), op)
        else:
            ops.append(op)
    outputs = tuple(replaced.get(value, value) for value in graph.outputs)
    return Subgraph(graph.inputs, outputs, fusion.prevent(ops))
