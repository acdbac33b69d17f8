"""Tensor notation with OpenVINO's limits, and its way of taking shapes and indices."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from offramp import sdk
from offramp.sdk import Builder, Dim, Sym, Value


def _require_exact(graph: Builder, value: Value) -> None:
    reason = f"dtype {value.dtype}: OpenVINO computes integers in 32 bits or as floats"
    graph.require(value.dtype in ("float32", "bool"), reason)


class Tensor(sdk.Tensor):
    """Visitors read with `of` and write with `store`, which take only float32 and bool.

    So no partition computes an index, and the adapter can check them all before a call.
    """

    @classmethod
    def of(cls, graph: Builder, value: Value) -> Self:
        _require_exact(graph, value)
        return cls(graph, value)

    def store(self, output: Value) -> None:
        _require_exact(self.graph, output)
        super().store(output)

    def ints(self, dims: Sequence[Dim]) -> "Tensor":
        """An int64 vector, for a shape, axes or bounds."""
        if not any(isinstance(size, Sym) for size in dims):
            return Tensor(self.graph, self.graph.constant(np.array(dims), "int64"))
        result = self.graph.value([len(dims)], "int64")
        self.graph.add("Sizes", [], [result], dims=tuple(dims))
        return Tensor(self.graph, result)

    def reshaped(self, shape: Sequence[Dim]) -> Self:
        """As `reshape`, for any dtype, and without a new constant."""
        return self.op("Reshape", self.ints(shape), shape=shape, special_zero=False)

    def indices(self, value: Value, axis: int, wraps: bool) -> "Tensor":
        """Checked int32 indices into an axis. With `wraps`, they may be negative."""
        size, graph = self.shape[axis], self.graph
        if value.is_constant:
            return Tensor(graph, graph.constant_indices(value, size, wraps=wraps))
        graph.require(isinstance(size, Sym) or size < 2**31, f"size {size}: indices have 32 bits")
        return Tensor(graph, value).op("Indices", dtype="int32", size=size, wraps=wraps)
