"""Offramp's backend for Apple GPUs, through MPSGraph. Its modules are not a public API."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from offramp.sdk import (
    Backend,
    Delegate,
    NodeVisitor,
    Op,
    RuntimeAdapter,
    Scheme,
    Serializer,
    hookimpl,
    visitors_in,
)
from offramp_mps import frameworks, limits, vocabulary


@dataclass(frozen=True)
class MpsOptions:
    """The options of `offramp.backend("mps", ...)`.

    Attributes:
        fp16: Run convolutions and matrix products in float16, and store their weights so.
        package_platform: The system that `export_native` writes packages for.
    """

    fp16: bool = False
    package_platform: Literal["macOS", "iOS"] = "macOS"


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "mps",
        description="Apple GPUs, through MPSGraph",
        options=MpsOptions,
        tolerance=lambda options: 5e-3 if options.fp16 else 1e-4,
        max_magnitude=lambda options: vocabulary.FLOAT16_MAX if options.fp16 else None,
        priority=20,
        dtypes=tuple(vocabulary.DATA_TYPES),
        max_rank=limits.MAX_RANK,
        dynamic_shapes=True,
        schemes={"int8": Scheme(), "int4": Scheme(weight_bits=4, block=32)},
        availability=frameworks.availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_mps.visitors")


@hookimpl
def offramp_validate_op(op: Op) -> str | None:
    return limits.exceeded(op)


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from offramp_mps.serializer import MpsSerializer

    return MpsSerializer


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp_mps.runtime import MpsRuntime

    return MpsRuntime


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from offramp_mps.package import write_package

    return write_package(frameworks.native(), delegate, stem)
