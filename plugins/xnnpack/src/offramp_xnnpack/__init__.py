"""Offramp's backend for XNNPACK. Its modules are not a public API."""

from dataclasses import dataclass

from offramp.sdk import (
    FLOAT16_MAX,
    Backend,
    NodeVisitor,
    PteWriter,
    RuntimeAdapter,
    Scheme,
    Serializer,
    Setting,
    hookimpl,
    visitors_in,
)
from offramp_xnnpack import installation
from offramp_xnnpack.binding import BLOCK_MULTIPLE, MAX_RANK


@dataclass(frozen=True)
class XnnpackOptions:
    """`fp16` runs linear layers and convolutions on fp16 kernels, with 16-bit weights."""

    fp16: bool = False


def _settings() -> list[Setting]:
    """fp16 is faster only with fp16 arithmetic. Other CPUs convert to float32 in each kernel."""
    from offramp_xnnpack.rewrites import cpu

    floats = [Setting(exact=True)]
    if cpu.has("ASIMDHP", "AVX512_SPR"):
        floats.append(Setting(options={"fp16": True}))
    # Dynamic ranges hold a budget with the fewest float layers, so the others can stop early.
    schemes = ("int8-dynamic", "int8", "int4")
    return [*floats, *(Setting(options=f.options, scheme=s) for s in schemes for f in floats)]


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "xnnpack",
        description="Google's XNNPACK library, on the CPU",
        options=XnnpackOptions,
        tolerance=lambda options: 1e-2 if options.fp16 else 1e-4,
        max_magnitude=lambda options: FLOAT16_MAX if options.fp16 else None,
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
        settings=_settings,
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


@hookimpl
def offramp_describe_machine() -> dict[str, str]:
    from offramp_xnnpack.machine import describe

    return describe()
