"""The name of the processor that the times are from."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path


def cpu_name() -> str:
    """`platform.processor` is empty or only the architecture on Linux and macOS."""
    name = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.check_output(command, text=True)
        elif found := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return " ".join(name.split()) or platform.processor() or platform.machine()
