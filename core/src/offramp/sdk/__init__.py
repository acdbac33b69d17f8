"""All that a plugin imports. `docs/sdk.md` is the guide."""

from offramp._errors import EngineError, FormatError, InputError, OfframpError, Refused
from offramp._ir.dims import Dim, Sym, evaluate
from offramp._ir.executable import Compiled
from offramp._ir.quantization import Quantization, pack_int4, unpack_int4
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Array, Value
from offramp._ir.weights import Weights
from offramp._plugin.backend import Availability, Backend, Scheme
from offramp._plugin.builder import Builder
from offramp._plugin.child import ChildProcess
from offramp._plugin.delegate import Delegate, OpTime, RunSettings, RuntimeAdapter, Serializer
from offramp._plugin.hookspecs import hookimpl
from offramp._plugin.visitor import NodeVisitor, register_node_visitor, visitors_in
from offramp.sdk import ops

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
    "evaluate",
    "hookimpl",
    "ops",
    "pack_int4",
    "register_node_visitor",
    "unpack_int4",
    "visitors_in",
]
