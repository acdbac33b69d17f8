"""Checks the dtype, shape and layout of arrays, and copies results that share memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offramp._errors import InputError, OfframpError
from offramp._ir import dims
from offramp._ir.values import SCALAR_DTYPES, Array, Value, storage_dtype

# A shape in one call, with None for each size that depends on data.
CallShape: TypeAlias = tuple[int | None, ...]


def dense(array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` as adapters take it: C-contiguous, aligned and in native byte order."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == dtype:
        return array
    return np.array(array, dtype, order="C")


def constant(value: Value) -> Any:
    """A constant's data at run time. It is read-only, so it is copied if it is returned."""
    if value.dtype in SCALAR_DTYPES:
        return SCALAR_DTYPES[value.dtype](value.data)
    array = dense(np.asarray(value.data), storage_dtype(value.dtype)).view()
    array.flags.writeable = False
    return array


def shape_of(value: Value, sizes: Mapping[str, int]) -> CallShape:
    """The value's shape in one call."""
    try:
        return tuple(
            dims.evaluate(size, sizes) if dims.symbols([size]) <= sizes.keys() else None
            for size in value.shape
        )
    except ZeroDivisionError:
        raise InputError(f"with inputs of these sizes, a {value} divides by zero") from None


def empty(value: Value, sizes: Mapping[str, int]) -> Array:
    """The array for a value that has no elements in this call."""
    return np.zeros([size or 0 for size in shape_of(value, sizes)], storage_dtype(value.dtype))


class Boundary:
    """Checks arrays against the types of `values`, since the next engine does not.

    Instances of the classes in `passes` stand for state on a device, and are not checked.
    """

    def __init__(
        self,
        values: Sequence[Value],
        error: Callable[[str], OfframpError],
        passes: tuple[type, ...] = (),
    ) -> None:
        self._passes = passes
        self._values = values
        self._error = error
        self._dtypes = [
            None if v.dtype in SCALAR_DTYPES else storage_dtype(v.dtype) for v in values
        ]
        self._latest: tuple[Mapping[str, int] | None, list[CallShape]] = None, []

    def shapes(self, sizes: Mapping[str, int]) -> list[CallShape]:
        """The shapes in one call. Calls with the same input shapes share one `sizes`."""
        if sizes is not self._latest[0]:
            self._latest = sizes, [shape_of(value, sizes) for value in self._values]
        return self._latest[1]

    def check(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        """`arrays`, each made dense."""
        latest, shapes = self._latest
        if sizes is not latest:
            shapes = self.shapes(sizes)
        if not isinstance(arrays, (list, tuple)):
            raise self._error(f"a {type(arrays).__name__} in place of a list of arrays")
        if len(arrays) != len(shapes):
            raise self._error(f"{len(arrays)} arrays in place of {len(shapes)}")
        checked = list(arrays)
        for position, array in enumerate(arrays):
            if not (
                type(array) is np.ndarray
                and array.dtype is self._dtypes[position]
                and array.shape == shapes[position]
                and array.flags.carray
            ):
                checked[position] = self._conform(position, array, shapes[position])
        return checked

    def _conform(self, position: int, item: Any, shape: CallShape) -> Any:
        if isinstance(item, self._passes):
            return item
        value, dtype = self._values[position], self._dtypes[position]
        found = type(item).__name__
        if isinstance(item, np.ndarray | np.generic):
            array = np.asarray(item)
            found = f"{array.dtype.name}{list(array.shape)}"
            if array.ndim == len(shape) and all(
                wanted in (size, None) for size, wanted in zip(array.shape, shape, strict=True)
            ):
                if dtype is None:
                    item = array.item()
                elif array.dtype.newbyteorder("=") == dtype:
                    return dense(array, dtype)
        if dtype is None and isinstance(item, int | float):
            return SCALAR_DTYPES[value.dtype](item)
        wanted = ", ".join("?" if size is None else str(size) for size in shape)
        raise self._error(f"a {found} in place of a {value.dtype}[{wanted}]")


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def make_private(outputs: list[Any], inputs: Sequence[Any]) -> None:
    """Replace each output with a copy, unless it surely shares memory with no input or output.

    A step may return a view of an input, of the state or of a weight, which is read-only. Memory
    that NumPy did not allocate, such as a torch tensor's, could be any of those.
    """
    taken = set()
    for array in inputs:
        if type(array) is np.ndarray:
            taken.add(id(array if array.base is None else _owner(array)))
    for position, array in enumerate(outputs):
        if type(array) is np.ndarray:
            owner = array if array.base is None else _owner(array)
            if id(owner) in taken or owner.base is not None or not array.flags.writeable:
                outputs[position] = array.copy()
            else:
                taken.add(id(owner))
