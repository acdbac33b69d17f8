"""Imports a grouped matmul, as in a mixture of experts, as one linear layer for each group.

The number of rows in each group depends on data, so an expert that gets no token does no work.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from offramp._compiler.importer.calls import aten, bind
from offramp._compiler.importer.translate.emitter import Emitter
from offramp._ir.dims import Dim, symbol
from offramp._ir.graph import Named, Node, Origin
from offramp._ir.values import Value

GROUPED_MATMULS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


class GroupedMatmuls:
    """Those of one graph. Calls with the same offsets share the symbols of their groups."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._rows: dict[tuple[Value, Dim], list[Dim]] = {}
        self._numbers = itertools.count()

    def add(self, args: Mapping[str, Any], origin: Origin) -> Value | None:
        """The result, or None unless the call multiplies groups of rows by a stack of matrices."""
        x, weights, offsets, *options = args.values()
        if (x.rank, weights.rank) != (2, 3) or weights.is_dynamic or not offsets or any(options):
            return None
        count, inner, columns = weights.shape

        def call(op: Any, shape: tuple[Dim, ...], /, *operands: Any, **named: Any) -> Value:
            return self._emitter.tensor(op, Value(x.dtype, shape), origin, *operands, **named)

        *groups, rest = self._split(x, offsets, count, origin)
        results = []
        for index, group in enumerate(groups):
            weight = call(aten.select.int, (inner, columns), weights, 0, index)
            weight = call(aten.t.default, (columns, inner), weight)
            result = Value(x.dtype, (group.shape[0], columns))
            expert = dataclasses.replace(origin, name=f"{origin.name}.{index}")
            results.append(self._emitter.tensor(aten.linear.default, result, expert, group, weight))
        # Rows past the last offset belong to no group.
        shape = rest.shape[0], columns
        self._emitter.keep_sizes(shape, origin)
        results.append(call(aten.full.default, shape, shape, 0, dtype=Named("dtype", x.dtype)))
        return call(aten.cat.default, (x.shape[0], columns), tuple(results), 0)

    def _split(self, x: Value, offsets: Value, count: int, origin: Origin) -> list[Value]:
        key = offsets, x.shape[0]
        if key not in self._rows:
            self._rows[key] = [symbol(f"group_rows{next(self._numbers)}") for _ in range(count + 1)]
        wide, dtype = Value("int64", offsets.shape), Named("dtype", "int64")
        wide = self._emitter.tensor(aten._to_copy.default, wide, origin, offsets, dtype=dtype)
        groups = tuple(Value(x.dtype, (rows, x.shape[1])) for rows in self._rows[key])
        op = aten.tensor_split.tensor_indices_or_sections
        split = Node(str(op), bind(op, (x, wide, 0), {}), groups, origin)
        return [group for group in self._emitter.add(split) if group]
