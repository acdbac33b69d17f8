"""All that a plugin imports.

`hookspecs` has the functions that a plugin implements, `ops` the views that its visitors receive,
and `kernels` NumPy kernels for a simulator.
"""

import importlib
from typing import TYPE_CHECKING

from offramp._errors import EngineError, FormatError, InputError, OfframpError, Refused
from offramp._ir.dims import Dim, Sym, broadcast_shapes, evaluate
from offramp._ir.executable import Compiled
from offramp._ir.quantization import Quantization, pack_int4
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Array, Value
from offramp._ir.weights import Weights
from offramp._plugin.backend import Availability, Backend, Scheme
from offramp._plugin.delegate import Delegate, OpTime, RunSettings, RuntimeAdapter, Serializer
from offramp._plugin.hookspecs import hookimpl
from offramp._plugin.pte import PteDelegate, PteWriter
from offramp._plugin.visitor import NodeVisitor, register_node_visitor, visitors_in

# Running a saved program needs none of these, so each is imported on first use.
if TYPE_CHECKING:
    from offramp._plugin.builder import Builder
    from offramp._plugin.child import ChildProcess
    from offramp.sdk import hookspecs, kernels, ops
else:

    def __getattr__(name: str) -> object:
        if name in ("hookspecs", "kernels", "ops"):
            return importlib.import_module(f"offramp.sdk.{name}")
        home = {"Builder": "builder", "ChildProcess": "child"}.get(name)
        if home is None:
            raise AttributeError(f"module 'offramp.sdk' has no attribute {name!r}")
        return getattr(importlib.import_module(f"offramp._plugin.{home}"), name)


__all__ = [
    "Array",
    "Availability",
    "Backend",
    "Builder",
    "ChildProcess",
    "Compiled",
    "Delegate",
    "Dim",
    "EngineError",
    "FormatError",
    "InputError",
    "NodeVisitor",
    "OfframpError",
    "Op",
    "OpTime",
    "PteDelegate",
    "PteWriter",
    "Quantization",
    "Refused",
    "RunSettings",
    "RuntimeAdapter",
    "Scheme",
    "Serializer",
    "Subgraph",
    "Sym",
    "Value",
    "Weights",
    "broadcast_shapes",
    "evaluate",
    "hookimpl",
    "hookspecs",
    "kernels",
    "ops",
    "pack_int4",
    "register_node_visitor",
    "visitors_in",
]


def __dir__() -> list[str]:
    return __all__
