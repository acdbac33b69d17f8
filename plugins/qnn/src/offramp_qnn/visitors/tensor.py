"""The SDK's tensor notation over QNN's native ops, and the operand checks that visitors share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np

from offramp import sdk
from offramp.sdk import FLOAT16_MAX, Builder, Dim, Value, ops

FLOATS = ("float32", "float16")
# At rank 5 many ops are rejected, and those that broadcast are wrong or crash.
SAFE_RANK = 4
# The smallest positive fp16 number.
SMALLEST = 2.0**-24
Padding = Sequence[tuple[int, int]]

# A constant this large stands for infinity, as in an attention mask, and may saturate.
_MASK_MAGNITUDE = 1e9
_ACTIVATIONS = {"gelu": "Gelu", "hardswish": "HardSwish", "sigmoid": "Sigmoid", "tanh": "Tanh"}
# The functions whose QNN name is not their own, capitalized.
_RENAMED = {
    "sub": "Subtract",
    "mul": "Multiply",
    "div": "Divide",
    "remainder": "Mod",
    "sqrt": "SquareRoot",
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
}


def native_type(function: str) -> str:
    """QNN's op for a function of `ops.Unary`, `ops.Binary` or `ops.Compare`."""
    name = _RENAMED.get(function) or function.removeprefix("logical_").title()
    return _ACTIVATIONS.get(function, f"ElementWise{name}")


