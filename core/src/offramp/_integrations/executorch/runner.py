"""Loads and runs a file in ExecuTorch's runtime. This is for a child process: it may crash."""

import importlib
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from offramp._errors import EngineError

_LOG_PREFIX = re.compile(r"^\[[^]]*\]\s*")


def _runtime() -> Any:
    # `executorch.runtime` wraps this, but takes seconds to import the whole compiler with it.
    runtime = importlib.import_module("executorch.extension.pybindings._C")
    importlib.import_module("executorch.kernels.quantized")
    return runtime


def require_kernels(names: Sequence[str]) -> None:
    """For a file that cannot be loaded here, since a delegate runs only on its device."""
    if missing := sorted(set(names) - set(_runtime()._get_operator_names())):
        raise EngineError(f"its runtime has no kernel for {', '.join(missing)}")


def run(path: str, name: str, inputs: Sequence[Any] | None) -> list[Any]:
    """The outputs of one call from the initial state. With no inputs the method is only loaded."""
    runtime = _runtime()
    # Its exceptions hold only a number. The reason is in its log.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            program = runtime._load_program(path)
            method = program.load_method(name)
            outputs = [] if inputs is None else method(inputs)
            return [item.clone() if isinstance(item, torch.Tensor) else item for item in outputs]
        except RuntimeError as error:
            log.seek(0)
            lines = [_LOG_PREFIX.sub("", line).strip() for line in log if "cpuinfo" not in line]
            raise EngineError("; ".join([*lines[:2], str(error)])) from None
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
