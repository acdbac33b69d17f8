"""Arithmetic notation for recording MPSGraph operations, so that a visitor reads as its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from offramp.sdk import Builder, Dim, Sym, Value, broadcast_shapes
from offramp_mps.limits import KERNEL_RANK
from offramp_mps.vocabulary import FLOAT, GIVES_BOOL, INDEX, INTEGER


def _operator(name: str) -> Callable[[Tensor, Tensor | float | Sym], Tensor]:
    return lambda self, other: self.binary(name, other)


class Tensor:
    """A value in a builder. An operation is recorded when its result is first needed.

    That lets `store` have the last operation write a node's output directly.
    """

    def __init__(self, graph: Builder, value: Value) -> None:
        self.graph, self.dtype, self.shape, self.rank = graph, value.dtype, value.shape, value.rank
        self._value = value
        self._record: Callable[[Value], None] | None = None

    @classmethod
    def wide(cls, graph: Builder, value: Value) -> Tensor:
        """`value` with 16-bit floats as float32, in which PyTorch computes them too."""
        tensor = cls(graph, value)
        return tensor.to("float32") if value.dtype in ("float16", "bfloat16") else tensor

    @classmethod
    def real(cls, graph: Builder, value: Value) -> Tensor:
        """Like `wide`, for an operation that takes only floats."""
        tensor = cls.wide(graph, value)
        graph.require(tensor.is_float, f"{value.dtype}: MPSGraph does this only on floats")
        return tensor

    @classmethod
    def of(
        cls, graph: Builder, type: str, inputs: Sequence[Tensor], result: Value, **attributes: Any
    ) -> Tensor:
        values = [tensor.value for tensor in inputs]
        tensor = cls(graph, result)
        tensor._record = lambda output: graph.add(type, values, [output], **attributes)
        return tensor

    @classmethod
    def scalar(cls, graph: Builder, number: float | Sym, dtype: str) -> Tensor:
        if isinstance(number, Sym):
            return cls.of(graph, "size", [], graph.value((), "int64"), value=number).to(dtype)
        if dtype == "bfloat16":
            return cls.scalar(graph, number, "float32").to(dtype)
        try:
            return cls(graph, graph.constant(number, dtype))
        except (OverflowError, ValueError):
            graph.refuse(f"{number} does not fit {dtype}")

    @classmethod
    def positions(cls, graph: Builder, count: Dim) -> Tensor:
        """0, 1, ... as int32."""
        return cls.of(graph, "coordinate", [], graph.value((count,), "int32"))

    @property
    def value(self) -> Value:
        if self._record:
            self._record(self._value)
            self._record = None
        return self._value

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT

    def store(self, output: Value) -> None:
        """Write one of the node's results, in its dtype and shape."""
        last = self.to(output.dtype).reshape(output.shape)
        if last._record:
            last._value = output
            _ = last.value
        else:
            self.graph.add("reshape", [last.value], [output])

    def op(
        self,
        type: str,
        *others: Tensor,
        shape: Sequence[Dim] | None = None,
        dtype: str | None = None,
        **attributes: Any,
    ) -> Tensor:
        """An operation on this and `others`, by default with this one's shape and dtype."""
        dtype = "bool" if type in GIVES_BOOL else dtype or self.dtype
        result = self.graph.value(self.shape if shape is None else shape, dtype)
        return Tensor.of(self.graph, type, [self, *others], result, **attributes)

    def with_indices(
        self, type: str, shape: Sequence[Dim], **attributes: Any
    ) -> tuple[Tensor, Tensor]:
        """An operation that gives elements and their int32 positions."""
        results = self.graph.value(shape, self.dtype), self.graph.value(shape, "int32")
        self.graph.add(type, [self.value], results, **attributes)
        return Tensor(self.graph, results[0]), Tensor(self.graph, results[1])

    def like(self, other: Tensor | float | Sym) -> Tensor:
        return other if isinstance(other, Tensor) else Tensor.scalar(self.graph, other, self.dtype)

    def binary(self, name: str, other: Tensor | float | Sym) -> Tensor:
        right = self.like(other)
        return self.op(name, right, shape=broadcast_shapes(self.shape, right.shape))

    __add__ = _operator("addition")
    __sub__ = _operator("subtraction")
    __mul__ = _operator("multiplication")
    __truediv__ = _operator("division")
    __lt__ = _operator("lessThan")
    __gt__ = _operator("greaterThan")
    __and__ = _operator("logicalAND")
    __or__ = _operator("logicalOR")
    __xor__ = _operator("logicalXOR")
    equals = _operator("equal")
    differs = _operator("notEqual")

    def maximum(self, other: Tensor | float | Sym) -> Tensor:
        return self.binary("maximumWithNaNPropagation" if self.is_float else "maximum", other)

    def minimum(self, other: Tensor | float | Sym) -> Tensor:
        return self.binary("minimumWithNaNPropagation" if self.is_float else "minimum", other)

    def unless(self, condition: Tensor, other: Tensor | float | Sym) -> Tensor:
        """`other` where `condition` holds, and this elsewhere."""
        chosen = self.like(other)
        shape = broadcast_shapes(condition.shape, chosen.shape, self.shape)
        return condition.op("select", chosen, self, shape=shape, dtype=self.dtype)

    def guarded(self, failed: Tensor, fault: str) -> Tensor:
        """This tensor, with the call raising `fault` if any element of `failed` holds."""
        flag = failed.to("int32").reshape((math.prod(failed.shape),))
        return self.op("guard", flag.reduce("reductionMaximum", (0,)), fault=fault)

    def to(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return (self.to("float32") if self.dtype == "bfloat16" else self).differs(0)
        return self.op("cast", dtype=dtype)

    def reducible(self) -> Tensor:
        """Bools and short integers as int32: reductions and sorts have no kernels for them."""
        return self.to("int32") if self.dtype in (INTEGER - INDEX) | {"bool"} else self

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        if self._value.is_constant:
            return Tensor(self.graph, self.graph.reshape(self._value, shape))
        return self.op("reshape", shape=shape)

    def with_rank(self, rank: int) -> Tensor:
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        ranked = self.with_rank(len(shape))
        return ranked if ranked.shape == tuple(shape) else ranked.op("broadcast", shape=shape)

    def permute(self, axes: Sequence[int]) -> Tensor:
        if list(axes) == sorted(axes):
            return self
        return self.op("transpose", shape=[self.shape[axis] for axis in axes], permutation=axes)

    def resized(self, axis: int, size: Dim) -> tuple[Dim, ...]:
        """The shape, with another size on one axis."""
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        if count == self.shape[axis]:
            return self
        return self.op("slice", shape=self.resized(axis, count), axis=axis, start=start, step=step)

    def around(self, axis: int) -> tuple[Tensor, int]:
        """The same elements and axis, at a rank that MPSGraph's kernels reach."""
        if self.rank <= KERNEL_RANK:
            return self, axis
        before, after = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        return self.reshape((before, self.shape[axis], after)), 1

    def take(self, indices: Tensor, axis: int) -> Tensor:
        """The entries of `axis` at `indices`, which are in range and are read as one list."""
        count = math.prod(indices.shape)
        x, at = self.around(axis)
        taken = x.op("gather", indices.reshape((count,)), shape=x.resized(at, count), axis=at)
        return taken.reshape(self.resized(axis, count))

    def reduce(self, type: str, axes: Sequence[int]) -> Tensor:
        """A reduction that keeps `axes` with size 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        if self.rank <= KERNEL_RANK:
            return self.op(type, shape=shape, axes=axes)
        kept = [axis for axis in range(self.rank) if axis not in axes]
        rows = math.prod(shape), math.prod(self.shape[axis] for axis in axes)
        return self.permute([*kept, *axes]).reshape(rows).reduce(type, (1,)).reshape(shape)

    def extreme(self, function: str, axes: Sequence[int]) -> Tensor:
        """The "max" or "min" over `axes`, which is NaN if any element is."""
        name = "reductionMaximum" if function == "max" else "reductionMinimum"
        return self.reducible().reduce(f"{name}PropagateNaN" if self.is_float else name, axes)


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Joins those of the pieces that are not always empty."""
    first, *others = (piece for piece in pieces if piece.shape[axis] != 0)
    if not others:
        return first
    total = sum((piece.shape[axis] for piece in others), first.shape[axis])
    return first.op("concat", *others, shape=first.resized(axis, total), axis=axis)


def pad(x: Tensor, padding: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Tensor:
    """Pads the last axes by joining: `padTensor:` corrupts tensors from 65,536 elements a row."""
    for axis, sizes in enumerate(padding, x.rank - len(padding)):
        before, after = (x.like(fill).expand(x.resized(axis, size)) for size in sizes)
        x = concat([before, x, after], axis)
    return x
