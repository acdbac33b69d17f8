"""Writes a partition as the core's FlatBuffers op list, in QNN's vocabulary."""

import dataclasses
import functools

import numpy as np

from offramp.sdk import Array, Serializer, Subgraph, Value, Weights


class QnnSerializer(Serializer):
    """Stores weight matrices in fp16, as the NPU holds them, which halves the payload.

    Vectors stay as they are, since the compiler may keep a bias in higher precision. So do
    matrices that another partition has already stored in float32.
    """

    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        narrowed = functools.cache(functools.partial(_narrowed, weights))
        ops = [dataclasses.replace(op, inputs=tuple(map(narrowed, op.inputs))) for op in graph.ops]
        return super().serialize(dataclasses.replace(graph, ops=tuple(ops)), weights)


def _narrowed(weights: Weights, value: Value) -> Value:
    if not value.is_constant or value.dtype != "float32" or value.rank < 2:
        return value
    if value.data in weights:
        return value

    @np.errstate(over="ignore")  # A mask becomes infinite, which the compiler saturates.
    def narrow() -> Array:
        return value.data.astype(np.float16)

    return Value("float16", value.shape, narrow)
