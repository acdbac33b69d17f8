"""Turns values and operations into QNN's structs."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_uint32, c_void_p
from typing import Any

import numpy as np

from offramp.sdk import Array, EngineError, Op, Quantization
from offramp_qnn.binding import abi

# Integer parameters are unsigned, but for these.
_SIGNED = {("Gather", "axis"), ("StridedSlice", "ranges")}
_PARAM_DTYPES = {"b": "bool", "f": "float32", "i": "uint32"}
_LARGEST_TENSOR = 2**32 - 1


class Structs:
    """Makes structs, and keeps what they point at alive for as long as it lives itself."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def tensor(
        self,
        name: str,
        kind: abi.Kind,
        dtype: str,
        shape: Sequence[int],
        how: Quantization | None = None,
        data: Array | None = None,
    ) -> abi.Tensor:
        """`data` must be contiguous."""
        dims = (c_uint32 * len(shape))(*shape)
        tensor = abi.Tensor(
            version=1,
            name=name.encode(),
            kind=kind,
            dtype=(abi.QUANTIZED_DTYPES if how else abi.DTYPES)[dtype],
            quantization=_encode(how),
            rank=len(dims),
            dims=addressof(dims),
        )
        if data is not None:
            if data.nbytes > _LARGEST_TENSOR:
                raise EngineError(f"a tensor of {data.nbytes} bytes is past QNN's limit of 4 GiB")
            tensor.data, tensor.size = data.ctypes.data, data.nbytes
        self._kept += (tensor, dims, data)
        return tensor

    def op(
        self,
        name: str,
        op: Op,
        inputs: Sequence[abi.Tensor],
        outputs: Sequence[abi.Tensor],
        register: Callable[[abi.Tensor], abi.Tensor] = lambda tensor: tensor,
    ) -> abi.OpConfig:
        """`register` adds a tensor-valued parameter to the graph, if there is one.

        Attributes whose names start with an underscore are the plugin's own, not QNN's.
        """
        params = [
            self._param(name, op.type, key, item, register)
            for key, item in op.attributes.items()
            if not key.startswith("_")
        ]
        return abi.OpConfig(
            1,
            name.encode(),
            abi.OP_PACKAGE,
            op.type.encode(),
            len(params),
            (abi.Param * len(params))(*params),
            len(inputs),
            (abi.Tensor * len(inputs))(*inputs),
            len(outputs),
            (abi.Tensor * len(outputs))(*outputs),
        )

    def _param(
        self, node: str, type: str, key: str, item: Any, register: Callable[..., abi.Tensor]
    ) -> abi.Param:
        dtype = "int32" if (type, key) in _SIGNED else _PARAM_DTYPES[np.asarray(item).dtype.kind]
        param = abi.Param(is_tensor=isinstance(item, tuple), name=key.encode())
        if param.is_tensor:
            data = np.array(item, dtype)
            tensor = self.tensor(f"{node}_{key}", abi.Kind.CONSTANT, dtype, data.shape, data=data)
            param.value.tensor = register(tensor)
        else:
            param.value.scalar.dtype = abi.DTYPES[dtype]
            setattr(param.value.scalar.value, dtype, item)
        return param

    def configuration(self, *options: Sequence[int]) -> Any:
        """A list of configurations. Each is an HTP struct that starts with these 32-bit words."""
        customs = [(c_uint32 * 16)(*words) for words in options]
        entries = [abi.Config(0, addressof(custom)) for custom in customs]
        self._kept += (customs, entries)
        return (c_void_p * (len(entries) + 1))(*map(addressof, entries), None)


def _encode(how: Quantization | None) -> abi.Quantization:
    """`how` is per tensor, or per channel on one axis."""
    if how is None:
        return abi.Quantization(abi.UNDEFINED, abi.UNDEFINED)
    scales, zeros = np.broadcast_arrays(how.scale, how.zero_point)
    entries = [abi.ScaleOffset(s, -zero) for s, zero in zip(scales.flat, zeros.flat, strict=True)]
    if how.is_per_tensor:
        return abi.Quantization(1, False, abi.Encoding(per_tensor=entries[0]))
    table = (abi.ScaleOffset * len(entries))(*entries)
    per_axis = abi.PerAxis(scales.shape.index(len(entries)), len(entries), table)
    return abi.Quantization(1, True, abi.Encoding(per_axis=per_axis))
