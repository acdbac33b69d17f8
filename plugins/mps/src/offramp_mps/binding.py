"""Apple's frameworks, through PyObjC. The simulator offers the same five modules."""

import contextlib
import functools
import importlib
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any

from offramp.sdk import Availability, EngineError
from offramp_mps.vocabulary import DATA_TYPES

OLDEST_MACOS = 14
# In this order: importing Metal registers how PyObjC passes the `void *` of a buffer.
_MODULES = (
    "objc",
    "Foundation",
    "Metal",
    "MetalPerformanceShaders",
    "MetalPerformanceShadersGraph",
)


@dataclass(frozen=True)
class Frameworks:
    """PyObjC's modules. A method's name is its selector, with `_` for each colon."""

    objc: Any
    foundation: Any
    metal: Any
    shaders: Any
    graph: Any

    def data_type(self, dtype: str) -> int:
        constant: int = getattr(self.shaders, f"MPSDataType{DATA_TYPES[dtype]}")
        return constant

    def device(self) -> Any:
        """The GPU. A process without a window server, as over ssh, has no default one."""
        device = self.metal.MTLCreateSystemDefaultDevice()
        if device is None:
            device = next(iter(self.metal.MTLCopyAllDevices() or ()), None)
        if device is None:
            raise EngineError("Metal finds no GPU on this Mac")
        return device


@functools.cache
def _load() -> tuple[Frameworks, int]:
    """The real frameworks, and the process that loaded them."""
    needs = f"MPSGraph needs a Mac with macOS {OLDEST_MACOS} or later"
    if not platform.mac_ver()[0]:
        raise EngineError(f"{needs}, and this is {sys.platform}")
    release = platform.mac_ver()[0]
    if int(release.partition(".")[0]) < OLDEST_MACOS:
        raise EngineError(f"{needs}, and this is macOS {release}")
    try:
        loaded = Frameworks(*map(importlib.import_module, _MODULES))
    except ImportError as error:
        raise EngineError(f"PyObjC does not load ({error}); reinstall offramp-mps") from error
    loaded.device()
    return loaded, os.getpid()


def native() -> Frameworks:
    """The real frameworks. Raises `EngineError` where they cannot run."""
    loaded, process = _load()
    if process != os.getpid():
        raise EngineError("Metal does not survive a fork: start workers with the 'spawn' method")
    return loaded


def availability() -> Availability:
    try:
        _load()
    except EngineError as error:
        return Availability(native=False, stand_in="simulator", reason=str(error))
    return Availability(stand_in="simulator")


def describe_machine() -> dict[str, str]:
    """The release of macOS, which MPSGraph is part of, and the GPU, whose name is the chip's."""
    found = {"macOS": platform.mac_ver()[0] or "not found", "GPU": "not found"}
    with contextlib.suppress(EngineError):
        device = native().device()
        found["GPU"] = str(device.name())
        found["Largest Metal buffer"] = f"{device.maxBufferLength() / 2**30:.1f} GiB"
    return found
