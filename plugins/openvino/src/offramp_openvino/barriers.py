"""Finds the places where OpenVINO's graph passes would change a result.

The compiler puts a maximum with -inf there, which changes no value and which no pass looks through.
"""

from collections.abc import Iterator

from offramp.sdk import Op, Subgraph, Value

_ARITHMETIC = ("Add", "Divide", "Multiply", "Subtract")


def barriers(graph: Subgraph, saturates: bool) -> Iterator[tuple[Op, int]]:
    """Operations, each with the position of the operand to hide."""
    varying = set(graph.inputs)
    reduced: set[Value] = set()
    # The results of layers, whose bias must stay fusible, and the sums of others with a constant.
    exempt: set[Value] = set()
    shifted: set[Value] = set()
    for op in graph.ops:
        varies = [value in varying for value in op.inputs]
        if any(varies):
            varying.update(op.outputs)
        # Arithmetic that is fused into a reduction reads its constants along the wrong axis.
        yield from ((op, n) for n, value in enumerate(op.inputs) if value in reduced)
        if op.type.startswith("Reduce") and op.outputs[0].dtype == "float32":
            reduced.update(op.outputs)
        if op.type == "Divide" and sum(varies) == 1:
            # Fused into a layer, `constant / x` becomes `x / constant`, and that may give zeros.
            yield op, varies.index(True)
        elif op.type == "MatMul" and saturates and varies[1]:
            yield op, 1  # Two quantized activations would be multiplied with all their 8 bits.
        elif op.type == "GatherElements":
            yield op, 0  # A slice of the data would be dropped.
        elif op.type in _ARITHMETIC and not all(varies) and shifted.intersection(op.inputs):
            yield op, varies.index(True)  # `(x - a) * b` would become `x * b - a * b`, and cancel.
        if op.type in ("Convert", "MatMul") or "Convolution" in op.type:
            exempt.update(op.outputs)
        elif op.type in ("Add", "Subtract") and sum(varies) == 1:
            if op.outputs[0].dtype == "float32" and exempt.isdisjoint(op.inputs):
                shifted.update(op.outputs)
        elif op.type in ("Reshape", "Transpose"):
            for kind in exempt, shifted:
                kind.update(op.outputs if op.inputs[0] in kind else ())
