"""What this machine has. Listing backends runs this, so it does not import OpenVINO."""

import contextlib
import importlib.util
import os
import platform

from offramp.sdk import Availability
from offramp_openvino.options import OpenVinoRunOptions


def availability(options: OpenVinoRunOptions) -> Availability:
    if importlib.util.find_spec("openvino") is None:
        return Availability(native=False, reason="OpenVINO is missing: pip install openvino")
    if options.device != "CPU":
        from offramp_openvino.binding import core

        found = core().available_devices
        if not any(options.device in (name, name.partition(".")[0]) for name in found):
            reason = f"OpenVINO finds no device {options.device}, only {', '.join(found)}"
            return Availability(native=False, reason=reason)
    return Availability()


def safe_weight_bits() -> int:
    """8 if this CPU is known to sum int8 products in 32 bits, and otherwise 7."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return 8
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE"):
        return 7
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return 8 if "_vnni" in next((n for n in lines if n.startswith("flags")), "") else 7
    return 7
