"""Writes a partition as the core's op list, after applying the `fp16` option."""

import dataclasses

import numpy as np

from offramp.sdk import FLOAT16_MAX, Op, Serializer, Subgraph, Value, Weights


class MpsSerializer(Serializer):
    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        return super().serialize(to_fp16(graph) if self.options.fp16 else graph, weights)


def _runs_in_fp16(op: Op) -> bool:
    """Whether it holds weights or does heavy arithmetic. Norms and softmax need float32's range."""
    if op.type == "gather":
        return op.inputs[0].is_constant and op.inputs[0].rank == 2
    if op.type == "convolutionDataGradient":
        return op.inputs[0].rank == 4  # The 3-D one has no float16 kernel.
    return op.type in ("convolution", "depthwiseConvolution", "matrixMultiplication")


def _overflows(value: Value) -> bool:
    if not value.is_constant:
        return False
    data = value.data
    return bool(np.any(((data > FLOAT16_MAX) | (data < -FLOAT16_MAX)) & np.isfinite(data)))


def to_fp16(graph: Subgraph) -> Subgraph:
    """x, w -> op -> y   becomes   cast(x), half(w) -> op -> cast -> y"""
    ops: list[Op] = []
    halves: dict[Value, Value] = {}

    def half(value: Value, origin: str) -> Value:
        if value.dtype != "float32":
            return value
        if value not in halves:
            data = (lambda: value.data.astype(np.float16)) if value.is_constant else None
            halves[value] = Value("float16", value.shape, data)
            if data is None:
                ops.append(Op("cast", (value,), (halves[value],), origin=origin))
        return halves[value]

    for op in graph.ops:
        result = op.outputs[0]
        if result.dtype != "float32" or not _runs_in_fp16(op) or any(map(_overflows, op.inputs)):
            ops.append(op)
            continue
        inputs = tuple(half(value, op.origin) for value in op.inputs)
        halves[result] = Value("float16", result.shape)
        ops.append(dataclasses.replace(op, inputs=inputs, outputs=(halves[result],)))
        ops.append(Op("cast", (halves[result],), (result,), origin=op.origin))
    return dataclasses.replace(graph, ops=tuple(ops))
