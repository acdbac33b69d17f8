"""Offramp's backend for the NPUs of Samsung Exynos chips. Its modules are not a public API."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from offramp.sdk import (
    Availability,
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
from offramp_enn import binding, dtypes, installation
from offramp_enn.options import EnnOptions

if TYPE_CHECKING:
    from offramp.sdk import Compiled


def _availability() -> Availability:
    missing = [reason for reason in (binding.missing(), installation.missing()) if reason]
    return Availability(
        native=not binding.missing(),
        stand_in="simulator",
        compiles=not installation.missing(),
        reason="; ".join(missing),
    )


def _tolerance(options: EnnOptions) -> float:
    """The NPU computes in half precision. The simulator's float32 is held to float32's standard."""
    return 1e-4 if binding.missing() and not options.simulate_fp16 else 1e-2


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "enn",
        description="Samsung Exynos NPUs, through Exynos AI LiteCore",
        options=EnnOptions,
        tolerance=_tolerance,
        max_magnitude=dtypes.LARGEST,
        priority=20,
        dtypes=dtypes.DTYPES,
        schemes={"int8": Scheme(activations="int8")},
        propagates_nan=bool(binding.missing()),
        availability=_availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_enn.visitors")


@hookimpl
def offramp_validate_op(op: Op) -> str | None:
    return dtypes.fault(op)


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
