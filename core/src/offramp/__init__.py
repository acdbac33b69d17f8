"""Split a PyTorch model between a vendor's engine and PyTorch, save it in one file, and run it.

Start with `lower` and `load`. The classes here, but for the errors, are what the functions return:
they are for annotations and `isinstance`, and their constructors are not public.
"""

import importlib
from typing import TYPE_CHECKING

from offramp._errors import EngineError, FormatError, InputError, OfframpError, PluginError

if TYPE_CHECKING:
    from offramp._api import lower, partition
    from offramp._integrations.executorch.api import to_pte
    from offramp._ir.summary import Crossing, Partition, PlanNode, QuantizationReport, Refusal
    from offramp._plugin.discovery import BackendInfo, ConfiguredBackend, backend, backends
    from offramp._program import Plan, Program, load
    from offramp._tools.check.compare import check
    from offramp._tools.check.report import CheckReport, LayerDeviation
    from offramp._tools.report.profile import OperatorTime, PartitionTime, Profile

__all__ = [
    "BackendInfo",
    "CheckReport",
    "ConfiguredBackend",
    "Crossing",
    "EngineError",
    "FormatError",
    "InputError",
    "LayerDeviation",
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
    "backend",
    "backends",
    "check",
    "load",
    "lower",
    "partition",
    "to_pte",
]

# Each name is imported on first use, so that loading and running a file needs no torch.
_HOMES = {
    "_api": ("lower", "partition"),
    "_tools.check.compare": ("check",),
    "_tools.check.report": ("CheckReport", "LayerDeviation"),
    "_ir.summary": ("Crossing", "Partition", "PlanNode", "QuantizationReport", "Refusal"),
    "_plugin.discovery": ("BackendInfo", "ConfiguredBackend", "backend", "backends"),
    "_integrations.executorch.api": ("to_pte",),
    "_tools.report.profile": ("OperatorTime", "PartitionTime", "Profile"),
    "_program": ("Plan", "Program", "load"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"offramp.{home}"), name)
        raise AttributeError(f"module 'offramp' has no attribute {name!r}")
