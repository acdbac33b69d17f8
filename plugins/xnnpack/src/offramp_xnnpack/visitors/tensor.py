"""The SDK's `Tensor`, recording XNNPACK operations directly and within XNNPACK's limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import numpy as np

from offramp import sdk
from offramp.sdk import Array, Builder, Dim, Quantization, Sym, Value, broadcast_shapes, ops
from offramp_xnnpack.binding import MAX_CONCATENATED, MAX_RANK
from offramp_xnnpack.visitors.quantization import as_int8, real_limits, unlimited

INF = math.inf
_T = TypeVar("_T", bound=sdk.Tensor)
_MAX_STORED_FILL = 4096
_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide"}
_FOLDS: dict[str, Callable[..., Array]] = {
    "pow": np.power,
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide")},
}


class Tensor(sdk.Tensor):
    """A float32 tensor, or an int8 one with `qparams`.

    XNNPACK has no bools and few uint8 kernels, so `of` converts those to float32 and int8, and
    `store` converts them back.
    """

    def __init__(self, graph: Builder, value: Value) -> None:
        graph.require(value.rank <= MAX_RANK, f"it would need more than {MAX_RANK} axes")
        super().__init__(graph, value)
        self.qparams = value.quantization

    @classmethod
    def of(cls, graph: Builder, value: Value) -> Self:
        if value.quantization:
            qparams, x = as_int8(value, graph), cls(graph, value)
            return x if x.dtype == "int8" else x.to("int8").with_qparams(qparams)
        if value.dtype not in ("float32", "bool"):
            graph.refuse(f"dtype {value.dtype}: XNNPACK computes on float32")
        if value.dtype == "bool" and value.is_constant:
            value = graph.derive(np.asarray, [value], value.shape)
        return cls(graph, value).to("float32")

    @classmethod
    def full(cls, graph: Builder, shape: Sequence[Dim], fill: float | Dim) -> Self:
        """As `torch.full`. Both `shape` and `fill` may be dynamic."""
        count = math.prod(shape)
        if isinstance(count, int) and count <= _MAX_STORED_FILL and not isinstance(fill, Sym):
            return cls(graph, graph.constant(np.full(count, fill))).reshape(shape)
        seed = cls(graph, graph.constant([0.0]))
        return seed.pad({0: (count, 0)}, fill).slice(0, 0, count).reshape(shape)

    def write(self, view: ops.View) -> None:
        add = self.graph.add
        match view:
            case ops.Unary(function="abs"):
                add("abs", [view.input], [view.output])
            case ops.Cast():
                add("convert", [view.input], [view.output])
            case ops.Clamp():  # It propagates NaN.
                low, high = clamp_limits(view)
                add("clamp", [view.input], [view.output], output_min=low, output_max=high)
            case ops.Reshape():
                add("static_reshape", [view.input], [view.output], shape=view.output.shape)
            case ops.Permute():
                add("static_transpose", [view.input], [view.output], perm=view.axes)
            case ops.Slice(output=output):
                offsets = [view.start if i == view.axis else 0 for i in range(output.rank)]
                add("static_slice", [view.input], [output], offsets=offsets, sizes=output.shape)
            case ops.Concat():
                add("concatenate", view.inputs, [view.output], axis=view.axis)
            case _:
                super().write(view)

    def store(self, output: Value) -> None:
        """Also requantizes to the qparams of `output`, and clamps to their limits."""
        wanted = output.quantization and as_int8(output, self.graph)
        x = self.reshape(output.shape).converted(wanted)
        if wanted and x.qparams:
            (low, high), (own_low, own_high) = real_limits(wanted), real_limits(x.qparams)
            if own_low < low or own_high > high:
                x = x.clamp(low, high)
        sdk.Tensor.store(x, output)

    def converted(self, qparams: Quantization | None) -> Self:
        """Dequantized if `qparams` is None. Else quantized, but not yet clamped to their limits."""
        if qparams is None:
            return self.to("float32")
        if self.qparams and unlimited(self.qparams).is_same_as(unlimited(qparams)):
            return self
        # XNNPACK's direct conversion between two scales keeps only 8 bits of their ratio.
        return self.to("float32").to("int8").with_qparams(unlimited(qparams))

    def with_qparams(self, qparams: Quantization) -> Self:
        """Sets the output qparams of the int8 operation that has just been made."""
        result = Value("int8", (), quantization=qparams).like(self.shape)
        return self.deferred(self.graph, result, lambda output: sdk.Tensor.store(self, output))

    def binary(self, function: str, other: sdk.Tensor | float | Sym) -> Self:
        """`function` may be XNNPACK's own name. Its `pow` is `powf`, which is not vectorized."""
        name = _NAMES.get(function, function)
        right = other if isinstance(other, sdk.Tensor) else self.like(other)
        shape = broadcast_shapes(self.shape, right.shape)
        if self.is_constant and right.is_constant and name in _FOLDS:
            fold = np.errstate(all="ignore")(_FOLDS[name])
            return self.of(self.graph, self.graph.derive(fold, [self.value, right.value], shape))
        return self.op(name, right, shape=shape)

    def reduce(self, function: str, axes: Sequence[int]) -> Self:
        """`function` is one of XNNPACK's reductions, such as "mean_squared"."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return self.op(f"reduce_{function}", shape=shape, axes=tuple(axes), keep_dims=True)

    def nan_or_zero(self) -> Self:
        """NaN for NaN, else 0. Add it to the result of a kernel that drops NaN."""
        return self.clamp(0, 0)

    def is_positive(self) -> Self:
        """1 or 0. XNNPACK's sign of NaN is 0."""
        return self.op("sign").clamp(0)

    def is_number(self) -> Self:
        """0 for NaN, else 1."""
        return self.clamp(1, 1).op("sign")

    def permute(self, axes: Sequence[int]) -> Self:
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape([self.shape[axis] for axis in axes])
        return super().permute(axes)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Self:
        if step == 1 or count == 1:
            return super().slice(axis, start, count)
        # XNNPACK has no strides: make rows of `step` elements, and take one column.
        span, size = count * step, self.shape[axis]
        if isinstance(start, int) and start < step and span == size:
            rows, column = self, start
        elif isinstance(room := size - start - span, int) and room >= 0:
            rows, column = self.slice(axis, start, span), 0
        else:
            rows, column = self.slice(axis, start, span - step + 1).pad({axis: (0, step - 1)}), 0
        return rows.around(axis, count, step).slice(2, column, 1).reshape(self.resized(axis, count))

    def pad(self, padding: dict[int, tuple[Dim, Dim]], fill: float | Dim = 0.0) -> Self:
        """Adds `(before, after)` elements to each axis in `padding`."""
        before, after = zip(*(padding.get(axis, (0, 0)) for axis in range(self.rank)), strict=True)
        if all(amount == 0 for amount in before + after):
            return self
        shape = [a + n + b for a, n, b in zip(before, self.shape, after, strict=True)]
        x = self.op("static_constant_pad", shape=shape, before=before, after=after, value=fill)
        return x.with_qparams(unlimited(x.qparams)) if x.qparams else x

    def expand(self, shape: Sequence[Dim]) -> Self:
        """Multiplies by ones. XNNPACK's own broadcast node exists only for its optimizer."""
        own = (1,) * (len(shape) - self.rank) + self.shape
        ones = [new if old == 1 else 1 for old, new in zip(own, shape, strict=True)]
        if all(size == 1 for size in ones):
            return self.reshape(shape)
        return self.op("multiply", self.full(self.graph, ones, 1.0), shape=shape)

    @staticmethod
    def concat(parts: Sequence[_T], axis: int) -> _T:
        while len(parts) > MAX_CONCATENATED:
            starts = range(0, len(parts), MAX_CONCATENATED)
            parts = [sdk.Tensor.concat(parts[i : i + MAX_CONCATENATED], axis) for i in starts]
        return sdk.Tensor.concat(parts, axis)


def clamp_limits(node: ops.Clamp) -> tuple[float, float]:
    """The minimum and maximum, with infinities for those that are missing."""
    low, high = node.minimum, node.maximum
    return -INF if low is None else float(low), INF if high is None else float(high)
