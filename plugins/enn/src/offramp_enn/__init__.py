"""Offramp's backend for the NPUs of Samsung Exynos chips. Its modules are not a public API."""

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
from offramp_enn import binding, installation
from offramp_enn.options import EnnOptions, tolerance
from offramp_enn.validation import dtypes

if TYPE_CHECKING:
    from offramp.sdk import Compiled


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "enn",
        description="Samsung Exynos NPUs, through Exynos AI LiteCore",
        options=EnnOptions,
        tolerance=tolerance,
        max_magnitude=FLOAT16_MAX,
        priority=20,
        payload_version=2,
        dtypes=dtypes.DTYPES,
        schemes={"int8": Scheme(activations="int8")},
        propagates_nan=bool(binding.missing()),
        availability=installation.availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_enn.visitors")


@hookimpl
def offramp_validate_op(op: Op) -> str | None:
    return dtypes.unsupported(op)


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from offramp_enn.serializer import EnnSerializer

    return EnnSerializer


@hookimpl
def offramp_compile(delegate: Delegate) -> Compiled | str:
    from offramp_enn import compiler

    return compiler.compile_if_possible(delegate)


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from offramp_enn import compiler

    compiled = delegate.compiled or compiler.compile_model(delegate)
    path = stem.with_name(f"{stem.name}.nnc")
    path.write_bytes(compiled.data)
    return [path]


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp_enn.runtime import EnnRuntime

    return EnnRuntime


@hookimpl
def offramp_pte_writer() -> type[PteWriter]:
    from offramp_enn.pte import EnnPteWriter

    return EnnPteWriter


@hookimpl
def offramp_describe_machine(options: EnnOptions) -> dict[str, str]:
    from offramp_enn import machine

    return machine.describe(options.chipset)


@hookimpl
def offramp_probes(torch: Any) -> dict[str, tuple[Any, ...]]:
    from offramp_enn.probes import probes

    return probes(torch)
