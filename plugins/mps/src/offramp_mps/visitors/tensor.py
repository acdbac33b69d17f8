"""The SDK's `Tensor`, recording MPSGraph operations directly and within MPSGraph's limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from offramp import sdk
from offramp.sdk import Array, Builder, Dim, Sym, Value, ops
from offramp_mps.limits import KERNEL_RANK
from offramp_mps.vocabulary import INDEX, INTEGER

# MPSGraph's names for the functions of the op views, where they differ.
_NAMES = {
    "abs": "absolute",
    "neg": "negative",
    "sqrt": "squareRoot",
    "rsqrt": "reverseSquareRoot",
    "exp": "exponent",
    "exp2": "exponentBase2",
    "log": "logarithm",
    "log2": "logarithmBase2",
    "log10": "logarithmBase10",
    "trunc": "truncate",
    "round": "rint",  # MPSGraph's own `round` sends ties away from zero.
    "isnan": "isNaN",
    "isinf": "isInfinite",
    "add": "addition",
    "sub": "subtraction",
    "mul": "multiplication",
    "div": "division",
    "pow": "power",
    "eq": "equal",
    "ne": "notEqual",
    "lt": "lessThan",
    "le": "lessThanOrEqualTo",
    "gt": "greaterThan",
    "ge": "greaterThanOrEqualTo",
    "sum": "reductionSum",
    "prod": "reductionProduct",
    "max": "reductionMaximum",
    "min": "reductionMinimum",
    **{f"bitwise_{name}": f"bitwise{name.upper()}" for name in ("and", "or", "xor")},
}
_FLOAT_NAMES = {
    **_NAMES,
    **{name: f"{name}WithNaNPropagation" for name in ("maximum", "minimum")},
    **{name: f"{_NAMES[name]}PropagateNaN" for name in ("max", "min")},
}
_BOOL_NAMES = {
    **_NAMES,
    **dict.fromkeys(("logical_and", "bitwise_and", "mul", "minimum"), "logicalAND"),
    **dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), "logicalOR"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "logicalXOR"),
}


class Tensor(sdk.Tensor):
    @classmethod
    def upcast(cls, graph: Builder, value: Value) -> Tensor:
        """`value` with 16-bit floats as float32, in which PyTorch computes them too."""
        tensor = cls(graph, value)
        return tensor.to("float32") if value.dtype in ("float16", "bfloat16") else tensor

    @classmethod
    def floating(cls, graph: Builder, value: Value) -> Tensor:
        """Like `upcast`, for an operation that takes only floats."""
        tensor = cls.upcast(graph, value)
        graph.require(tensor.is_float, f"{value.dtype}: MPSGraph does this only on floats")
        return tensor

    @classmethod
    def scalar(cls, graph: Builder, number: float | Sym, dtype: str) -> Self:
        if not isinstance(number, Sym):
            return super().scalar(graph, number, dtype)
        size = graph.value((), "int64")
        graph.add("size", [], [size], value=number)
        return cls(graph, size).to(dtype)

    @classmethod
    def arange(cls, graph: Builder, count: Dim) -> Tensor:
        """0, 1, ... as int32."""
        result = graph.value((count,), "int32")
        graph.add("coordinate", [], [result])
        return cls(graph, result)

    def op_name(self, function: str) -> str:
        """MPSGraph's name for a view's `function` on this dtype, which it may not support."""
        names = _FLOAT_NAMES if self.is_float else _BOOL_NAMES if self.dtype == "bool" else _NAMES
        return names.get(function, function)

    def write(self, view: ops.View) -> None:
        add = self.graph.add
        match view:
            case ops.Unary():
                add(self.op_name(view.function), [view.input], [view.output])
            case ops.Binary() | ops.Compare():
                add(self.op_name(view.function), [view.left, view.right], [view.output])
            case ops.Reduce():
                add(self.op_name(view.function), [view.input], [view.output], axes=view.axes)
            case ops.Where():
                add("select", [view.condition, view.if_true, view.if_false], [view.output])
            case ops.Cast():
                add("cast", [view.input], [view.output])
            case ops.Reshape():
                add("reshape", [view.input], [view.output])
            case ops.Expand():
                add("broadcast", [view.input], [view.output])
            case ops.Permute():
                add("transpose", [view.input], [view.output], permutation=view.axes)
            case ops.Slice(axis=axis, start=start, step=step):
                add("slice", [view.input], [view.output], axis=axis, start=start, step=step)
            case ops.Gather():
                add("gather", [view.input, view.indices], [view.output], axis=view.axis)
            case ops.Concat():
                add("concat", view.inputs, [view.output], axis=view.axis)
            case _:
                super().write(view)

    def new_value(self, shape: Sequence[Dim], dtype: str) -> Value:
        """Never quantized: the visitors apply scales and zero points themselves."""
        return self.graph.value(shape, dtype)

    def with_indices(
        self, type: str, shape: Sequence[Dim], **attributes: Any
    ) -> tuple[Tensor, Tensor]:
        """An operation that returns values and their int32 indices."""
        results = self.graph.value(shape, self.dtype), self.graph.value(shape, "int32")
        self.graph.add(type, [self.value], results, **attributes)
        return Tensor(self.graph, results[0]), Tensor(self.graph, results[1])

    def checked(self, failed: Tensor, message: str) -> Tensor:
        """This tensor. The call raises `InputError(message)` if any element of `failed` is true."""
        flag = failed.to("int32").reshape((math.prod(failed.shape),))
        return self.op("guard", flag.reduce("max", (0,)), fault=message)

    def to(self, dtype: str) -> Self:
        if dtype == "bool" != self.dtype:
            return (self.to("float32") if self.dtype == "bfloat16" else self).ne(0)
        return super().to(dtype)

    def widen_integers(self) -> Self:
        """Bools and small integers as int32: reductions and sorts have no kernels for them."""
        return self.to("int32") if self.dtype in (INTEGER - INDEX) | {"bool"} else self

    def fit_rank(self, axis: int) -> tuple[Self, int]:
        """Reshaped if need be to a rank that MPSGraph's kernels support, and `axis` in that."""
        return (self, axis) if self.rank <= KERNEL_RANK else (self.around(axis), 1)

    def take(self, indices: sdk.Tensor | Array | Sequence[int], axis: int) -> Self:
        if self.rank <= KERNEL_RANK:
            return super().take(indices, axis)
        taken = self.around(axis).take(indices, 1)
        return taken.reshape(self.resized(axis, taken.shape[1]))

    def reduce(self, function: str, axes: Sequence[int]) -> Self:
        x = self.widen_integers()
        if x is not self:
            return x.reduce(function, axes)
        if self.rank <= KERNEL_RANK:
            return super().reduce(function, axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        kept = [axis for axis in range(self.rank) if axis not in axes]
        rows = math.prod(shape), math.prod(self.shape[axis] for axis in axes)
        return self.permute([*kept, *axes]).reshape(rows).reduce(function, (1,)).reshape(shape)


def pad(x: Tensor, padding: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Tensor:
    """Pads the last axes by concat: `padTensor:` corrupts rows of 65,536 elements or more."""
    for axis, sizes in enumerate(padding, x.rank - len(padding)):
        before, after = (x.scalar(x.graph, fill, x.dtype).expand(x.resized(axis, n)) for n in sizes)
        x = Tensor.concat([before, x, after], axis)
    return x
