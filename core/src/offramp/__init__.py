"""Split a PyTorch model between a vendor's engine and PyTorch, save it in one file, and run it."""

import importlib
from typing import TYPE_CHECKING

from offramp._errors import OfframpError

if TYPE_CHECKING:
    from offramp._api import lower, partition
    from offramp._check.compare import check
    from offramp._plugin.discovery import backend, backends
    from offramp._pte.api import to_pte
    from offramp._report.plan import Plan
    from offramp._runtime.program import Program, load

__all__ = [
    "OfframpError",
    "Plan",
    "Program",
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
    "Plan": "_report.plan",
    "Program": "_runtime.program",
    "backend": "_plugin.discovery",
    "backends": "_plugin.discovery",
    "check": "_check.compare",
    "load": "_runtime.program",
    "lower": "_api",
    "partition": "_api",
    "to_pte": "_pte.api",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'offramp' has no attribute {name!r}")
        return getattr(importlib.import_module(f"offramp.{_HOMES[name]}"), name)
