"""The built-in `host` backend: look-ups, masks, casts and integer arithmetic, in NumPy.

It is an ordinary plugin. It lets a language model run without torch, and leaves the heavy layers
to a vendor or to PyTorch.
"""

from offramp._ir.dtypes import NUMPY_DTYPES
from offramp.sdk import Backend, NodeVisitor, RuntimeAdapter, hookimpl, visitors_in


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "host",
        description="Look-ups, masks, casts and integer arithmetic, in NumPy",
        tolerance=1e-5,
        dtypes=NUMPY_DTYPES | {"bfloat16", "py_bool", "py_int"},
        dynamic_shapes=True,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    modules = "bfloat16", "visitors", "quantized"
    return [visitor for name in modules for visitor in visitors_in(f"{__name__}.{name}")]


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp._backends.host.runtime import HostRuntime

    return HostRuntime
