"""The processor's name, for tuning results and hardware reports. Imports no torch."""

import platform
import re
import subprocess
import sys
from pathlib import Path


def cpu_name() -> str:
    """`platform.processor` is empty or only the architecture on Linux and macOS."""
    if sys.platform == "darwin":
        name = sysctl("machdep.cpu.brand_string")
    else:
        # Arm's kernels give part numbers instead of a name.
        info = read_or_empty("/proc/cpuinfo")
        names = re.findall(r"^(?:model name|Hardware)\s*: (.+)", info, re.MULTILINE)
        parts = [f"part {n}" for n in re.findall(r"^CPU part\s*: (.+)", info, re.MULTILINE)]
        name = ", ".join(dict.fromkeys([*names, *parts]))
    return " ".join(name.split()) or platform.processor() or platform.machine()


def sysctl(name: str) -> str:
    return output_or_empty("/usr/sbin/sysctl", "-n", name)


def output_or_empty(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def read_or_empty(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""
