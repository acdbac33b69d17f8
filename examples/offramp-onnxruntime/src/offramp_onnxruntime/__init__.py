"""ONNX Runtime as a backend of Offramp.

Offramp imports this module just to list backends, so each hook imports what it needs.
"""

from pathlib import Path

from offramp.sdk import (
    Backend,
    Delegate,
    NodeVisitor,
    RuntimeAdapter,
    Serializer,
    hookimpl,
    visitors_in,
)


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "onnxruntime",
        description="ONNX Runtime, on CPUs",
        dtypes=("float32", "int32", "int64", "bool"),
        dynamic_shapes=True,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in(f"{__name__}.visitors")


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from .payload import OnnxSerializer

    return OnnxSerializer


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from .runtime import OnnxRuntime

    return OnnxRuntime


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from .payload import export

    return [export(delegate, stem)]
