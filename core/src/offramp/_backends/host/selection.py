"""Kernels that sort, count, scatter and choose elements by their values. See `kernels`.

A size of the result that the data decides is -1 in `out.shape`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from offramp._backends.host.kernels import Result, check_range
from offramp._backends.host.top_k import sort_order, top_indices
from offramp.sdk import Array, InputError

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


def _top_indices(out: Result, x: Array, *, axis: int, largest: bool, ordered: bool) -> Array:
    if out.shape[axis] > x.shape[axis]:
        raise InputError(f"topk cannot take {out.shape[axis]} of {x.shape[axis]} elements")
    return top_indices(x, out.shape[axis], axis, largest, ordered)


def _masked_subscript(axes: tuple[int, ...], indices: tuple[Array, ...]) -> Any:
    """`axes` are positions in the subscript, where one mask may stand for several axes."""
    subscript: list[Any] = [slice(None)] * (max(axes) + 1)
    for axis, index in zip(axes, indices, strict=True):
        subscript[axis] = index
    return tuple(subscript)


def _mask_index(out: Result, x: Array, *indices: Array, axes: tuple[int, ...]) -> Any:
    try:
        return x[_masked_subscript(axes, indices)]
    except IndexError as error:
        raise InputError(str(error)) from None


def _mask_put(
    out: Result, x: Array, values: Array, *indices: Array, axes: tuple[int, ...], accumulate: bool
) -> Array:
    result, subscript = x.copy(), _masked_subscript(axes, indices)
    try:
        if accumulate:
            np.add.at(result, subscript, values)
        else:
            result[subscript] = values
    except (IndexError, ValueError) as error:
        raise InputError(str(error)) from None
    return result


def _masked_select(out: Result, x: Array, mask: Array) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


def _masked_scatter(out: Result, x: Array, mask: Array, source: Array) -> Array:
    result, mask = np.broadcast_to(x, out.shape).copy(), np.broadcast_to(mask, out.shape)
    count = np.count_nonzero(mask)
    if count > source.size:
        raise InputError(f"masked_scatter needs {count} elements, and its source has {source.size}")
    result[mask] = source.ravel()[:count]
    return result


def _unique(out: Result, x: Array, *, consecutive: bool, part: int) -> Any:
    """The values, the inverse indices or the counts. Each NaN is distinct."""
    flat = x.ravel()
    order = np.arange(flat.size) if consecutive else np.argsort(flat, kind="stable")
    ordered, is_first = flat[order], np.ones(flat.size, bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    if part == 0:
        return ordered[is_first]
    if part == 2:
        return np.diff(np.flatnonzero(is_first), append=flat.size)
    inverse = np.empty(flat.size, np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return inverse.reshape(x.shape)


def _require_counts(x: Array, op: str) -> None:
    if x.min(initial=0) < 0:
        raise InputError(f"{op} takes no negative integer, but got {x.min()}")


def _repeat(out: Result, x: Array, counts: Array, *, axis: int | None) -> Array:
    _require_counts(counts, "repeat_interleave")
    return np.repeat(x, counts.ravel(), axis)


def _bincount(out: Result, x: Array, weights: Array | None = None, *, minlength: int) -> Array:
    _require_counts(x, "bincount")
    return np.bincount(x, weights, minlength).astype(out.dtype, copy=False)


def _one_hot(out: Result, x: Array, *, classes: int) -> Array:
    _require_counts(x, "one_hot")
    needed = int(x.max(initial=-1)) + 1
    if 0 <= classes < needed:
        raise InputError(f"class {needed - 1} is out of range: one_hot has {classes} classes")
    return np.equal.outer(x, np.arange(max(classes, needed))).astype(out.dtype)


def _histc(out: Result, x: Array, *, low: float, high: float) -> Array:
    (bins,), kind = out.shape, x.dtype.type
    if low == high and x.size:
        low, high = float(x.min()), float(x.max())
    if low == high:
        low, high = low - 1, high + 1
    if not np.isfinite([low, high]).all():
        raise InputError(f"histc needs a finite range, not [{low}, {high}]")
    first, last = kind(low), kind(high)
    inside = x[(x >= first) & (x <= last)]
    positions = ((inside - first) * kind(bins) / (last - first)).astype(np.int64)
    return np.bincount(np.minimum(positions, bins - 1), minlength=bins).astype(out.dtype)


def _searchsorted(out: Result, edges: Array, x: Array, *, right: bool) -> Array:
    """PyTorch's bisection, which differs from NumPy's on NaN and on edges that are not sorted."""
    rows = int(np.prod(edges.shape[:-1]))
    if not x.size:
        return np.empty(out.shape, out.dtype)
    edges, x = edges.reshape(rows, -1), x.reshape(rows, -1)
    size = edges.shape[1]
    start, end = np.zeros(x.shape, np.int64), np.full(x.shape, size)
    for _ in range(size.bit_length()):
        middle = (start + end) // 2
        edge = np.take_along_axis(edges, np.minimum(middle, size - 1), 1)
        beyond = ~(edge > x if right else edge >= x) & (start < end)
        start, end = np.where(beyond, middle + 1, start), np.where(beyond, end, middle)
    return start.astype(out.dtype).reshape(out.shape)


def _scatter(
    out: Result, x: Array, index: Array, source: Array, *, axis: int, reduce: str, keep: bool
) -> Array:
    """With `keep`, a reduction includes the element of `x`."""
    result = x.copy()
    if not index.size:
        return result
    check_range(index, x, axis, wraps=False)
    grid: list[Array] = list(np.indices(index.shape, sparse=True))
    grid[axis] = index
    where = tuple(grid)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    if not keep:
        result[where] = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
    if reduce:
        _COMBINE["sum" if reduce == "mean" else reduce].at(result, where, source)
    if reduce == "mean":
        counts = np.full(x.shape, keep, x.dtype)
        np.add.at(counts, where, 1)
        divide = np.divide if x.dtype.kind == "f" else np.floor_divide
        return np.asarray(divide(result, np.maximum(counts, 1)))
    return result


def _piece(out: Result, x: Array, cuts: Array, *, axis: int, position: int) -> Array:
    start = cuts[position - 1] if position else None
    end = cuts[position] if position < len(cuts) else None
    return x[(slice(None),) * axis + (slice(start, end),)].copy()


KERNELS: dict[str, Callable[..., Any]] = {
    "sort_order": lambda out, x, **how: sort_order(x, **how),
    "top_indices": _top_indices,
    "nonzero": lambda out, x: np.argwhere(x),
    "nonzero_axis": lambda out, x, *, axis: np.atleast_1d(x).nonzero()[axis],
    "mask_index": _mask_index,
    "mask_put": _mask_put,
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "unique": _unique,
    "repeat": _repeat,
    "bincount": _bincount,
    "one_hot": _one_hot,
    "histc": _histc,
    "searchsorted": _searchsorted,
    "scatter": _scatter,
    "piece": _piece,
    "matmul": lambda out, a, b: a @ b,
}
# The data decides the size of their results, even where a `torch._check` has fixed it.
SIZED_BY_DATA = frozenset(
    [
        "nonzero",
        "nonzero_axis",
        "mask_index",
        "masked_select",
        "unique",
        "repeat",
        "bincount",
        "one_hot",
        "piece",
    ]
)
