"""Offramp's backend for Qualcomm's Hexagon NPU (HTP), through QNN.

Its modules are not a public API.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from offramp.sdk import (
    FLOAT16_MAX,
    Backend,
    Delegate,
    NodeVisitor,
    Op,
    PteWriter,
    RuntimeAdapter,
    Scheme,
    Serializer,
    hookimpl,
    visitors_in,
)
from offramp_qnn.installation import availability
from offramp_qnn.options import QnnOptions, QnnRunOptions

if TYPE_CHECKING:
    from offramp.sdk import Compiled


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "qnn",
        description="Qualcomm's Hexagon NPU, in fp16 or on integers",
        options=QnnOptions,
        run_options=QnnRunOptions,
        # Rounding an input of 8 to 16 to fp16 alone moves exp or sin by up to 4e-3.
        tolerance=1e-2,
        max_magnitude=FLOAT16_MAX,
        priority=20,
        dtypes=("float32", "float16", "bool", "int32", "int64"),
        max_rank=5,
        propagates_nan=False,
        schemes={"int8": Scheme(activations="uint8"), "int16": Scheme(activations="uint16")},
        # Qualcomm's validator accepts graphs that then compute wrongly.
        verify=True,
        availability=availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_qnn.visitors")


@hookimpl
def offramp_validate_op(op: Op, options: QnnOptions) -> str | None:
    from offramp_qnn.compiler import validate

    return validate(op, options)


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from offramp_qnn.serializer import QnnSerializer

    return QnnSerializer


@hookimpl
def offramp_compile(delegate: Delegate) -> Compiled:
    from offramp_qnn.compiler import compile_delegate, to_compiled

    return to_compiled(compile_delegate(delegate), delegate.options.soc)


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp_qnn.runtime import QnnRuntime

    return QnnRuntime


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from offramp_qnn.export import export_native

    return export_native(delegate, stem)


@hookimpl
def offramp_pte_writer() -> type[PteWriter]:
    from offramp_qnn.pte import QnnPteWriter

    return QnnPteWriter


@hookimpl
def offramp_describe_machine(options: QnnOptions) -> dict[str, str]:
    from offramp_qnn.machine import describe

    return describe(options)


@hookimpl
def offramp_probes(torch: Any) -> dict[str, tuple[Any, ...]]:
    from offramp_qnn.probes import probes

    return probes(torch)
