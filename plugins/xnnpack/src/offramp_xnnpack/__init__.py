"""Offramp's backend for XNNPACK. Its modules are not a public API."""

from offramp.sdk import (
    Backend,
    NodeVisitor,
    PteWriter,
    RuntimeAdapter,
    Scheme,
    Serializer,
    hookimpl,
    visitors_in,
)
from offramp_xnnpack import installation
from offramp_xnnpack.binding import BLOCK_MULTIPLE, MAX_RANK


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "xnnpack",
        description="Google's XNNPACK library, on the CPU",
        priority=10,
        dtypes=("float32", "bool"),
        max_rank=MAX_RANK,
        dynamic_shapes=True,
        payload_version=2,
        schemes={
            "int8": Scheme(activations="int8"),
            "int8-dynamic": Scheme(activations="dynamic"),
            "int4": Scheme(activations="dynamic", weight_bits=4, block=BLOCK_MULTIPLE),
        },
        availability=installation.availability,
    )


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_xnnpack.visitors")


@hookimpl
def offramp_serializer() -> type[Serializer]:
    from offramp_xnnpack.serializer import XnnpackSerializer

    return XnnpackSerializer


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp_xnnpack.runtime.adapter import XnnpackAdapter

    return XnnpackAdapter


@hookimpl
def offramp_pte_writer() -> type[PteWriter]:
    from offramp_xnnpack.pte import XnnpackPteWriter

    return XnnpackPteWriter
