"""Arithmetic notation for visitors, so that a visitor reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

from offramp._ir.dims import Dim, Shape, Sym, broadcast_shapes
from offramp._ir.values import Array, Value, is_float
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Compare, Unary, Where
from offramp._ir.views.movement import Concat, Expand, Full, Gather, Permute, Reshape, Slice
from offramp._ir.views.reduction import Reduce
from offramp._plugin.builder import Builder

Operand: TypeAlias = "Tensor | float | Sym"
_T = TypeVar("_T", bound="Tensor")


def _operator(function: str) -> Callable[[_T, Operand], _T]:
    return lambda self, other: self.binary(function, other)


def _reflected(function: str) -> Callable[[_T, float], _T]:
    return lambda self, other: self.like(other).binary(function, self)


def _bitwise(name: str) -> Callable[[_T, Operand], _T]:
    return lambda self, other: self.binary(
        f"logical_{name}" if self.dtype == "bool" else f"bitwise_{name}", other
    )


class Tensor:
    """A `Value` in a `Builder`, with operators and methods that record operations.

    ```python
    x = Tensor(graph, node.input)
    (x * (x * 1.702).unary("sigmoid")).store(node.output)
    ```

    The operators are `+ - * / ** < <= > >= & | ^`, negation and `abs`; `eq`, `ne`, `maximum` and
    `minimum` are methods. They broadcast, and a number takes the tensor's dtype. There is no type
    promotion: cast with `to`.

    Each step is an op view that goes to the backend's own visitors, as with `Builder.visit`, and
    the node is refused if they refuse it. A subclass can override `write` to record vendor
    operations directly. It must, for a view whose own visitor uses that step.

    A step is recorded when its result is first used, so `store` adds no copy.

    Attributes:
        graph: The builder.
        dtype: As in `Value`.
        shape: As in `Value`.
        rank: As in `Value`.
    """

    def __init__(self, graph: Builder, value: Value) -> None:
        self.graph, self.dtype, self.shape, self.rank = graph, value.dtype, value.shape, value.rank
        self._value = value
        self._pending: Callable[[Value], None] | None = None

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no elements while lowering: use `where`, or `is None`")

    @classmethod
    def deferred(cls, graph: Builder, result: Value, record: Callable[[Value], None]) -> Self:
        """The tensor that `record(output)` writes. `output` is `result`, or the node's own."""
        tensor = cls(graph, result)
        tensor._pending = record
        return tensor

    @classmethod
    def scalar(cls, graph: Builder, number: float | Sym, dtype: str) -> Self:
        """A tensor of rank 0. Refuses the node if the number is out of the dtype's range."""
        if isinstance(number, Sym):
            return cls(graph, graph.value((), dtype))._step(Full, (), dtype, value=number)
        if dtype == "bfloat16":
            return cls.scalar(graph, number, "float32").to(dtype)
        try:
            return cls(graph, graph.constant(number, dtype))
        except (OverflowError, ValueError):
            graph.refuse(f"{number} does not fit {dtype}")

    @property
    def value(self) -> Value:
        """The `Value`, for `Builder.add` or a view. Reading it records the pending step."""
        if self._pending:
            record, self._pending = self._pending, None
            record(self._value)
        return self._value

    @property
    def is_constant(self) -> bool:
        """Whether its value has `data`."""
        return self._value.is_constant

    @property
    def is_float(self) -> bool:
        """Whether its dtype is a floating-point one."""
        return is_float(self.dtype)

    def store(self, output: Value) -> None:
        """Write one of the node's results, cast to its dtype and reshaped to its shape."""
        last = self.to(output.dtype).reshape(output.shape)
        if last._pending:
            last._value = output
            _ = last.value
        else:
            self.write(Reshape(input=last.value, output=output))

    def write(self, view: View) -> None:
        """Record one step. Override it for some views, and pass the others to `super()`."""
        self.graph.visit(view)

    def new_value(self, shape: Sequence[Dim], dtype: str) -> Value:
        """A step's result. If it has this tensor's dtype, it has its quantization too."""
        return self._value.like(shape) if dtype == self.dtype else self.graph.value(shape, dtype)

    def _step(self, view: type[Any], shape: Sequence[Dim], dtype: str, /, **fields: Any) -> Self:
        result = self.new_value(shape, dtype)
        return self.deferred(self.graph, result, lambda out: self.write(view(output=out, **fields)))

    def op(
        self,
        type: str,
        /,
        *others: Tensor,
        shape: Sequence[Dim] | None = None,
        dtype: str | None = None,
        **attributes: Any,
    ) -> Self:
        """A vendor operation on this and `others`, by default with this one's shape and dtype."""
        inputs = [self.value, *(tensor.value for tensor in others)]
        result = self.new_value(self.shape if shape is None else shape, dtype or self.dtype)
        return self.deferred(
            self.graph, result, lambda out: self.graph.add(type, inputs, [out], **attributes)
        )

    def like(self, other: Self | float | Sym) -> Self:
        """`other` as a tensor. A number takes this dtype, or float32 if this is quantized."""
        if isinstance(other, Tensor):
            return other
        dtype = "float32" if self._value.quantization else self.dtype
        if not (isinstance(other, Sym) or is_float(dtype) or other % 1 == 0):
            self.graph.refuse(f"{other} does not fit {dtype}")
        return self.scalar(self.graph, other, dtype)

    def unary(self, function: str) -> Self:
        """One of the functions of `ops.Unary`, such as "exp"."""
        dtype = "bool" if function in ("logical_not", "isnan", "isinf") else self.dtype
        return self._step(Unary, self.shape, dtype, function=function, input=self.value)

    def binary(self, function: str, other: Operand) -> Self:
        """One of the functions of `ops.Binary` or `ops.Compare`, such as "atan2"."""
        right = other if isinstance(other, Tensor) else self.like(other)
        compares = function in Compare._choices["function"]
        view, dtype = (Compare, "bool") if compares else (Binary, self.dtype)
        shape = broadcast_shapes(self.shape, right.shape)
        return self._step(view, shape, dtype, function=function, left=self.value, right=right.value)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __and__, __or__, __xor__ = _bitwise("and"), _bitwise("or"), _bitwise("xor")
    eq, ne = _operator("eq"), _operator("ne")
    maximum, minimum = _operator("maximum"), _operator("minimum")

    def __neg__(self) -> Self:
        return self.unary("neg")

    def __abs__(self) -> Self:
        return self.unary("abs")

    def clamp(self, minimum: float | None = None, maximum: float | None = None) -> Self:
        """As `torch.clamp`."""
        limits = {"minimum": minimum, "maximum": maximum}
        return self._step(Clamp, self.shape, self.dtype, input=self.value, **limits)

    def where(self, condition: Tensor, other: Self | float | Sym) -> Self:
        """This where the bool `condition` holds, and `other` elsewhere."""
        other = self.like(other)
        shape = broadcast_shapes(condition.shape, self.shape, other.shape)
        fields = {"condition": condition.value, "if_true": self.value, "if_false": other.value}
        return self._step(Where, shape, self.dtype, **fields)

    def masked_fill(self, mask: Tensor, other: Self | float | Sym) -> Self:
        """`other` where the bool `mask` holds, and this elsewhere."""
        return self.like(other).where(mask, self)

    def to(self, dtype: str) -> Self:
        """Cast to `dtype`."""
        if dtype == self.dtype:
            return self
        return self._step(Cast, self.shape, dtype, input=self.value)

    def reduce(self, function: str, axes: Sequence[int]) -> Self:
        """One of the functions of `ops.Reduce`, such as "sum". The axes stay, with size 1."""
        axes = tuple(sorted(axis % self.rank for axis in axes))
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        fields = {"function": function, "axes": axes, "keepdim": True}
        return self._step(Reduce, shape, self.dtype, input=self.value, **fields)

    def resized(self, axis: int, *sizes: Dim) -> Shape:
        """The shape, with `sizes` in place of one axis."""
        axis %= self.rank
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def reshape(self, shape: Sequence[Dim]) -> Self:
        """The same elements in `shape`, which has no -1. A constant stays a constant."""
        if tuple(shape) == self.shape:
            return self
        if self.is_constant and Sym not in map(type, shape):
            return type(self)(self.graph, self.graph.reshape(self.value, shape))
        return self._step(Reshape, shape, self.dtype, input=self.value)

    def with_rank(self, rank: int) -> Self:
        """Reshaped to at least `rank` axes, by leading ones of size 1."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def around(self, axis: int, *sizes: Dim) -> Self:
        """Reshaped to (all axes before, `axis` whole or split into `sizes`, all axes after)."""
        axis %= self.rank
        before, after = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        return self.reshape((before, *(sizes or (self.shape[axis],)), after))

    def expand(self, shape: Sequence[Dim]) -> Self:
        """Broadcast to `shape`."""
        x = self.with_rank(len(shape))
        return x if x.shape == tuple(shape) else x._step(Expand, shape, x.dtype, input=x.value)

    def permute(self, axes: Sequence[int]) -> Self:
        """Axis `i` of the result is `axes[i]` of this. A constant stays a constant."""
        axes = tuple(axis % self.rank for axis in axes)
        if axes == tuple(range(self.rank)):
            return self
        if self.is_constant:
            return type(self)(self.graph, self.graph.permute(self.value, axes))
        shape = [self.shape[axis] for axis in axes]
        return self._step(Permute, shape, self.dtype, input=self.value, axes=axes)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Self:
        """`count` entries of `axis`, from `start` (not negative), `step` apart."""
        if count == self.shape[axis]:
            return self
        fields = {"axis": axis % self.rank, "start": start, "step": step}
        return self._step(Slice, self.resized(axis, count), self.dtype, input=self.value, **fields)

    def take(self, indices: Tensor | Array | Sequence[int], axis: int) -> Self:
        """The entries of `axis` at `indices`, which are flattened and must be in range."""
        if not isinstance(indices, Tensor):
            indices = type(self)(self.graph, self.graph.constant(indices, "int32"))
        count = math.prod(indices.shape)
        fields = {"indices": indices.reshape((count,)).value, "axis": axis % self.rank}
        return self._step(Gather, self.resized(axis, count), self.dtype, input=self.value, **fields)

    @staticmethod
    def concat(parts: Sequence[_T], axis: int) -> _T:
        """The parts joined along `axis`. Those of size 0 are left out."""
        first, *others = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        if not others:
            return first
        shape = first.resized(axis, sum((part.shape[axis] for part in others), first.shape[axis]))
        inputs = tuple(part.value for part in (first, *others))
        return first._step(Concat, shape, first.dtype, inputs=inputs, axis=axis % first.rank)
