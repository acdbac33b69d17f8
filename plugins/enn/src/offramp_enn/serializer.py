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
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if needed.intersection(op.outputs):
            kept.append(
                replace(op, inputs=(sources[op.outputs[0]],)) if op.type == "RESHAPE" else op
            )
            needed.update(kept[-1].inputs)
    return replace(graph, ops=tuple(reversed(kept)))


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
    readers: dict[Value, list[str | None]] = {value: [None] for value in graph.outputs}
    for op in graph.ops:
        for value in op.inputs:
            readers.setdefault(value, []).append(_activation(op))

    def marked(op: Op) -> Op:
        if op.type.endswith("CONV2D") and readers[op.outputs[0]] in (["RELU"], ["RELU6"]):
            return replace(
                op, attributes={**op.attributes, "activation": readers[op.outputs[0]][0]}
            )
        return op

    return replace(graph, ops=tuple(map(marked, graph.ops)))


def _activation(op: Op) -> str | None:
    if op.type == "CLIP" and op.attributes == {"minimum": 0, "maximum": 6}:
        return "RELU6"
    return "RELU" if op.type == "RELU" else None
