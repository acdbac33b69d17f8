"""What the visitors share: checks on operands, and short ways to record common QNN ops.

Each function writes `output` if it is given, and else a new value. It returns what it wrote.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import Array, Builder, Value
from offramp_qnn.options import LARGEST

FLOATS = ("float32", "float16")
# At rank 5 many ops are rejected, and those that broadcast are wrong or crash.
SAFE_RANK = 4
# The least positive fp16 number.
SMALLEST = 2.0**-24
Padding = Sequence[tuple[int, int]]
COMPARISONS = {
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
}

# A constant this large is a stand-in for infinity, as in an attention mask, and may saturate.
_MASK_MAGNITUDE = 1e9


def require_float(graph: Builder, value: Value) -> None:
    graph.require(
        value.dtype in FLOATS, f"dtype={value.dtype}: the NPU has no exact kernel of this op for it"
    )


def require_number(graph: Builder, value: Value) -> None:
    """For the ops that have an exact int32 kernel too."""
    if value.dtype == "int32":
        graph.require(value.rank <= SAFE_RANK, "int32 kernels stop at rank 4")
    else:
        require_float(graph, value)


def require_in_range(graph: Builder, *operands: Value) -> None:
    """Refuse constants that fp16 cannot hold, apart from masks."""
    for operand in operands:
        if operand.is_constant and operand.dtype in FLOATS:
            sizes = np.abs(operand.data, dtype=np.float32)
            graph.require(not np.isnan(sizes).any(), "a constant is NaN, which the NPU lacks")
            beyond = sizes[(sizes > LARGEST) & (sizes < _MASK_MAGNITUDE)]
            if beyond.size:
                graph.refuse(f"a constant of size {beyond.max():g}: fp16 ends at {LARGEST:g}")


def limits(x: Value) -> tuple[float, float]:
    """The least and the greatest real number that `x` can hold."""
    if not x.quantization:
        return -LARGEST, LARGEST
    scale, zero = x.quantization.scale.item(), x.quantization.zero_point.item()
    return (np.iinfo(x.dtype).min - zero) * scale, (np.iinfo(x.dtype).max - zero) * scale


def record(
    graph: Builder,
    type: str,
    inputs: Sequence[Value],
    shape: Sequence[int],
    output: Value | None = None,
    **params: Any,
) -> Value:
    output = output or inputs[0].like(shape)
    graph.add(type, inputs, [output], **params)
    return output


def pointwise(
    graph: Builder,
    type: str,
    inputs: Sequence[Value],
    output: Value | None = None,
    **params: Any,
) -> Value:
    """An op that broadcasts its inputs."""
    shape = np.broadcast_shapes(*(x.fixed_shape for x in inputs))
    if output is None:
        is_test = type.removeprefix("ElementWise") in COMPARISONS.values()
        output = graph.value(shape, "bool") if is_test else inputs[-1].like(shape)
    if type == "ElementWiseMultiply" and len(shape) == 4 and shape[0] > 1 and shape[1] == 1:
        # A batch of one-row images, times a vector of channels for each, can mix the images up.
        vector = shape[0], 1, 1, shape[3]
        inputs = [expand(graph, x, shape) if x.fixed_shape == vector else x for x in inputs]
    if len(shape) <= SAFE_RANK:
        graph.add(type, inputs, [output], **params)
        return output
    inputs = [merge_leading(graph, x, shape) for x in inputs]
    merged = output.like((shape[0] * shape[1], *shape[2:]))
    return copy(graph, pointwise(graph, type, inputs, merged, **params), output)


def merge_leading(graph: Builder, x: Value, shape: Sequence[int]) -> Value:
    """`x`, which broadcasts to `shape`, with the first two axes of that made one."""
    first, second, *rest = (1,) * (len(shape) - x.rank) + x.fixed_shape
    if (first, second) != (1, 1):
        x = expand(graph, x, (*shape[:2], *rest))
        first, second = shape[:2]
    return graph.reshape(x, (first * second, *rest))


def expand(graph: Builder, x: Value, shape: Sequence[int]) -> Value:
    """Broadcast `x` to `shape`."""
    x = graph.reshape(x, (1,) * (len(shape) - x.rank) + x.fixed_shape)
    multiples = [wanted // size for wanted, size in zip(shape, x.fixed_shape, strict=True)]
    if x.fixed_shape == tuple(shape):
        return x
    if x.is_constant:
        return graph.derive(lambda data: np.broadcast_to(data, shape), [x], shape, x.dtype)
    if x.rank <= SAFE_RANK:
        return graph.emit("Tile", [x], shape, multiples=multiples)
    axis = next(axis for axis, times in enumerate(multiples) if times > 1)
    flat = around(graph, x, axis)
    outer, _, inner = flat.fixed_shape
    flat = expand(graph, flat, (outer, shape[axis], inner))
    return expand(
        graph, graph.reshape(flat, (*shape[: axis + 1], *x.fixed_shape[axis + 1 :])), shape
    )


def around(graph: Builder, x: Value, axis: int) -> Value:
    """`x` with three axes: all before `axis`, that one, and all after it."""
    sizes = x.fixed_shape
    return graph.reshape(x, (math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])))


def elementwise(
    graph: Builder, name: str, *operands: Value | float, output: Value | None = None
) -> Value:
    """QNN's op `"ElementWise" + name`. Numbers become constants: int32 beside one, else float."""
    integers = any(isinstance(item, Value) and item.dtype == "int32" for item in operands)
    dtype = "int32" if integers else "float32"
    inputs = [item if isinstance(item, Value) else graph.constant(item, dtype) for item in operands]
    return pointwise(graph, f"ElementWise{name}", inputs, output)


