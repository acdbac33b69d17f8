"""Helpers for rewrites, which replace an operation with several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from offramp.sdk import Dim, Op, Subgraph, Value
from offramp_xnnpack.binding import EXTRA_BYTES, MAX_CONCATENATED


def replace_ops(graph: Subgraph, rewrite: Callable[[Op], list[Op] | None]) -> Subgraph:
    """Replaces each operation unless `rewrite` gives None. Unchanged, it is the same object."""
    replaced = {op: new for op in graph.ops if (new := rewrite(op)) is not None}
    if not replaced:
        return graph
    return replace(graph, ops=tuple(new for op in graph.ops for new in replaced.get(op, [op])))


def scalar_of(value: Value) -> float | None:
    """The number in a constant of one element."""
    return float(value.data.item()) if value.is_constant and value.numel == 1 else None


class Writer:
    """Records the float operations that replace `op`."""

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
        """A constant of one element, with the trailing bytes that kernels may read."""
        return Value.of(np.full(1 + EXTRA_BYTES, number, np.float32)[:1])

    def reshape(self, x: Value, shape: tuple[Dim, ...]) -> Value:
        result = Value("float32", shape)
        self.ops.append(Op("static_reshape", (x,), (result,), {"shape": shape}, self.op.origin))
        return result

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.emit("static_transpose", [x], [x.shape[i] for i in order], perm=tuple(order))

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
        self, whole: Sequence[int], max_rows: int, block: Callable[[list[range]], Value]
    ) -> Value:
        """Tiles the leading axes `whole` into blocks of about `max_rows`, and joins the results."""

        def divided(spans: list[range], axis: int) -> Value:
            rows = math.prod(map(len, spans))
            if rows <= max_rows:
                return block(spans)
            span = spans[axis]
            step = math.ceil(len(span) / math.ceil(rows / max_rows))
            cuts = [span[start : start + step] for start in range(0, len(span), step)]
            later = axis + (step == 1)
            parts = [divided([*spans[:axis], cut, *spans[axis + 1 :]], later) for cut in cuts]
            return self.concatenate(parts, axis)

        return divided([range(size) for size in whole], 0)

    def finish(self) -> list[Op]:
        """The operations. The last one applies the fused clamp of `op`, and writes its output."""
        limits = {name: x for name, x in self.op.attributes.items() if name.startswith("output_")}
        if limits:
            self.emit("clamp", self.ops[-1].outputs, **limits)
        return [*self.ops[:-1], replace(self.ops[-1], outputs=self.op.outputs)]
