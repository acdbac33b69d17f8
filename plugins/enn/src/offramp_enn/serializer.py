"""Tidies a partition, then writes it as the core's op list in Samsung's vocabulary."""

from dataclasses import replace

from offramp.sdk import Op, Serializer, Subgraph, Value, Weights
from offramp_enn import integers


class EnnSerializer(Serializer):
    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        tidied = _mark_activations(_drop_copies(_join_reshapes(integers.completed(graph))))
        return super().serialize(tidied, weights)


def _join_reshapes(graph: Subgraph) -> Subgraph:
    """RESHAPE(RESHAPE(x)) becomes RESHAPE(x), and operations that nothing reads go."""
    sources: dict[Value, Value] = {}
    for op in graph.ops:
        if op.type == "RESHAPE":
            sources[op.outputs[0]] = sources.get(op.inputs[0], op.inputs[0])
    ops = [
        replace(op, inputs=(sources[op.outputs[0]],)) if op.type == "RESHAPE" else op
        for op in graph.ops
    ]
    return replace(graph, ops=tuple(ops)).pruned()


def _drop_copies(graph: Subgraph) -> Subgraph:
    """Remove each RESHAPE that keeps its shape, unless both its ends must stay distinct."""
    fixed = {*graph.inputs, *graph.outputs}
    renamed: dict[Value, Value] = {}

    def name(value: Value) -> Value:
        return name(renamed[value]) if value in renamed else value

    kept = []
    for op in graph.ops:
        source, result = name(op.inputs[0]), op.outputs[0]
        if op.type != "RESHAPE" or source.shape != result.shape or source.is_constant:
            kept.append(op)
        elif result not in fixed:
            renamed[result] = source
        elif source not in fixed:
            renamed[source] = result
        else:
            kept.append(op)
    ops = [
        replace(op, inputs=tuple(map(name, op.inputs)), outputs=tuple(map(name, op.outputs)))
        for op in kept
    ]
    return replace(graph, ops=tuple(ops))


def _mark_activations(graph: Subgraph) -> Subgraph:
    """Give a convolution the `activation` that is its only reader.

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
