"""Offramp and its peers, side by side. Run `python -m benchmarks --help`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A benchmark sends nothing anywhere.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# ExecuTorch looks for its flatc on the PATH.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
sys.path.append(str(ROOT / "tests"))
