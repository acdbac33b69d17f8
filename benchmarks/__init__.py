"""Offramp and its peers, side by side. Run `python -m benchmarks --help`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A benchmark sends nothing anywhere.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The peers got their bytecode when they were installed. An editable install needs to write its own.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# ExecuTorch looks for its flatc on the PATH.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
