"""Split a PyTorch model between a vendor's engine and PyTorch, save it in one file, and run it.

Start with `lower` and `load`. `lower`, `partition`, `tune`, `check` and `to_pte` need the extra
`torch`. Apart from `Example` and the errors, the classes here are return types: use them for
annotations and `isinstance`. Their constructors are not public.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from offramp import _extras
from offramp._errors import EngineError, FormatError, InputError, OfframpError, PluginError

if TYPE_CHECKING:
    from offramp._api import lower, partition
    from offramp._example import Example
    from offramp._integrations.executorch.api import to_pte
    from offramp._ir.summary import (
        Candidate,
        Crossing,
        Partition,
        PlanNode,
        QuantizationReport,
        Refusal,
        TuningReport,
    )
    from offramp._plugin.discovery import BackendInfo, ConfiguredBackend, backend, backends
    from offramp._program import Method, Plan, Program, TensorSpec, load
    from offramp._tools.check.compare import check
    from offramp._tools.check.report import CheckReport, LayerDeviation
    from offramp._tools.report.profile import OperatorTime, PartitionTime, Profile
    from offramp._tools.tune.api import tune

__all__ = [
    "BackendInfo",
    "Candidate",
    "CheckReport",
    "ConfiguredBackend",
    "Crossing",
    "EngineError",
    "Example",
    "FormatError",
    "InputError",
    "LayerDeviation",
    "Method",
    "OfframpError",
    "OperatorTime",
    "Partition",
    "PartitionTime",
    "Plan",
    "PlanNode",
    "PluginError",
    "Profile",
    "Program",
    "QuantizationReport",
    "Refusal",
    "TensorSpec",
    "TuningReport",
    "backend",
    "backends",
    "check",
    "load",
    "lower",
    "partition",
    "to_pte",
    "tune",
]

# Each name is imported on first use, so that loading and running a file needs no torch.
_MODULES = {
    "_api": ("lower", "partition"),
    "_tools.check.compare": ("check",),
    "_tools.check.report": ("CheckReport", "LayerDeviation"),
    "_ir.summary": (
        *("Candidate", "Crossing", "Partition", "PlanNode"),
        *("QuantizationReport", "Refusal", "TuningReport"),
    ),
    "_tools.tune.api": ("tune",),
    "_plugin.discovery": ("BackendInfo", "ConfiguredBackend", "backend", "backends"),
    "_integrations.executorch.api": ("to_pte",),
    "_tools.report.profile": ("OperatorTime", "PartitionTime", "Profile"),
    "_example": ("Example",),
    "_program": ("Method", "Plan", "Program", "TensorSpec", "load"),
}
_NEED_TORCH = "lower", "partition", "tune", "check", "to_pte"


def _without_torch(name: str) -> Callable[..., object]:
    """A function that raises only when called, so that `hasattr`, `help` and `import *` work."""

    def function(*args: object, **kwargs: object) -> object:
        _extras.require_torch(f"offramp.{name}")
        return getattr(importlib.import_module(__name__), name)(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = "Needs PyTorch, which is not installed. Install the extra `torch`."
    return function


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _NEED_TORCH and not _extras.has_torch():
            return _without_torch(name)
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"offramp.{module}"), name)
        raise AttributeError(f"module 'offramp' has no attribute {name!r}")
