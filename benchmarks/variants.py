"""The reduced-precision forms of each model, ours and the peers': their writing and opening."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Bind, compile_openvino, open_offramp, open_onnxruntime, open_openvino

BUDGET = 0.05
# These get calibrated activations, from us and from ONNX Runtime. The others spend their time in
# linear layers, and get dynamic ones. Both projects' guides advise that choice.
CONVOLUTIONAL = ("mobilenet_v2", "resnet50")
RANDOM_WEIGHTS = ("mobilenet_v2", "convnext_tiny")
LANGUAGE = ("minilm", "distilgpt2", "smollm2")


@dataclass(frozen=True)
class Variant:
    """`file` is in the model's folder of the cache."""

    title: str
    engine: str
    file: str
    open: Callable[[Path, int], Bind]


VARIANTS = {
    "fp32": Variant("fp32", "offramp", "model.offramp", open_offramp),
    "int8": Variant("int8", "offramp", "int8.offramp", open_offramp),
    "budget": Variant(f"int8, max_error={BUDGET}", "offramp", "budget.offramp", open_offramp),
    "int4": Variant("int4", "offramp", "int4.offramp", open_offramp),
    "onnxruntime": Variant("ONNX Runtime int8", "onnxruntime", "int8.onnx", open_onnxruntime),
    "openvino": Variant(
        "OpenVINO bf16",
        "openvino",
        "model.onnx",
        functools.partial(open_openvino, precision="bf16"),
    ),
    "openvino-int8": Variant("OpenVINO int8", "openvino", "int8.onnx", open_openvino),
}


def cpu_has(flag: str) -> bool:
    return flag in Path("/proc/cpuinfo").read_text()


def reduced(model: str, engines: list[str]) -> list[str]:
    """The variants that are measured on this model, besides fp32."""
    absent = {
        "fp32": True,
        "budget": model in RANDOM_WEIGHTS,
        "int4": model not in LANGUAGE,
        # There it runs in fp32, or emulates bf16 dozens of times slower. Two models show which.
        "openvino": not cpu_has("_bf16") and model not in ("resnet50", "minilm"),
        # It reads ONNX Runtime's file, and has int8 kernels for the calibrated form.
        "openvino-int8": model not in CONVOLUTIONAL or "onnxruntime" not in engines,
    }
    return [
        name
        for name, variant in VARIANTS.items()
        if variant.engine in engines and not absent.get(name)
    ]


def record_of(folder: Path, variant: str) -> Path:
    return folder / f"{variant}.accuracy.json"


def quantize_offramp(exported: Any, variant: str, path: Path, calibration: list[Any]) -> Any:
    """Writes the file, and returns what the search found."""
    import offramp

    int8 = "int8" if path.parent.name in CONVOLUTIONAL else "int8-dynamic"
    scheme = "int4" if variant == "int4" else int8
    budget = BUDGET if variant == "budget" else None
    program = offramp.lower(
        exported,
        backends=["xnnpack"],
        quantize=scheme,
        calibration=calibration if budget or scheme != "int8-dynamic" else None,
        max_error=budget,
    )
    program.save(path)
    return dataclasses.asdict(program.plan.quantization)


def rebuild_offramp(folder: Path, variants: Iterable[str]) -> float:
    """Lower again with today's code, from the ranges and float layers that the search found.

    Returns the MB of the model's activations.
    """
    import torch

    from offramp import Program, load
    from offramp._compiler.importer.entry import import_model
    from offramp._compiler.options import Options
    from offramp._compiler.passes import run_passes
    from offramp._compiler.pipeline import Planned, build_program, partition_model
    from offramp._compiler.quantize.replay import quantized_layers
    from offramp._compiler.targets import vendor_targets
    from offramp._ir.summary import QuantizationReport

    model = import_model(torch.export.load(folder / "model.pt2"))
    options = Options(vendors=vendor_targets(["xnnpack"]))
    run_passes(model.graph, options.excluded)
    for variant in variants:
        report = QuantizationReport(**json.loads(record_of(folder, variant).read_text())["report"])
        path = folder / VARIANTS[variant].file
        stored = load(path)._instance.weights if path.exists() else None
        layers = quantized_layers(model.graph, report, options.vendors, options.excluded, stored)
        graph = layers.graph()
        plan = partition_model(dataclasses.replace(model, graph=graph), options)
        Program(*build_program(Planned([plan], options), None)[1]).save(path)
    return _largest_live_set(model.graph) / 2**20


def _largest_live_set(graph: Any) -> int:
    """In bytes, if each result of a node lives until its last reader has run."""
    last_reader = {value: node for node in graph.nodes for value in node.operands()}
    live, largest = {}, 0
    for node in graph.nodes:
        live |= {value: value.numel * np.dtype(value.dtype).itemsize for value in node.results()}
        largest = max(largest, sum(live.values()))
        live = {value: size for value, size in live.items() if last_reader.get(value) is not node}
    return largest


def quantize_onnxruntime(path: Path, calibration: list[Any]) -> None:
    """As its guide says: per channel, and 7-bit weights where the CPU's 8-bit products saturate."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path.with_name("model.onnx"))
    # The exporter records the weights' shapes, which go stale when the quantizer transposes them.
    del model.graph.value_info[:]
    options = {"per_channel": True, "reduce_range": not cpu_has("vnni")}
    if path.parent.name not in CONVOLUTIONAL:
        quantization.quantize_dynamic(
            model, path, op_types_to_quantize=["MatMul", "Gather"], **options
        )
        return
    feeds = ({model.graph.input[0].name: pixels} for (pixels,) in calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, path, Reader(), activation_type=unsigned, **options)


def openvino_precisions(path: Path) -> str:
    """What OpenVINO computes its convolutions and products in when it is asked for bf16."""
    layers = [
        op.get_rt_info() for op in compile_openvino(path, 1, "bf16").get_runtime_model().get_ops()
    ]
    products = ("Convolution", "FullyConnected", "MatMul")
    found = {
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in products
    }
    return " and ".join(sorted(found))
