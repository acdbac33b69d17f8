"""Converts between torch tensors and the runtime's NumPy arrays.

Its callers have imported torch already, so this module does not.
"""

import sys
from typing import Any

import numpy as np

from offramp._ir.values import BIT_DTYPES, Array


def is_tensor(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: Any) -> Array:
    """The tensor's elements, with its strides and, where possible, in its memory."""
    bits = BIT_DTYPES.get(dtype_name(tensor.dtype))
    if bits:
        tensor = (
            tensor.detach().resolve_conj().resolve_neg().view(getattr(sys.modules["torch"], bits))
        )
    array: Array = tensor.numpy(force=True)
    return array


def to_tensor(array: Array, dtype: str) -> Any:
    """A tensor in the array's memory. If the array is read-only, nothing may write to it."""
    if not array.flags.writeable:
        array = np.asarray(_WritableView(array))
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, dtype)) if dtype in BIT_DTYPES else tensor


class _WritableView:
    """Shows an array as writable: torch has no read-only tensors, and warns of such arrays."""

    def __init__(self, array: Array) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
