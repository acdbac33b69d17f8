"""Runs a compiled model on the NPU, through the ENN runtime."""

import contextlib
import ctypes
from collections.abc import Sequence
from ctypes import byref, c_uint64

import numpy as np

from offramp.sdk import Array, EngineError, Value
from offramp_enn.binding import Buffer, Buffers, Counts, Library


class Model:
    """A compiled model that is open on the NPU, with its buffers."""

    def __init__(self, compiled: bytes, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._library = library = Library()
        # The runtime may read the model in place for as long as it is open.
        self._compiled = ctypes.create_string_buffer(compiled, len(compiled))
        self._id, buffers, counts = c_uint64(), Buffers(), Counts()
        with contextlib.ExitStack() as owned:
            owned.enter_context(library.initialized())
            library.call("EnnOpenModelFromMemory", self._compiled, len(compiled), byref(self._id))
            owned.callback(library.functions["EnnCloseModel"], self._id)
            library.call(
                "EnnAllocateAllBuffersWithSessionId",
                self._id,
                byref(buffers),
                byref(counts),
                0,
                True,
            )
            total = counts.inputs + counts.outputs
            owned.callback(library.functions["EnnReleaseBuffers"], buffers, total)
            if (counts.inputs, counts.outputs) != (len(inputs), len(outputs)):
                raise EngineError(
                    f"the compiled ENN model has {counts.inputs} inputs and {counts.outputs} "
                    f"outputs, and its partition {len(inputs)} and {len(outputs)}"
                )
            arrays = [_mapped(buffers[i][0], value) for i, value in enumerate([*inputs, *outputs])]
            self._inputs, self._outputs = arrays[: len(inputs)], arrays[len(inputs) :]
            self._owned = owned.pop_all()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            np.copyto(buffer, array)
        self._library.call("EnnExecuteModel", self._id)
        return [buffer.copy() for buffer in self._outputs]

    def close(self) -> None:
        self._inputs = self._outputs = []
        self._owned.close()


def _mapped(buffer: Buffer, value: Value) -> Array:
    """The start of one of the runtime's buffers, as an array of `value`'s type."""
    needed = int(value.numel) * np.dtype(value.dtype).itemsize
    if not buffer.address or buffer.size < needed:
        raise EngineError(
            f"the ENN runtime has {buffer.size} bytes for a {value}, which takes {needed}"
        )
    memory = memoryview((ctypes.c_char * needed).from_address(buffer.address))
    return np.frombuffer(memory, value.dtype).reshape(value.fixed_shape)
