"""Appends operations with fixed sizes to a list."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Op, Value


def resized(value: Value, axis: int, size: int) -> tuple[int, ...]:
    """The value's shape, with another size on one axis."""
    shape = value.fixed_shape
    return (*shape[:axis], size, *shape[axis + 1 :])


def chunks(size: int, step: int) -> Iterator[tuple[int, int]]:
    """The start and length of each piece, when `size` is cut into pieces of at most `step`."""
    return ((start, min(step, size - start)) for start in range(0, size, step))


class Emitter:
    """Emits the operations for one node of the plan. Axes are never negative."""

    def __init__(self, ops: list[Op], origin: str) -> None:
        self._ops, self._origin = ops, origin

    def keep(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]

    def make(self, type: str, inputs: Sequence[Value], shape: Sequence[int], **attrs: Any) -> Op:
        """An operation whose result has the first input's dtype. It is not emitted yet."""
        return Op(type, tuple(inputs), (Value(inputs[0].dtype, shape),), attrs, self._origin)

    def op(self, type: str, inputs: Sequence[Value], shape: Sequence[int], **attrs: Any) -> Value:
        return self.keep(self.make(type, inputs, shape, **attrs))

    def unary(self, type: str, x: Value, dtype: str) -> Value:
        return self.keep(Op(type, (x,), (Value(dtype, x.shape),), {}, self._origin))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.unary("cast", x, dtype)

    def binary(self, type: str, x: Value, other: Value | int) -> Value:
        """The result has the shape of `x`."""
        operand = other if isinstance(other, Value) else Value.of(np.array([other], x.dtype))
        return self.op(type, [x, operand], x.fixed_shape)

    def sum(self, terms: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.binary, "addition"), terms)

    def full(self, shape: Sequence[int], number: int, dtype: str) -> Value:
        return self.op("broadcast", [Value.of(np.full([1] * len(shape), number, dtype))], shape)

    def slice(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        if count == x.shape[axis]:
            return x
        return self.op("slice", [x], resized(x, axis, count), axis=axis, start=start, step=step)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        size = sum(part.fixed_shape[axis] for part in parts)
        return self.op("concat", parts, resized(parts[0], axis, size), axis=axis)

    def pad(self, x: Value, axis: int, before: int, after: int) -> Value:
        """With zeros, at the ends whose count is positive."""
        first, last = (
            [self.full(resized(x, axis, count), 0, x.dtype)] if count > 0 else []
            for count in (before, after)
        )
        return self.concat([*first, x, *last], axis)
