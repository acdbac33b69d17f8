"""The public API for plugins.

`hookspecs` has the functions that a plugin implements, `ops` the views that its visitors receive,
and `kernels` NumPy kernels for a simulator.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offramp._errors import EngineError, FormatError, InputError, OfframpError, Refused
    from offramp._format.mapping import release_pages
    from offramp._ir.dims import Dim, Sym, broadcast_shapes, evaluate
    from offramp._ir.dtypes import FLOAT16_MAX
    from offramp._ir.executable import Compiled, Symbol
    from offramp._ir.quantization import Quantization, pack_int4
    from offramp._ir.subgraph import Op, Subgraph
    from offramp._ir.values import Array, Value
    from offramp._ir.views.chain import Chain
    from offramp._ir.weights import Weights
    from offramp._plugin.backend import Availability, Backend, Scheme, Setting
    from offramp._plugin.builder import Builder
    from offramp._plugin.child import ChildProcess
    from offramp._plugin.delegate import (
        Delegate,
        DeviceBuffer,
        OpTime,
        RunSettings,
        RuntimeAdapter,
        Serializer,
    )
    from offramp._plugin.hookspecs import hookimpl
    from offramp._plugin.pte import PteDelegate, PteWriter
    from offramp._plugin.review import Review
    from offramp._plugin.tensor import Tensor
    from offramp._plugin.visitor import NodeVisitor, register_node_visitor, visitors_in
    from offramp.sdk import hookspecs, kernels, ops

__all__ = [
    "FLOAT16_MAX",
    "Array",
    "Availability",
    "Backend",
    "Builder",
    "Chain",
    "ChildProcess",
    "Compiled",
    "Delegate",
    "DeviceBuffer",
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
    "Review",
    "RunSettings",
    "RuntimeAdapter",
    "Scheme",
    "Serializer",
    "Setting",
    "Subgraph",
    "Sym",
    "Symbol",
    "Tensor",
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
    "release_pages",
    "visitors_in",
]

# Each name is imported on first use, so that listing backends does not even need NumPy.
_MODULES = {
    "_errors": ("EngineError", "FormatError", "InputError", "OfframpError", "Refused"),
    "_format.mapping": ("release_pages",),
    "_ir.dims": ("Dim", "Sym", "broadcast_shapes", "evaluate"),
    "_ir.dtypes": ("FLOAT16_MAX",),
    "_ir.executable": ("Compiled", "Symbol"),
    "_ir.quantization": ("Quantization", "pack_int4"),
    "_ir.subgraph": ("Op", "Subgraph"),
    "_ir.values": ("Array", "Value"),
    "_ir.views.chain": ("Chain",),
    "_ir.weights": ("Weights",),
    "_plugin.backend": ("Availability", "Backend", "Scheme", "Setting"),
    "_plugin.builder": ("Builder",),
    "_plugin.child": ("ChildProcess",),
    "_plugin.delegate": (
        "Delegate",
        "DeviceBuffer",
        "OpTime",
        "RunSettings",
        "RuntimeAdapter",
        "Serializer",
    ),
    "_plugin.hookspecs": ("hookimpl",),
    "_plugin.pte": ("PteDelegate", "PteWriter"),
    "_plugin.review": ("Review",),
    "_plugin.tensor": ("Tensor",),
    "_plugin.visitor": ("NodeVisitor", "register_node_visitor", "visitors_in"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("hookspecs", "kernels", "ops"):
            return importlib.import_module(f"offramp.sdk.{name}")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"offramp.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'offramp.sdk' has no attribute {name!r}")
