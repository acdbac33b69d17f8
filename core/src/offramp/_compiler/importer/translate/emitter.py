"""Appends nodes to a graph that is being imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp._backends.torch.interpreter import flatten
from offramp._compiler.importer.calls import bind, make_node, value_of
from offramp._compiler.importer.folding import ConstantFolder
from offramp._ir import data_sizes
from offramp._ir.dims import Dim, Sym
from offramp._ir.graph import Graph, Node, Origin, map_leaves
from offramp._ir.values import Value, storage_dtype


class Emitter:
    """Appends nodes to `graph`, with constant folding."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._folder = ConstantFolder()
        # For each size that depends on data: the first value that has it, and the axis.
        self._binders: dict[str, tuple[Value, int]] = {}
        self._kept: set[str] = set()

    def add(self, node: Node) -> tuple[Value | None, ...]:
        """Add a node. Its results may turn out to be earlier values or constants."""
        binders = {
            name: (value, axis)
            for value in node.results()
            for name, axis in data_sizes.bindings(value)
            if name not in self._binders
        }
        self._binders |= binders
        added = node if binders else self._folder.add(node)
        if added is node:
            self.graph.nodes.append(node)
        return added.outputs if isinstance(added, Node) else added

    def keep_sizes(self, dims: Sequence[Dim], origin: Origin) -> bool:
        """Whether later nodes may have these sizes as arguments.

        If so, the values that bind them are marked as read, so that they are never dead code.
        """
        names = data_sizes.data_symbols(dims)
        if not names <= self._binders.keys():
            return False
        for name in sorted(names - self._kept):
            value, axis = self._binders[name]
            args = {"self": value, "dim": axis}
            self.graph.nodes.append(Node(data_sizes.KEEP_SIZE, args, (None,), origin, ordered=True))
        self._kept |= names
        return True

    def call(self, op: Any, args: dict[str, Any], example: Any, origin: Origin) -> Any:
        """Add a call whose results are like `example`, and give them in its structure."""
        outputs = [value_of(item) for item in flatten(example)]
        # Batch norm gives two empty results, which no backend should have to compute.
        empty = [_empty_constant(value) if len(outputs) > 1 else None for value in outputs]
        computed = [None if known else value for known, value in zip(empty, outputs, strict=True)]
        made = make_node(op, args, computed, origin, lambda shape: self.keep_sizes(shape, origin))
        if isinstance(made, Value):
            return made
        results = zip(empty, self.add(made), strict=True)
        return nested_like(example, [known or value for known, value in results])

    def tensor(self, op: Any, result: Value, origin: Origin, /, *args: Any, **kwargs: Any) -> Value:
        """Add a call that is not in the export, and has one result."""
        made = make_node(
            op,
            bind(op, args, kwargs),
            [result],
            origin,
            lambda shape: self.keep_sizes(shape, origin),
        )
        value = made if isinstance(made, Value) else self.add(made)[0]
        assert value is not None
        return value

    def value(self, item: Any, origin: Origin, dtype: str | None = None) -> Value:
        """A value for what may be a number or a dynamic size."""
        if isinstance(item, Value):
            return item
        kind = dtype or ("py_int" if isinstance(item, Sym) else f"py_{type(item).__name__}")
        result = Value(kind, ())
        self.graph.nodes.append(Node("python.value", {"value": item}, (result,), origin))
        return result


def _empty_constant(value: Value | None) -> Value | None:
    if value is None or value.is_dynamic or 0 not in value.shape:
        return None
    shape = [int(size) for size in value.shape]
    return Value(value.dtype, value.shape, np.empty(shape, storage_dtype(value.dtype)))


def nested_like(example: Any, flat: Sequence[Value | None]) -> Any:
    remaining = iter(flat)
    return map_leaves(lambda _: next(remaining), example)
