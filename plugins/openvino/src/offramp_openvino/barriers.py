"""Finds the places where OpenVINO's graph passes would change a result, or crash.

A barrier is a maximum with -inf, which changes no number and which no pass looks through.
"""

from collections.abc import Iterator
from typing import Any

from offramp.sdk import Op, Subgraph, Value

_ARITHMETIC = ("Add", "Divide", "Multiply", "Subtract")
# No elementwise op fuses through these into the attention before them.
_LAYERS = (
    "Concat",
    "Convolution",
    "Gather",
    "MatMul",
    "MVN",
    "Pool",
    "Reduce",
    "Result",
    "Softmax",
)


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


def _readers(node: Any) -> list[Any]:
    return [port.get_node() for port in node.output(0).get_target_inputs()]


def _reached(start: Any) -> set[Any]:
    """The nodes after `start`, up to and including the next layers."""
    found: set[Any] = set()
    pending = [start]
    while pending:
        new = set(_readers(pending.pop())) - found
        found |= new
        pending += [n for n in new if not _is_layer(n)]
    return found


def _is_layer(node: Any) -> bool:
    return any(name in node.get_type_name() for name in _LAYERS)


def crashes_fusion(model: Any) -> bool:
    """Whether an elementwise op may join a fused attention to another fused group.

    The CPU compiler's pass for those groups, Snippets, then ends the process with a segfault.
    """
    softmaxes = [n for n in model.get_ops() if n.get_type_name() == "Softmax"]
    for product in (n for s in softmaxes for n in _reached(s) if n.get_type_name() == "MatMul"):
        rank, readers = product.get_output_partial_shape(0).rank, _readers(product)
        # A lone reader with one reader of its own becomes a part of the attention.
        inside = readers if len(readers) == 1 == len(_readers(readers[0])) else []
        for node in _reached(product).difference(inside):
            values = [
                x for x in node.input_values() if x.get_element_type().get_type_name() != "i64"
            ]
            operands = sum(x.get_node().get_type_name() != "Constant" for x in values)
            if (
                operands > 1
                and not _is_layer(node)
                and node.get_output_partial_shape(0).rank == rank
            ):
                return True
    return False
