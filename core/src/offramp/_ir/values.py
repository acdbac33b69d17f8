"""Tensors as the graph and the plugins see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from offramp._errors import Refused
from offramp._ir.dims import Dim, Shape, Sym
from offramp._ir.dtypes import NUMPY_DTYPES as NUMPY_DTYPES
from offramp._ir.quantization import Quantization as Quantization

Array: TypeAlias = NDArray[Any]
"""A NumPy array of any dtype."""

# PyTorch's dtypes that NumPy lacks travel as their bits, in an unsigned integer of the same width.
BIT_DTYPES = {
    "bfloat16": "uint16",
    "complex32": "uint32",
    **{f"float8_{kind}": "uint8" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
# Python numbers, such as the result of `Tensor.item()`. Only `host` and `torch` see them.
SCALAR_DTYPES = {"py_bool": bool, "py_float": float, "py_int": int}

_MAX_CACHED_ELEMENTS = 1 << 16


def storage_dtype(dtype: str) -> np.dtype[Any]:
    """The dtype of the NumPy arrays that hold values of `dtype`."""
    return np.dtype(BIT_DTYPES.get(dtype, dtype))


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


class Value:
    """A tensor: a dtype, a shape, and perhaps constant data. Never change one.

    Values have no strides: they are contiguous in the order of their axes. They compare and hash
    by identity, so they serve as keys. Visitors make them through their `Builder`; a serializer
    may call `Value(dtype, shape, data)`, where `data` is an array or a function that gives one.

    Attributes:
        dtype: PyTorch's name, such as "float32", which is also NumPy's. Arrays of the dtypes that
            NumPy lacks, such as "bfloat16", hold their bits in unsigned integers of that width.
        shape: A tuple of sizes. They are all ints unless the backend declares `dynamic_shapes`.
        quantization: The scale and zero point of a quantized value, or None.
    """

    __slots__ = ("_data", "dtype", "quantization", "shape")

    def __init__(
        self,
        dtype: str,
        shape: Sequence[Dim],
        data: Array | Callable[[], Array] | None = None,
        *,
        quantization: Quantization | None = None,
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.quantization = quantization
        self._data = data

    @classmethod
    def of(cls, array: Array) -> Value:
        """A constant that holds `array`."""
        return cls(array.dtype.name, array.shape, array)

    def like(self, shape: Sequence[Dim]) -> Value:
        """A new value of `shape`, without data, that has this one's dtype and quantization.

        Refuses the node if the quantization is not per tensor.
        """
        if self.quantization and not self.quantization.is_per_tensor:
            raise Refused("a tensor has several scales where only one will do")
        qparams = _rearranged(self.quantization, lambda part: part.reshape((1,) * len(shape)))
        return Value(self.dtype, shape, quantization=qparams)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape, as ints. Refuses the node if any is dynamic, as `int(size)` does for one."""
        return tuple(map(int, self.shape))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether it has `data`, as weights do."""
        return self._data is not None

    @property
    def is_dynamic(self) -> bool:
        """Whether some size is known only at call time."""
        return Sym in map(type, self.shape)

    @property
    def data(self) -> Array:
        """A constant's elements, with any strides; never write to them. Refuses other values.

        Large derived weights are computed anew on each read, so that only one is alive at a time.
        """
        if self._data is None:
            raise Refused("an operand that must be a constant is computed at run time")
        if not callable(self._data):
            return self._data
        array = np.asarray(self._data())
        if array.size <= _MAX_CACHED_ELEMENTS:
            self._data = array
        return array

    def __repr__(self) -> str:
        return f"{'const ' * self.is_constant}{self.dtype}{list(self.shape)}"


def _rearranged(
    qparams: Quantization | None, change: Callable[[Array], Array]
) -> Quantization | None:
    return qparams and replace(
        qparams, scale=change(qparams.scale), zero_point=change(qparams.zero_point)
    )


def permuted(value: Value, axes: tuple[int, ...]) -> Value:
    """A new value whose axis `i` is `value`'s axis `axes[i]`. A constant keeps its data."""
    data = (lambda: value.data.transpose(axes)) if value.is_constant else None
    qparams = _rearranged(value.quantization, lambda part: part.transpose(axes))
    return Value(value.dtype, tuple(value.shape[axis] for axis in axes), data, quantization=qparams)


def reshaped(value: Value, shape: Shape) -> Value:
    """A new value with another shape. A constant keeps its data."""

    def reshape(part: Array) -> Array:
        if part.size == 1:
            return part.reshape((1,) * len(shape))
        if [size for size in value.shape if size != 1] != [size for size in shape if size != 1]:
            raise Refused("a reshape would mix values that have different scales")
        counts = (count for count, size in zip(part.shape, value.shape, strict=True) if size != 1)
        return part.reshape([1 if size == 1 else next(counts) for size in shape])

    data = (lambda: value.data.reshape([int(n) for n in shape])) if value.is_constant else None
    return Value(value.dtype, shape, data, quantization=_rearranged(value.quantization, reshape))
