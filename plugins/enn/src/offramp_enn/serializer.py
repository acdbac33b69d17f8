"""Simplifies a partition, then writes it as the core's op list in Samsung's vocabulary."""

from dataclasses import replace

from offramp.sdk import Op, Serializer, Subgraph, Weights
from offramp_enn import quantization


class EnnSerializer(Serializer):
    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        graph = quantization.with_clips(graph).without_copies("RESHAPE")
        return super().serialize(_mark_activations(graph), weights)


def _mark_activations(graph: Subgraph) -> Subgraph:
    """Give a convolution the `activation` that is its only user.

    The activation stays, as it does in the float graphs of Samsung's own front end: it is not known
    whether the compiler honours the parameter there, and applying either twice changes nothing.
    """
    readers, outputs = graph.readers(), set(graph.outputs)

    def marked(op: Op) -> Op:
        result = op.outputs[0]
        if not op.type.endswith("CONV2D") or result in outputs or len(readers[result]) != 1:
            return op
        name = _activation(readers[result][0])
        return replace(op, attributes={**op.attributes, "activation": name}) if name else op

    return replace(graph, ops=tuple(map(marked, graph.ops)))


def _activation(op: Op) -> str | None:
    if op.type == "CLIP" and op.attributes == {"minimum": 0, "maximum": 6}:
        return "RELU6"
    return "RELU" if op.type == "RELU" else None