def cast(graph: Builder, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    require_number(graph, result := graph.value(x.shape, dtype))
    return record(graph, "Cast", [x], x.fixed_shape, result)


def clamp(graph: Builder, x: Value, low: float, high: float, output: Value | None = None) -> Value:
    return pointwise(graph, "ReluMinMax", [x], output, min_value=float(low), max_value=float(high))


def copy(graph: Builder, x: Value, output: Value) -> Value:
    """Write `x` to `output`, which may have another shape. The compiler drops a plain copy."""
    return record(graph, "Reshape", [x], output.fixed_shape, output)


def unfused(graph: Builder, x: Value) -> Value:
    """`x` through an op that changes nothing, so that the compiler cannot fuse across it."""
    if not x.quantization:
        return elementwise(graph, "Maximum", x, -LARGEST)
    return elementwise(graph, "Maximum", x, level(graph, x, np.iinfo(x.dtype).min))


def level(graph: Builder, x: Value, integer: int) -> Value:
    """A scalar constant with the dtype and scale of the quantized `x`."""
    how = x.like(()).quantization
    return Value(x.dtype, (), np.array(integer, x.dtype), quantization=how)


def pad(graph: Builder, x: Value, padding: Padding, fill: float = 0) -> Value:
    """Pad every axis by `(before, after)`."""
    if not any(map(any, padding)):
        return x
    *leading, (before, after) = padding
    if after and not before:
        # Padded at its end alone, the last axis is often filled with stray memory.
        wider = pad(graph, x, [*leading, (1, after)], fill)
        return strided_slice(graph, wider, {x.rank - 1: range(1, wider.fixed_shape[-1])})
    shape = [size + sum(ends) for size, ends in zip(x.fixed_shape, padding, strict=True)]
    fill = float(np.clip(fill, *limits(x)))
    x = record(graph, "Pad", [x], shape, scheme=0, pad_amount=padding, pad_constant_value=fill)
    # Merged into the pool or convolution after it, the padding would often be wrong.
    return unfused(graph, x)


def pad_image(graph: Builder, x: Value, padding: Padding, fill: float = 0) -> Value:
    """Pad the spatial axes of a channels-last image."""
    return pad(graph, x, [(0, 0), *padding, (0, 0)], fill)


def strided_slice(
    graph: Builder, x: Value, picks: Mapping[int, range], output: Value | None = None
) -> Value:
    """Keep the positions `picks[axis]` of some axes, and all of the others."""
    kept = [picks.get(axis, range(size)) for axis, size in enumerate(x.fixed_shape)]
    if kept == [range(size) for size in x.fixed_shape]:
        return copy(graph, x, output) if output else x
    ranges = [
        (run[0], run[-1] + (1 if run.step > 0 else -1), run.step)
        if len(run) > 1
        else (run[0], run[0] + 1, 1)
        for run in kept
    ]
    return record(graph, "StridedSlice", [x], [len(run) for run in kept], output, ranges=ranges)


def every(step: int, count: int, start: int = 0) -> range:
    """`count` positions that are `step` apart."""
    return range(start, start + step * count, step)


def take(graph: Builder, x: Value, positions: Array, axis: int) -> Value:
    """The entries of `axis` at these fixed positions."""
    shape = (*x.fixed_shape[:axis], len(positions), *x.fixed_shape[axis + 1 :])
    return record(graph, "Gather", [x, graph.constant(positions, "int32")], shape, axis=axis)
