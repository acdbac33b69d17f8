"""Lets the graph's run reuse the matmuls of the module's, so that weights are read once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.model import Model
from offramp._compiler.importer.state.contents import is_dense
from offramp._runtime.tensors import to_array
from offramp._torch_internals.importing import storage_of

# The op that export records for each function.
_OPS: dict[Any, Any] = {
    torch.nn.functional.linear: aten.linear.default,
    torch.addmm: aten.addmm.default,
}
_MIN_WEIGHT_BYTES = 1 << 20
# A call is kept only if its weight is this much larger than the rest, which bounds the memory.
_MIN_RATIO = 8


def large_weights(model: Model) -> set[int]:
    """The addresses of the weights whose matmuls are worth sharing."""
    if any(node.bodies for node in model.graph.nodes):
        return set()  # Eager control flow runs through Dynamo, which would trace the mode.
    arrays = (value.data for value in model.weights.values())
    return {array.ctypes.data for array in arrays if array.nbytes >= _MIN_WEIGHT_BYTES}


class SharedMatmuls(TorchFunctionMode):
    """Records matmuls with these weights. After `recording`, an identical call is not run again."""

    def __init__(self, weights: set[int]) -> None:
        self.recording = True
        self._weights = set(weights)
        self._results: dict[Hashable, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = _OPS.get(func, func)
        shareable = op in _OPS.values() and (not kwargs or _is_unscaled(kwargs))
        key = self._key(op, args) if shareable else None
        if not self.recording and key in self._results:
            return self._results.pop(key)
        result = func(*args, **kwargs or {})
        if key and self.recording and result.nbytes * _MIN_RATIO <= max(map(_nbytes, args)):
            self._results[key] = result.clone()
        elif self.recording and not key and isinstance(result, torch.Tensor | None):
            # This call may have written to a weight, or made a view through which another will.
            touched: list[Any] = [*args[:1], (kwargs or {}).get("out")]
            self._weights -= {x.data_ptr() for x in touched if _is_plain(x)}
        return result

    def _key(self, op: Any, args: Any) -> Hashable:
        """Equal for calls with the same weight and equal other operands. None if not shared."""
        tensors = [x for x in args if x is not None]
        if not all(map(_is_plain, tensors)) or torch.is_autocast_enabled("cpu"):
            return None
        weight = max(tensors, key=_nbytes)
        others = [x for x in tensors if x is not weight]
        small = sum(map(_nbytes, others)) * _MIN_RATIO <= weight.nbytes
        if not small or weight.data_ptr() not in self._weights:
            return None
        types = [(x is weight, x.dtype, x.shape) for x in tensors]
        data = [to_array(x).tobytes() for x in others]
        return op, weight.data_ptr(), weight.stride(), *types, *data


def _is_unscaled(kwargs: dict[str, Any]) -> bool:
    """The graph passes `addmm` its default scales, which the module leaves out."""
    return all(name in ("alpha", "beta") and value == 1 for name, value in kwargs.items())


def _nbytes(x: torch.Tensor | None) -> int:
    return 0 if x is None else x.nbytes


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and is_dense(x) and bool(storage_of(x))
