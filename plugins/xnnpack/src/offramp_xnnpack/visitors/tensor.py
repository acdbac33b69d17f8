"""Arithmetic notation for XNNPACK's operations, so that a visitor reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Array, Builder, Dim, Quantization, Sym, Value, broadcast_shapes
from offramp_xnnpack.binding import MAX_CONCATENATED, MAX_RANK
from offramp_xnnpack.visitors.integers import DISGUISED, real_limits, signed, unlimited

INF = math.inf
_STORED_FILL = 4096
_ON_CONSTANTS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "pow": np.power,
}


class Tensor:
    """A value, or the operation that will write one when it is read or stored.

    It is float32, or int8 if `how` says how it is quantized. XNNPACK has no bools, and few kernels
    for uint8: those become 0.0 or 1.0, and int8, on the way in and out.
    """

    def __init__(self, graph: Builder, shape: Sequence[Dim], how: Quantization | None) -> None:
        graph.require(len(shape) <= MAX_RANK, f"it would need more than {MAX_RANK} axes")
        self.graph = graph
        self.shape = tuple(shape)
        self.how = how
        self._source: Value | tuple[str, list[Value], dict[str, Any]]

    @classmethod
    def of(cls, graph: Builder, value: Value) -> Tensor:
        if not value.quantization and value.dtype not in ("float32", "bool"):
            graph.refuse(f"dtype {value.dtype}: XNNPACK computes on float32")
        if value.dtype == "bool" and value.is_constant:
            value = graph.derive(np.asarray, [value], value.shape)
        tensor = cls(graph, value.shape, value.quantization and signed(value, graph))
        tensor._source = ("convert", [value], {}) if value.dtype in DISGUISED else value
        return tensor

    @classmethod
    def parameter(cls, graph: Builder, value: Value) -> Tensor:
        """A weight or a bias as it is, however it is quantized."""
        tensor = cls(graph, value.shape, None)
        tensor._source = value
        return tensor

    @classmethod
    def full(cls, graph: Builder, shape: Sequence[Dim], fill: float | Dim) -> Tensor:
        """A tensor of one number. Either may be dynamic."""
        count = math.prod(shape)
        if isinstance(count, int) and count <= _STORED_FILL and not isinstance(fill, Sym):
            return cls.of(graph, graph.constant(np.full(count, fill))).reshape(shape)
        seed = cls.of(graph, graph.constant([0.0]))
        return seed.pad({0: (count, 0)}, fill).slice(0, 0, count).reshape(shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self._source, Value) and self._source.is_constant

    @property
    def value(self) -> Value:
        if isinstance(self._source, Value):
            return self._source
        if self.how is None:
            return self._record(self.graph.value(self.shape))
        scale, zero = (
            np.reshape(x, (1,) * self.rank) for x in (self.how.scale, self.how.zero_point)
        )
        how = Quantization(scale=scale, zero_point=zero)
        return self._record(self.graph.value(self.shape, "int8", quantization=how))

    def store(self, output: Value) -> None:
        """Make this the node's result `output`, which has as many elements."""
        wanted = output.quantization and signed(output, self.graph)
        tensor = self.reshape(output.shape).converted(wanted)
        if wanted and tensor.how:
            (low, high), (least, most) = real_limits(wanted), real_limits(tensor.how)
            if least < low or most > high:
                tensor = tensor.clamp(low, high)
        if output.dtype in DISGUISED:
            tensor = tensor.apply("convert")
        elif isinstance(tensor._source, Value):
            tensor = tensor.apply("static_reshape", shape=output.shape)
        tensor._record(output)

    def converted(self, how: Quantization | None) -> Tensor:
        """As floats, or as integers with the scale of `how` but not yet within its limits."""
        if how is None:
            return self.apply("convert").rescaled(None) if self.how else self
        if self.how and unlimited(self.how).is_same_as(unlimited(how)):
            return self
        # XNNPACK's direct conversion between two scales keeps only 8 bits of their ratio.
        return self.converted(None).apply("convert").rescaled(unlimited(how))

    def rescaled(self, how: Quantization | None) -> Tensor:
        """Say how the operation that has just been made is to quantize its result."""
        self.how = how
        return self

    def _record(self, output: Value) -> Value:
        assert not isinstance(self._source, Value)
        name, inputs, attributes = self._source
        self.graph.add(name, inputs, [output], **attributes)
        self._source = output
        return output

    def op(
        self, name: str, others: Sequence[Tensor], shape: Sequence[Dim], /, **attributes: Any
    ) -> Tensor:
        """Any operation on this and `others`, whose result has `shape`."""
        result = Tensor(self.graph, shape, self.how)
        result._source = name, [tensor.value for tensor in (self, *others)], attributes
        return result

    def apply(self, name: str, /, **attributes: Any) -> Tensor:
        """An operation on this alone that keeps its shape."""
        return self.op(name, [], self.shape, **attributes)

    def like(self, other: Tensor | float) -> Tensor:
        """`other` as a tensor, if it is a number."""
        if isinstance(other, Tensor):
            return other
        return Tensor.of(self.graph, self.graph.constant(other))

    def binary(self, name: str, other: Tensor | float) -> Tensor:
        right = self.like(other)
        shape = broadcast_shapes(self.shape, right.shape)
        if self.is_constant and right.is_constant and name in _ON_CONSTANTS:
            function = np.errstate(all="ignore")(_ON_CONSTANTS[name])
            return Tensor.of(
                self.graph, self.graph.derive(function, [self.value, right.value], shape)
            )
        return self.op(name, [right], shape)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self.binary("add", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self.binary("subtract", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self.binary("multiply", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self.binary("divide", other)

    def __pow__(self, other: Tensor | float) -> Tensor:
        """The C library's `powf`: right at every special value, but not vectorized."""
        return self.binary("pow", other)

    def __rsub__(self, other: float) -> Tensor:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Tensor:
        return self.like(other) / self

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def clamp(self, low: float = -INF, high: float = INF) -> Tensor:
        """Keeps NaN."""
        return self.apply("clamp", output_min=float(low), output_max=float(high))

    def nan_or_zero(self) -> Tensor:
        """Add this to the result of an operation that forgets NaN."""
        return self.clamp(0, 0)

    def is_positive(self) -> Tensor:
        """1 or 0. XNNPACK's sign of NaN is 0."""
        return self.apply("sign").clamp(0)

    def is_number(self) -> Tensor:
        """0 for NaN, else 1."""
        return self.clamp(1, 1).apply("sign")

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        if self.is_constant and all(isinstance(n, int) for n in shape):
            return Tensor.of(self.graph, self.graph.reshape(self.value, shape))
        return self.op("static_reshape", [], shape, shape=tuple(shape))

    def around(self, axis: int, *sizes: Dim) -> Tensor:
        """Reshaped to (all axes before, `axis` split into `sizes` or whole, all axes after)."""
        before, after = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        return self.reshape((before, *(sizes or (self.shape[axis],)), after))

    def resized(self, axis: int, size: Dim) -> tuple[Dim, ...]:
        """The shape with another size on `axis`."""
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def permute(self, *axes: int) -> Tensor:
        shape = [self.shape[axis] for axis in axes]
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if self.is_constant:
            return Tensor.of(self.graph, self.graph.permute(self.value, axes))
        return self.op("static_transpose", [], shape, perm=axes)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
        shape = self.resized(axis, count)
        if step > 1 and count != 1:
            # XNNPACK has no strides: make rows of `step` elements, and take one column.
            span, size = count * step, self.shape[axis]
            if isinstance(start, int) and start < step and span == size:
                rows, column = self, start
            elif isinstance(room := size - start - span, int) and room >= 0:
                rows, column = self.slice(axis, start, span), 0
            else:
                rows, column = self.slice(axis, start, span - step + 1), 0
                rows = rows.pad({axis: (0, step - 1)})
            return rows.around(axis, count, step).slice(2, column, 1).reshape(shape)
        if shape == self.shape:
            return self
        offsets = [start if i == axis else 0 for i in range(self.rank)]
        return self.op("static_slice", [], shape, offsets=offsets, sizes=shape)

    def pad(self, padding: dict[int, tuple[Dim, Dim]], fill: float | Dim = 0.0) -> Tensor:
        """Add `(before, after)` elements to the axes named."""
        before, after = zip(*(padding.get(axis, (0, 0)) for axis in range(self.rank)), strict=True)
        if all(amount == 0 for amount in before + after):
            return self
        shape = [a + n + b for a, n, b in zip(before, self.shape, after, strict=True)]
        result = self.op("static_constant_pad", [], shape, before=before, after=after, value=fill)
        return result.rescaled(self.how and unlimited(self.how))

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        """A product with ones. XNNPACK's own broadcast node exists only for its optimizer."""
        own = (1,) * (len(shape) - self.rank) + self.shape
        ones = [new if old == 1 else 1 for old, new in zip(own, shape, strict=True)]
        if all(size == 1 for size in ones):
            return self.reshape(shape)
        return self.op("multiply", [Tensor.full(self.graph, ones, 1.0)], shape)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Any number of parts, though XNNPACK joins only a few at a time."""
    if len(parts) > MAX_CONCATENATED:
        starts = range(0, len(parts), MAX_CONCATENATED)
        return concatenate(
            [concatenate(parts[i : i + MAX_CONCATENATED], axis) for i in starts], axis
        )
    first, *others = parts
    shape = first.resized(axis, sum(part.shape[axis] for part in parts))
    return first.op("concatenate", others, shape, axis=axis) if others else first
