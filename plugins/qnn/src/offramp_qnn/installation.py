"""Finds Qualcomm's HTP library, and tells what it can do here, without loading it."""

import importlib.util
import os
import platform
import sys
from pathlib import Path

from offramp.sdk import Availability, OfframpError

_LIBRARY = "libQnnHtp.so"
_NPU_DEVICES = ("/dev/fastrpc-cdsp", "/dev/adsprpc-smd")
_SOC_NAME = Path("/sys/devices/soc0/machine")


def library() -> Path:
    """The library in `QNN_SDK_ROOT` if that is set, else the one in Qualcomm's wheel."""
    if sys.platform != "linux":
        raise OfframpError("compiling and running for QNN need Linux, as Qualcomm's library does")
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


def availability() -> Availability:
    try:
        library()
    except OfframpError as error:
        return Availability(native=False, compiles=False, reason=str(error))
    if platform.machine() == "x86_64":
        reason = "no Snapdragon NPU here; Qualcomm's emulator runs with simulate=True"
        return Availability(native=False, stand_in="emulator", reason=reason)
    if any(map(os.path.exists, _NPU_DEVICES)):
        return Availability()
    reason = "no Snapdragon NPU here, and Qualcomm's emulator needs x86-64"
    return Availability(native=False, reason=reason)


def host_soc() -> str:
    """The kernel's name for this machine's chip, or "" if it gives none."""
    try:
        return _SOC_NAME.read_text().strip()
    except OSError:
        return ""
