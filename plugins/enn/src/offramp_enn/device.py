"""The binding of the ENN runtime library, which is part of an Exynos phone's system."""

import contextlib
import ctypes
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from offramp.sdk import Array, EngineError, Value

LIBRARY_VARIABLE = "OFFRAMP_ENN_LIBRARY"
_LIBRARY = "libenn_public_api_cpp.so"


class _Buffer(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("size", c_uint32), ("offset", c_uint32))


class _Counts(ctypes.Structure):
    _fields_ = (("inputs", c_uint32), ("outputs", c_uint32))


_Buffers = POINTER(POINTER(_Buffer))

_ARGUMENTS: dict[str, list[Any]] = {
    "EnnInitialize": [],
    "EnnOpenModelFromMemory": [c_char_p, c_uint32, POINTER(c_uint64)],
    "EnnAllocateAllBuffersWithSessionId": [
        c_uint64,
        POINTER(_Buffers),
        POINTER(_Counts),
        c_int32,
        c_bool,
    ],
    "EnnExecuteModel": [c_uint64],
    "EnnReleaseBuffers": [_Buffers, c_int32],
    "EnnCloseModel": [c_uint64],
    "EnnDeinitialize": [],
}
_STATUSES = {
    1: "failed",
    2: "I/O error",
    3: "invalid argument",
    4: "filtered",
    5: "cancelled",
    6: "out of memory",
    7: "wrong size",
    **dict.fromkeys(range(10, 15), "timed out"),
    15: "no ENN service",
    16: "busy",
    255: "not supported",
}

# The library is initialized once per process, for all the models that are open in it.
_open_models: Counter[tuple[str, int]] = Counter()
_lock = threading.RLock()


class _Library:
    def __init__(self) -> None:
        self._path = os.environ.get(LIBRARY_VARIABLE) or _LIBRARY
        try:
            library = ctypes.CDLL(self._path)
            self.functions = {name: library[name] for name in _ARGUMENTS}
        except (OSError, AttributeError) as error:
            if self._path != _LIBRARY:
                raise EngineError(f"{LIBRARY_VARIABLE} is not the ENN runtime ({error})") from None
            raise EngineError(f"running needs an Exynos phone with {_LIBRARY}") from None
        for name, function in self.functions.items():
            function.argtypes = _ARGUMENTS[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            meaning = _STATUSES.get(status, "unknown")
            raise EngineError(f"the ENN runtime's {name} returned status {status} ({meaning})")

    @contextlib.contextmanager
    def initialized(self) -> Iterator[None]:
        key = (self._path, os.getpid())
        with _lock:
            if not _open_models[key]:
                self.call("EnnInitialize")
            _open_models[key] += 1
        try:
            yield
        finally:
            with _lock:
                _open_models[key] -= 1
                # A forked child that drops its parent's model must leave the parent's session be.
                if not _open_models[key] and key[1] == os.getpid():
                    self.functions["EnnDeinitialize"]()


def missing() -> str:
    """Why the NPU cannot run here, or "" if it can."""
    try:
        _Library()
    except EngineError as error:
        return str(error)
    return ""


class Model:
    """A compiled model that is open on the NPU, with its buffers."""

    def __init__(self, compiled: bytes, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._library = library = _Library()
        # The runtime may read the model in place for as long as it is open.
        self._compiled = ctypes.create_string_buffer(compiled, len(compiled))
        self._id, buffers, counts = c_uint64(), _Buffers(), _Counts()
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


def _mapped(buffer: _Buffer, value: Value) -> Array:
    """The start of one of the runtime's buffers, as an array of `value`'s type."""
    needed = int(value.numel) * np.dtype(value.dtype).itemsize
    if not buffer.address or buffer.size < needed:
        raise EngineError(
            f"the ENN runtime has {buffer.size} bytes for a {value}, which takes {needed}"
        )
    memory = memoryview((ctypes.c_char * needed).from_address(buffer.address))
    return np.frombuffer(memory, value.dtype).reshape(tuple(map(int, value.shape)))