@final
class Tensor(sdk.Tensor):
    """Arithmetic on it is QNN's native op, without the range fixes of `functions` and `exact`."""

    def write(self, view: ops.View) -> None:
        match view:
            case ops.Unary():
                self._pointwise(native_type(view.function), [view.input], view.output)
            case ops.Binary() | ops.Compare():
                self._pointwise(native_type(view.function), [view.left, view.right], view.output)
            case ops.Where():
                inputs = [view.condition, view.if_true, view.if_false]
                self._pointwise("ElementWiseSelect", inputs, view.output)
            case ops.Clamp(minimum=low, maximum=high) if low is not None and high is not None:
                limits = {"min_value": float(low), "max_value": float(high)}
                self._pointwise("ReluMinMax", [view.input], view.output, **limits)
            case ops.Reduce():
                type = f"Reduce{view.function.title()}"
                self.graph.add(type, [view.input], [view.output], axes=view.axes, keep_dims=True)
            case ops.Cast():
                require_number(self.graph, view.output)
                self.graph.add("Cast", [view.input], [view.output])
            case ops.Gather():
                self.graph.add("Gather", [view.input, view.indices], [view.output], axis=view.axis)
            case _:
                super().write(view)

    def _pointwise(self, type: str, inputs: Sequence[Value], output: Value, **params: Any) -> None:
        """Record an op that broadcasts its inputs, at rank 4 or below."""
        graph, shape = self.graph, output.fixed_shape
        if type == "ElementWiseMultiply" and len(shape) == 4 and shape[0] > 1 and shape[1] == 1:
            # A batch of one-row images, times a channel vector for each, can mix the images up.
            vector = shape[0], 1, 1, shape[3]
            inputs = [
                Tensor(graph, x).expand(shape).value if x.shape == vector else x for x in inputs
            ]
        if len(shape) <= SAFE_RANK:
            graph.add(type, inputs, [output], **params)
            return
        merged = output.like((shape[0] * shape[1], *shape[2:]))
        inputs = [Tensor(graph, x).merge_leading(shape).value for x in inputs]
        self._pointwise(type, inputs, merged, **params)
        graph.add("Reshape", [merged], [output])

    def activation(self, type: str, *others: Tensor, **params: Any) -> Tensor:
        """A native elementwise op that has no op view. The result has this tensor's shape."""
        inputs, result = [x.value for x in (self, *others)], self.new_value(self.shape, self.dtype)
        return self.deferred(
            self.graph, result, lambda output: self._pointwise(type, inputs, output, **params)
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape as ints. Refuses the node if it is dynamic."""
        return tuple(map(int, self.shape))

    def like(self, other: Tensor | float | sdk.Sym) -> Tensor:
        """A number is float32 beside a float16 tensor too, so that only QNN rounds it."""
        if isinstance(other, Tensor):
            return other
        return self.scalar(self.graph, other, "int32" if self.dtype == "int32" else "float32")

    def to(self, dtype: str) -> Tensor:
        """Both float types are fp16 on the NPU, so there is no cast between them."""
        return self if dtype in FLOATS and self.dtype in FLOATS else super().to(dtype)

    def copy_to(self, output: Value) -> None:
        """As `store`, but always through a `Reshape`. The compiler drops a plain copy."""
        self.graph.add("Reshape", [self.value], [output])

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        """Broadcast to `shape` by `Tile`. A constant stays a constant."""
        x, sizes = self.with_rank(len(shape)), tuple(map(int, shape))
        if x.shape == sizes:
            return x
        if x.is_constant:
            data = x.graph.derive(lambda a: np.broadcast_to(a, sizes), [x.value], sizes, x.dtype)
            return Tensor(x.graph, data)
        multiples = [wanted // size for wanted, size in zip(sizes, x.sizes, strict=True)]
        if x.rank <= SAFE_RANK:
            return x.op("Tile", shape=sizes, multiples=multiples)
        axis = next(axis for axis, times in enumerate(multiples) if times > 1)
        flat = x.around(axis)
        flat = flat.expand(flat.resized(1, sizes[axis]))
        return flat.reshape(x.resized(axis, sizes[axis])).expand(sizes)

    def merge_leading(self, shape: Sequence[int]) -> Tensor:
        """This tensor, which broadcasts to `shape`, with the first two axes of that merged."""
        first, second, *rest = (1,) * (len(shape) - self.rank) + self.shape
        if (first, second) == (1, 1):
            return self.reshape((1, *rest))
        return self.expand((*shape[:2], *rest)).reshape((shape[0] * shape[1], *rest))

    def unfused(self) -> Tensor:
        """Passed through an op that changes nothing, so the compiler cannot fuse across it."""
        if self.value.quantization:
            return self.maximum(self.quantized_scalar(np.iinfo(self.dtype).min))
        return self.maximum(-FLOAT16_MAX)

    def quantized_scalar(self, integer: int) -> Tensor:
        """A scalar constant with this tensor's dtype and qparams."""
        data, qparams = np.array(integer, self.dtype), self.value.like(()).quantization
        return Tensor(self.graph, Value(self.dtype, (), data, quantization=qparams))

    def pad(self, padding: Padding, fill: float = 0) -> Tensor:
        """Pad every axis by `(before, after)`."""
        if not any(map(any, padding)):
            return self
        *leading, (before, after) = padding
        if after and not before:
            # Padded at its end alone, the last axis is often filled with stray memory.
            wider = self.pad([*leading, (1, after)], fill)
            return wider.strided_slice({self.rank - 1: range(1, wider.sizes[-1])})
        shape = [size + sum(ends) for size, ends in zip(self.sizes, padding, strict=True)]
        fill = float(np.clip(fill, *real_range(self.value)))
        x = self.op("Pad", shape=shape, scheme=0, pad_amount=padding, pad_constant_value=fill)
        # Fused into the pool or convolution after it, the padding would often be wrong.
        return x.unfused()

    def pad_image(self, padding: Padding, fill: float = 0) -> Tensor:
        """Pad the spatial axes of a channels-last image."""
        return self.pad([(0, 0), *padding, (0, 0)], fill)

    def strided_slice(self, picks: Mapping[int, range]) -> Tensor:
        """Keep the positions `picks[axis]` of some axes, and all of the others."""
        kept = [picks.get(axis, range(size)) for axis, size in enumerate(self.sizes)]
        if kept == [range(size) for size in self.sizes]:
            return self
        ranges = [
            (run[0], run[-1] + (1 if run.step > 0 else -1), run.step)
            if len(run) > 1
            else (run[0], run[0] + 1, 1)
            for run in kept
        ]
        return self.op("StridedSlice", shape=[len(run) for run in kept], ranges=ranges)


def every(step: int, count: int, start: int = 0) -> range:
    """`count` positions that are `step` apart."""
    return range(start, start + step * count, step)


def real_range(x: Value) -> tuple[float, float]:
    """The minimum and maximum real number that `x` can hold."""
    if not x.quantization:
        return -FLOAT16_MAX, FLOAT16_MAX
    scale, zero = x.quantization.scale.item(), x.quantization.zero_point.item()
    return (np.iinfo(x.dtype).min - zero) * scale, (np.iinfo(x.dtype).max - zero) * scale


def require_float(graph: Builder, value: Value) -> Tensor:
    """`value` as a tensor. Refuses the node unless it is a float."""
    graph.require(
        value.dtype in FLOATS, f"dtype={value.dtype}: the NPU has no exact kernel of this op for it"
    )
    return Tensor(graph, value)


def require_number(graph: Builder, value: Value) -> Tensor:
    """As `require_float`, for the ops that have an exact int32 kernel too."""
    if value.dtype != "int32":
        return require_float(graph, value)
    graph.require(value.rank <= SAFE_RANK, "int32 kernels stop at rank 4")
    return Tensor(graph, value)


def require_in_range(graph: Builder, *operands: Value) -> None:
    """Refuse constants that fp16 cannot hold, apart from masks."""
    for operand in operands:
        if operand.is_constant and operand.dtype in FLOATS:
            sizes = np.abs(operand.data, dtype=np.float32)
            graph.require(not np.isnan(sizes).any(), "a constant is NaN, which the NPU lacks")
            beyond = sizes[(sizes > FLOAT16_MAX) & (sizes < _MASK_MAGNITUDE)]
            if beyond.size:
                graph.refuse(f"a constant of size {beyond.max():g}: fp16 ends at {FLOAT16_MAX:g}")
