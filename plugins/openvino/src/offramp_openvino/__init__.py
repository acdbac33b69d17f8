"""Offramp's backend for Intel's OpenVINO. Its modules are not a public API."""

from pathlib import Path

from offramp.sdk import (
    FLOAT16_MAX,
    Backend,
    Delegate,
    NodeVisitor,
    RuntimeAdapter,
    Scheme,
    Setting,
    hookimpl,
    visitors_in,
)
from offramp_openvino import installation
from offramp_openvino.options import OpenVinoOptions, OpenVinoRunOptions

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@hookimpl
def offramp_backend() -> Backend:
    return Backend(
        "openvino",
        description="Intel's OpenVINO, on CPUs and on Intel's GPUs and NPUs",
        options=OpenVinoOptions,
        run_options=OpenVinoRunOptions,
        tolerance=lambda options: _TOLERANCES[options.precision],
        max_magnitude=lambda options: FLOAT16_MAX if options.precision == "float16" else None,
        priority=5,
        standby=True,
        dtypes=("float32", "bool", "int32", "int64"),
        dynamic_shapes=True,
        schemes={
            "int8": Scheme(activations="int8", weight_bits=installation.safe_weight_bits()),
            "int8-portable": Scheme(activations="int8", weight_bits=7),
            "int8-dynamic": Scheme(activations="dynamic"),
            "int8-weights": Scheme(),
            "int4": Scheme(weight_bits=4, block=32),
        },
        settings=_settings,
        availability=installation.availability,
    )


def _settings(run_options: OpenVinoRunOptions) -> list[Setting]:
    from offramp_openvino import binding

    halves = [{"precision": name} for name in binding.half_precisions(run_options.device)]
    dynamic = run_options.device == "CPU" and not binding.saturates("CPU")
    return [
        Setting(exact=True),
        *(Setting(options=options) for options in halves),
        Setting(scheme="int8"),
        Setting(scheme="int8-dynamic" if dynamic else "int8-weights"),
        *(Setting(options=options, scheme="int8") for options in halves[:1]),
        Setting(scheme="int4"),
    ]


@hookimpl
def offramp_node_visitors() -> list[NodeVisitor]:
    return visitors_in("offramp_openvino.visitors")


@hookimpl
def offramp_runtime_adapter() -> type[RuntimeAdapter]:
    from offramp_openvino.runtime import OpenVinoAdapter

    return OpenVinoAdapter


@hookimpl
def offramp_export_native(delegate: Delegate, stem: Path) -> list[Path]:
    from offramp_openvino.compiler import write_ir

    return write_ir(delegate, stem)


@hookimpl
def offramp_describe_machine() -> dict[str, str]:
    from offramp_openvino.binding import core

    return {
        f"OpenVINO's {device}": core().get_property(device, "FULL_DEVICE_NAME").strip()
        for device in core().available_devices
    }
