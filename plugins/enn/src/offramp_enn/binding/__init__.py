"""Loads the ENN runtime's library, which only an Exynos phone has."""

import contextlib
import ctypes
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

from offramp.sdk import EngineError, OfframpError

LIBRARY_VARIABLE = "OFFRAMP_ENN_LIBRARY"
IS_ANDROID = hasattr(sys, "getandroidapilevel")
_LIBRARY = "libenn_public_api_cpp.so"
_ANDROID_ADVICE = (
    f'On an Exynos phone, an app needs <uses-native-library android:name="{_LIBRARY}" '
    'android:required="false"/> in its manifest. A shell needs copies of these files of '
    f"/vendor/lib64 in a folder on LD_LIBRARY_PATH: {_LIBRARY}, libenn_user.samsung_slsi.so, "
    "libenn_common_utils.so and vendor.samsung_slsi.hardware.enn_aidl-V1-ndk.so"
)
_FRAMEWORK_VERSION = 110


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
# The process that first used binder, Android's IPC, through which the runtime reaches the NPU.
_binder_process: int | None = None


class Library:
    """The functions of the ENN runtime."""

    def __init__(self) -> None:
        self._path = os.environ.get(LIBRARY_VARIABLE) or _LIBRARY
        try:
            self._library = ctypes.CDLL(self._path)
            self.functions = {name: self._library[name] for name in _ARGUMENTS}
        except (OSError, AttributeError) as error:
            if self._path == _LIBRARY:
                reason = f"running needs an Exynos phone's ENN runtime ({error})"
            else:
                reason = f"cannot load the ENN runtime that {LIBRARY_VARIABLE} names ({error})"
            raise EngineError(f"{reason}. {_ANDROID_ADVICE}" if IS_ANDROID else reason) from None
        for name, function in self.functions.items():
            function.argtypes = _ARGUMENTS[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            meaning = _STATUSES.get(status, "unknown")
            raise EngineError(f"the ENN runtime's {name} returned status {status} ({meaning})")

    def version(self) -> str:
        """The runtime's version, in its own words."""
        text = ctypes.create_string_buffer(256)
        self.functions["EnnGetMetaInfo"] = self._library["EnnGetMetaInfo"]
        with self.initialized():
            self.call("EnnGetMetaInfo", _FRAMEWORK_VERSION, c_uint64(0), text)
        return text.value.decode(errors="replace")

    def _initialize(self) -> None:
        """Raises no `EngineError`, which `verify` would blame on the model's nodes."""
        global _binder_process
        # The runtime links to libbinder_ndk.so. The NPU's service calls back on a binder thread,
        # which an app has and a shell's process lacks. Starting the pool again does nothing,
        # whereas setting its size would abort an app.
        if start := getattr(self._library, "ABinderProcess_startThreadPool", None):
            if _binder_process not in (None, os.getpid()):
                raise OfframpError(
                    "the ENN runtime cannot run in a fork of a process that has used it, since "
                    "Android's binder would abort: start processes with multiprocessing's 'spawn'"
                )
            _binder_process = os.getpid()
            start()
        try:
            self.call("EnnInitialize")
        except EngineError as error:
            raise OfframpError(f"{error}; `logcat -d | grep -i enn` shows why") from None

    @contextlib.contextmanager
    def initialized(self) -> Iterator[None]:
        key = (self._path, os.getpid())
        with _lock:
            if not _open_models[key]:
                self._initialize()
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
