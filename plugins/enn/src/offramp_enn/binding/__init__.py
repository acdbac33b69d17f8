"""Loads the ENN runtime's library, which only an Exynos phone has."""

import contextlib
import ctypes
import os
import threading
from collections import Counter
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

from offramp.sdk import EngineError

LIBRARY_VARIABLE = "OFFRAMP_ENN_LIBRARY"
_LIBRARY = "libenn_public_api_cpp.so"


class Buffer(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("size", c_uint32), ("offset", c_uint32))


class Counts(ctypes.Structure):
    _fields_ = (("inputs", c_uint32), ("outputs", c_uint32))


Buffers = POINTER(POINTER(Buffer))

_ARGUMENTS: dict[str, list[Any]] = {
    "EnnInitialize": [],
    "EnnOpenModelFromMemory": [c_char_p, c_uint32, POINTER(c_uint64)],
    "EnnAllocateAllBuffersWithSessionId": [
        c_uint64,
        POINTER(Buffers),
        POINTER(Counts),
        c_int32,
        c_bool,
    ],
    "EnnExecuteModel": [c_uint64],
    "EnnReleaseBuffers": [Buffers, c_int32],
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


class Library:
    """The functions of the ENN runtime."""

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
                # A forked child that drops its parent's model must not end the parent's session.
                if not _open_models[key] and key[1] == os.getpid():
                    self.functions["EnnDeinitialize"]()


def missing() -> str:
    """Why the NPU cannot run here, or "" if it can."""
    try:
        Library()
    except EngineError as error:
        return str(error)
    return ""
