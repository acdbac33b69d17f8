"""Converts a model's tensors to constants."""

import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from offramp._compiler.importer.calls import checked_dtype
from offramp._errors import OfframpError
from offramp._ir.values import Value
from offramp._runtime.tensors import to_array
from offramp._torch_internals.importing import is_wrapper


def require_dense(tensor: torch.Tensor, what: str) -> None:
    if tensor.is_meta:
        problem = "is on the meta device, and so has no data; load real values"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "is sparse or nested; make it a dense tensor"
    elif tensor.is_quantized:
        problem = f"has the dtype {tensor.dtype}; lower the float model, with quantize="
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}, a tensor subclass; make it a plain tensor"
        if not is_wrapper(tensor):
            problem += ". A weight may also have __tensor_flatten__ and __tensor_unflatten__"
    else:
        return
    raise OfframpError(f"{what} {problem}")


def constant_of(tensor: Any, name: str = "a constant") -> Value:
    if not isinstance(tensor, torch.Tensor):
        raise OfframpError(f"the model holds {name}, which is not a tensor and cannot be saved")
    require_dense(tensor, f"{name} of the model")
    try:
        return Value(checked_dtype(tensor.dtype), tuple(tensor.shape), to_array(tensor))
    except RuntimeError as error:
        raise OfframpError(f"{name} of the model has no data that can be read: {error}") from error


def storage_key(constant: Value) -> Hashable:
    """Equal for two constants in the same memory."""
    array = constant.data
    return array.ctypes.data, constant.dtype, array.shape, array.strides


def constants_of(tensors: Mapping[str, Any], known: dict[Hashable, Value]) -> dict[str, Value]:
    """By name. Tied weights become one value, also with those that are `known` by their memory."""
    values = {name: constant_of(tensor, repr(name)) for name, tensor in tensors.items()}
    return {name: known.setdefault(storage_key(value), value) for name, value in values.items()}


def require_separate(state: Mapping[str, Value], constants: Mapping[str, Value]) -> None:
    """Export forgets that two buffers share memory, so a write to one would miss the other."""
    for name, written in state.items():
        for other, value in constants.items():
            if other != name and np.shares_memory(written.data, value.data):
                raise OfframpError(
                    f"the model writes to {name!r}, which shares memory with {other!r}. "
                    "Keep one buffer, and take the views of it in forward"
                )


class WeightChecksums:
    """Notices a write to the model's weights, which a plan shares until it is lowered."""

    def __init__(self, names: Mapping[Value, str]) -> None:
        self._names = names
        self._checksums = {value: _checksum(value) for value in names}

    def require_unchanged(self) -> None:
        for value, name in self._names.items():
            if _checksum(value) != self._checksums[value]:
                raise OfframpError(
                    f"the model's weight {name!r} has changed since the plan was made. Call "
                    "offramp.partition again, or lower the plan before you change the model"
                )


def _checksum(weight: Value) -> int:
    return zlib.crc32(weight.data.ravel("K").data)
