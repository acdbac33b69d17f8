"""Offramp's backend for Apple GPUs, through MPSGraph. Its modules are not a public API."""

from pathlib import Path
from typing import Any

from offramp.sdk import (
    FLOAT16_MAX,
    Backend,
    Delegate,
    NodeVisitor,
    Op,
    RuntimeAdapter,
    Scheme,
    Serializer,
    Subgraph,
    hookimpl,
    visitors_in,
)
from offramp_mps import binding, limits, vocabulary
from offramp_mps.options import MpsOptions


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "mps",
        description="Apple GPUs, through MPSGraph",
        options=MpsOptions,
        tolerance=lambda options: 5e-3 if options.fp16 else 1e-4,
        max_magnitude=lambda options: FLOAT16_MAX if options.fp16 else None,
        priority=20,
        dtypes=tuple(vocabulary.DATA_TYPES),
        max_rank=limits.MAX_RANK,
        dynamic_shapes=True,
        schemes={"int8": Scheme(), "int4": Scheme(weight_bits=4, block=32)},
        availability=binding.availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_mps.visitors")


@hookimpl
def offramp_validate_op(op: Op, options: MpsOptions) -> str | None:
    reason = limits.exceeded(op)
    if reason and options.fp16:
        from offramp_mps.serializer import to_fp16

        # A weight may fit once it is halved.
        halved = to_fp16(Subgraph((), op.outputs, (op,)))
        return next(filter(None, map(limits.exceeded, halved.ops)), None)
    return reason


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
    from offramp_mps.export import write_package

    return write_package(binding.native(), delegate, stem)


@hookimpl
def offramp_describe_machine() -> dict[str, str]:
    return binding.describe_machine()


@hookimpl
def offramp_probes() -> dict[str, tuple[Any, ...]]:
    from offramp_mps.probes import probes

    return probes()
