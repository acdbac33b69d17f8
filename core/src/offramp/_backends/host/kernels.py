"""The host's operations. Each takes its result's type, its operands, then its attributes.

Only an `in_place` update writes to an operand. Only those in `ALIASING` may return a view of one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from offramp._backends.host import arithmetic
from offramp._runtime import undo
from offramp.sdk import Array, InputError


class Result(NamedTuple):
    """The type that a kernel must return."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _slice(x: Array, axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    index = [slice(None)] * x.ndim
    index[axis] = slice(start, start + count * step, step)
    return tuple(index)


def check_range(indices: Array, x: Array, axis: int, wraps: bool) -> None:
    if not indices.size:
        return
    size = x.shape[axis]
    first = -size if wraps else 0
    for index in (int(indices.min()), int(indices.max())):
        if not first <= index < size:
            raise InputError(
                f"index {index} is out of range: axis {axis} of a tensor of shape "
                f"{list(x.shape)} takes {first} to {size - 1}"
            )


def _subscript(
    x: Array, axes: tuple[int, ...], indices: tuple[Array, ...], wraps: bool = True
) -> tuple[Any, ...]:
    if not indices:
        raise ValueError("no index")
    subscript: list[Any] = [slice(None)] * x.ndim
    for axis, index in zip(axes, indices, strict=True):
        if all(other.size for other in indices):
            check_range(index, x, axis, wraps)
        subscript[axis] = index
    return tuple(subscript)


def _pad(out: Result, x: Array, fill: Array, *, before: tuple[int, ...], mode: str) -> Array:
    widths = [(n, new - old - n) for n, old, new in zip(before, x.shape, out.shape, strict=True)]
    if mode != "constant":
        return np.pad(x, widths, "reflect" if mode == "reflect" else "edge")
    result = np.full(out.shape, fill)
    result[tuple(slice(n, n + old) for n, old in zip(before, x.shape, strict=True))] = x
    return result


def _gather(out: Result, x: Array, indices: Array, *, axis: int, wraps: bool) -> Any:
    check_range(indices, x, axis, wraps)
    return x.take(indices, axis)


def _gather_elements(out: Result, x: Array, indices: Array, *, axis: int) -> Array:
    if not indices.size:
        return np.empty(out.shape, out.dtype)
    x, indices = np.atleast_1d(x, indices)
    check_range(indices, x, axis, wraps=False)
    corner = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
    return np.take_along_axis(x[corner], indices, axis).reshape(out.shape)


def _to_update(x: Array, subscript: Any, in_place: bool) -> Array:
    """The array to write to at `subscript`. The initial state is read-only, so it is copied."""
    if not (in_place and x.flags.writeable):
        return x.copy()
    undo.save(x, subscript)
    return x


def _index_put(
    out: Result,
    x: Array,
    values: Array,
    *indices: Array,
    axes: tuple[int, ...],
    accumulate: bool,
    wraps: bool = True,
    in_place: bool = False,
) -> Array:
    subscript = _subscript(x, axes, indices, wraps)
    result = _to_update(x, subscript, in_place)
    if accumulate:
        np.add.at(result, subscript, values)
    else:
        result[subscript] = values
    return result


def _slice_scatter(
    out: Result,
    x: Array,
    source: Array,
    *,
    axis: int,
    start: int,
    step: int,
    in_place: bool = False,
) -> Array:
    subscript = _slice(x, axis, start, source.shape[axis], step)
    result = _to_update(x, subscript, in_place)
    result[subscript] = source
    return result


def _size(out: Result, *, value: int) -> Array:
    if out.dtype.kind == "f":
        return arithmetic.cast(np.array(value, np.float64), out.dtype)
    if not -(2**63) <= value < 2**63:
        raise InputError("an int that is computed from the sizes does not fit 64 bits")
    return arithmetic.cast(np.array(value, np.int64), out.dtype)


def _arange(out: Result, *, start: float, step: float) -> Array:
    (count,) = out.shape
    wide: Any = np.float64 if out.dtype.kind == "f" else np.int64
    return arithmetic.cast(wide(start) + wide(step) * np.arange(count, dtype=wide), out.dtype)


def _cumsum(out: Result, x: Array, *, axis: int) -> Array:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    sums = np.cumsum(x, axis, wide)
    sums += 0  # PyTorch starts from 0.0, so no sum is -0.0.
    return sums.astype(x.dtype, copy=False)


def _top_values(out: Result, x: Array, *, axis: int, largest: bool) -> Array:
    ordered = np.sort(x, axis)
    first = _slice(x, axis, 0, out.shape[axis], 1)
    return (np.flip(ordered, axis) if largest else ordered)[first]


def _reduce(out: Result, x: Array, *, function: str, axis: int | tuple[int, ...]) -> Any:
    return arithmetic.REDUCE[function, x.dtype.kind](x, axis).reshape(out.shape)


def _check(out: Result, x: Array, *, message: str) -> Array:
    if not x.all():
        raise InputError(f"the model's assertion failed: {message[:500]}")
    return x


KERNELS: dict[str, Callable[..., Any]] = {
    "reshape": lambda out, x: x.reshape(out.shape),
    "permute": lambda out, x, *, axes: x.transpose(axes),
    "expand": lambda out, x: np.broadcast_to(x, out.shape),
    "slice": lambda out, x, *, axis, start, step: x[_slice(x, axis, start, out.shape[axis], step)],
    "flip": lambda out, x, *, axes: np.flip(x, axes),
    "concat": lambda out, *inputs, axis: np.concatenate(inputs, axis),
    "pad": _pad,
    "gather": _gather,
    "gather_elements": _gather_elements,
    "index": lambda out, x, *indices, axes: x[_subscript(x, axes, indices)],
    "index_put": _index_put,
    "slice_scatter": _slice_scatter,
    "size": _size,
    "arange": _arange,
    "cast": lambda out, x: arithmetic.cast(x, out.dtype),
    "where": lambda out, condition, a, b: np.where(condition, a, b),
    "unary": lambda out, x, *, function: arithmetic.UNARY[function, x.dtype.kind](x),
    "binary": lambda out, a, b, *, function: arithmetic.BINARY[function, a.dtype.kind](a, b),
    "reduce": _reduce,
    "cumsum": _cumsum,
    "top_values": _top_values,
    "check": _check,
}
ALIASING = frozenset(["reshape", "permute", "expand", "slice", "flip", "top_values", "check"])
