"""Adds nodes to a graph, folding constants and merging common subexpressions on the way."""

import math
from collections.abc import Hashable
from functools import partial

from offramp._backends.torch.interpreter import run_node
from offramp._errors import OfframpError
from offramp._ir.graph import Node, call_key
from offramp._ir.values import SCALAR_DTYPES, Array, Value, storage_dtype
from offramp._runtime.tensors import to_array

# A constant may grow to this many bytes, or to twice its operands. A larger one is not folded.
_MAX_FOLDED_BYTES = 1 << 20
# Up to this many bytes, folding is done at once; above, when the weight is serialized.
_MAX_EAGER_BYTES = 1 << 18
# Each read of a deferred constant runs its nodes again, so a longer chain is computed and kept.
_MAX_DEFERRED_NODES = 8


def _nbytes(value: Value) -> int:
    return math.prod(map(int, value.shape)) * storage_dtype(value.dtype).itemsize


def _computed(node: Node, position: int) -> Array:
    return to_array(run_node(node, {}, {})[position])


def _is_foldable(node: Node) -> bool:
    results = node.results()
    if (
        "dequantize" in node.op
        or not all(value.is_constant for value in node.values())
        or any(value.is_dynamic or value.dtype in SCALAR_DTYPES for value in results)
        or node.sizes()
    ):
        return False
    read, written = sum(map(_nbytes, node.values())), sum(map(_nbytes, results))
    return written <= max(_MAX_FOLDED_BYTES, 2 * read)


class ConstantFolder:
    """Constant folding and common subexpression elimination, one node at a time."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Node | tuple[Value | None, ...]] = {}
        # How many nodes run when a deferred constant is read.
        self._work: dict[Value, int] = {}

    def add(self, node: Node) -> Node | tuple[Value | None, ...]:
        """The node itself, an earlier one that computes the same, or its results as constants."""
        if node.ordered or node.bodies:
            return node
        key = call_key(node), tuple(value is None for value in node.outputs)
        if key not in self._seen:
            self._seen[key] = self._folded(node) if _is_foldable(node) else node
        return self._seen[key]

    def _folded(self, node: Node) -> Node | tuple[Value | None, ...]:
        work = 1 + sum(self._work.get(value, 0) for value in node.values())
        largest = max(map(_nbytes, (*node.values(), *node.results())), default=0)
        if largest > _MAX_EAGER_BYTES and work <= _MAX_DEFERRED_NODES:
            deferred = tuple(
                value and Value(value.dtype, value.shape, partial(_computed, node, position))
                for position, value in enumerate(node.outputs)
            )
            self._work |= {value: work for value in deferred if value}
            return deferred
        try:
            tensors = run_node(node, {}, {})
        except OfframpError:
            return node  # It stays in the graph, and fails when it is called, as the model does.
        return tuple(
            value and Value(value.dtype, value.shape, to_array(tensor))
            for value, tensor in zip(node.outputs, tensors, strict=True)
        )
