"""Finds Qualcomm's HTP library and the NPU, and tells what they can do here."""

import contextlib
import importlib.util
import os
import platform
import sys
from pathlib import Path

from offramp.sdk import Availability, OfframpError
from offramp_qnn.socs import soc_name

_LIBRARY = "libQnnHtp.so"
_DEVICES, _SYSTEM = Path("/dev"), Path("/sys")
# FastRPC's device files, in mainline kernels and in Qualcomm's own.
_NPU_DEVICES = ("fastrpc-cdsp*", "adsprpc-smd*")

# The libraries that have failed in this process.
failed: set[Path] = set()


class MachineError(OfframpError):
    """Qualcomm's library does not work here. Unlike an `EngineError`, it refuses no node."""


def library() -> Path:
    """The library in `QNN_SDK_ROOT` if that is set, else the one in Qualcomm's wheel."""
    if sys.platform != "linux":
        raise OfframpError(
            "offramp-qnn compiles and runs only on Linux. Qualcomm has libraries for Windows and "
            "Android too, but the plugin cannot load those. Lower the model on x86-64 Linux, such "
            "as a container or WSL, and ship a .pte file or the files of export_native"
        )
    if root := os.environ.get("QNN_SDK_ROOT"):
        pattern = f"lib/{platform.machine()}-*/{_LIBRARY}"
        for path in sorted(Path(root).glob(pattern)):
            if "android" not in path.parent.name:
                return path.absolute()
        raise OfframpError(
            f"QNN_SDK_ROOT is {root}, which has no {pattern}. Point it at an unpacked Qualcomm AI "
            "Runtime SDK, or unset it to use the library of offramp-qnn[sdk]"
        )
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    if wheel and wheel.origin and (path := Path(wheel.origin).with_name(_LIBRARY)).exists():
        return path
    raise OfframpError(
        "Qualcomm's QNN library is not installed. Install the extra offramp-qnn[sdk] "
        "(`pip install onnxruntime-qnn==2.7.0`, under Qualcomm's licence), or set QNN_SDK_ROOT"
    )


def skeleton_folders(library: Path) -> list[Path]:
    """Where the libraries that run on the NPU are: beside the wheel's, or in an SDK's folders."""
    folders = library.parent, *sorted(library.parent.parent.glob("hexagon-v*/unsigned"))
    return [folder for folder in folders if any(folder.glob("libQnnHtpV*Skel.so"))]


def emulates() -> bool:
    """Whether the library here is the emulator. Any other build works only with an NPU."""
    return platform.machine() == "x86_64"


def _npu_devices() -> list[Path]:
    return sorted(path for pattern in _NPU_DEVICES for path in _DEVICES.glob(pattern))


def _dma_heap_problem() -> str:
    heap = _DEVICES / "dma_heap/system"
    if not heap.exists():
        return "not found"
    return "" if os.access(heap, os.R_OK) else "no permission"


def dma_heap_advice() -> str:
    """For an error's message. It is no error itself, since some kernels have another allocator."""
    if emulates() or not (problem := _dma_heap_problem()):
        return ""
    return (
        f". FastRPC allocates its buffers from {_DEVICES / 'dma_heap/system'} ({problem}): enable "
        "it in the kernel, pass it into any container, and give this user access"
    )


def usable_library() -> Path:
    """`library()`, unless it is known without loading it that it cannot start here."""
    path = library()
    if emulates():
        return path
    if not (devices := _npu_devices()):
        raise OfframpError(
            f"there is no Snapdragon NPU here ({_DEVICES / 'fastrpc-cdsp'} is missing), and "
            "without one Qualcomm's library for Arm neither runs nor compiles. On a Snapdragon, "
            "load the fastrpc driver and the NPU's firmware, and pass the device into any "
            "container. Otherwise lower the model on x86-64 Linux"
        )
    if not any(os.access(device, os.R_OK) for device in devices):
        raise OfframpError(
            f"this user has no permission to open the NPU's device {devices[0]}. Join the group "
            "that owns it, or add a udev rule that grants access"
        )
    return path


def availability() -> Availability:
    """The emulator is tried only once it has failed, since that would slow every lowering."""
    try:
        path = usable_library()
        if not emulates() or path in failed:
            from offramp_qnn.machine import start

            start(path, not emulates())
    except OfframpError as error:
        return Availability(native=False, compiles=False, reason=str(error))
    if emulates():
        reason = "no Snapdragon NPU here; Qualcomm's emulator runs with simulate=True"
        return Availability(native=False, stand_in="emulator", reason=reason)
    return Availability()


def local_soc() -> str | None:
    """This machine's chip as Qualcomm's library identifies it, if there is an NPU that works."""
    if not emulates():
        from offramp_qnn.machine import start

        with contextlib.suppress(OfframpError):
            return soc_name(start(usable_library(), True)[1].number)
    return None


def driver_facts() -> dict[str, str]:
    """What the kernel says of the chip and of FastRPC, whose version is usually the kernel's."""

    def read(name: str) -> str:
        try:
            return (_SYSTEM / name).read_text(errors="replace").strip()
        except OSError:
            return ""

    devices = [d.name + " (no permission)" * (not os.access(d, os.R_OK)) for d in _npu_devices()]
    version = read("module/fastrpc/version") or f"of Linux {platform.release()}"
    return {
        "Kernel's name for the chip": read("devices/soc0/machine") or "not found",
        "FastRPC driver": f"{version}: {', '.join(devices)}" if devices else "not found",
        "DMA heap": _dma_heap_problem() or "accessible",
    }
