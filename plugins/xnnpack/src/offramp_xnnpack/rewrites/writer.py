"""Writes the operations that replace one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from offramp.sdk import Dim, Op, Value
from offramp_xnnpack.binding import EXTRA_BYTES, MAX_CONCATENATED


class Writer:
    """New float operations, each with the origin of `op`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.ops: list[Op] = []

    def emit(
        self, name: str, inputs: Sequence[Value], shape: Sequence[Dim] = (), /, **attributes: object
    ) -> Value:
        """The result has the first input's shape, unless another is given."""
        result = Value("float32", tuple(shape) or inputs[0].shape)
        self.ops.append(Op(name, tuple(inputs), (result,), attributes, self.op.origin))
        return result

    def number(self, number: float) -> Value:
        """A constant of one element, with room behind it for kernels that read too far."""
        return Value.of(np.full(1 + EXTRA_BYTES, number, np.float32)[:1])

    def reshape(self, x: Value, shape: tuple[Dim, ...]) -> Value:
        result = Value("float32", shape)
        self.ops.append(Op("static_reshape", (x,), (result,), {"shape": shape}, self.op.origin))
        return result

    def slice(self, x: Value, offsets: Sequence[int], shape: Sequence[Dim]) -> Value:
        if tuple(shape) == x.shape:
            return x
        return self.emit("static_slice", [x], shape, offsets=tuple(offsets), sizes=tuple(shape))

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) > MAX_CONCATENATED:
            starts = range(0, len(parts), MAX_CONCATENATED)
            groups = [self.concatenate(parts[i : i + MAX_CONCATENATED], axis) for i in starts]
            return self.concatenate(groups, axis)
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.emit("concatenate", parts, shape, axis=axis)

    def in_blocks(
        self, whole: Sequence[int], most: int, block: Callable[[list[range]], Value]
    ) -> Value:
        """A result with the leading axes `whole`, from blocks that span about `most` of those."""

        def divided(spans: list[range], axis: int) -> Value:
            rows = math.prod(map(len, spans))
            if rows <= most:
                return block(spans)
            span = spans[axis]
            step = math.ceil(len(span) / math.ceil(rows / most))
            cuts = [span[start : start + step] for start in range(0, len(span), step)]
            later = axis + (step == 1)
            parts = [divided([*spans[:axis], cut, *spans[axis + 1 :]], later) for cut in cuts]
            return self.concatenate(parts, axis)

        return divided([range(size) for size in whole], 0)

    def finish(self) -> list[Op]:
        """The last result, clamped as `op` would have, becomes the result of `op`."""
        limits = {name: x for name, x in self.op.attributes.items() if name.startswith("output_")}
        if limits:
            self.emit("clamp", self.ops[-1].outputs, **limits)
        return [*self.ops[:-1], replace(self.ops[-1], outputs=self.op.outputs)]
