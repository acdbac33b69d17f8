"""How each engine writes its file and runs it. An engine is imported only when it is used."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Takes NumPy inputs. Gives a function that makes one call, with the inputs already in the engine's
# own tensor type, and returns the first output.
Bind = Callable[[list[Any]], Callable[[], Any]]


@dataclass(frozen=True)
class Engine:
    """`write(exported, path)` returns facts about the file. `open(path, threads)` loads it."""

    title: str
    package: str
    suffix: str
    write: Callable[[Any, Path], dict[str, int]] | None
    open: Callable[[Path, int], Bind]


def write_offramp(exported: Any, path: Path) -> dict[str, int]:
    import offramp

    program = offramp.lower(exported, backends=["xnnpack"])
    program.save(path)
    owners = [partition.backend for partition in program.plan.partitions]
    return {name: owners.count(name) for name in ("xnnpack", "host", "torch")}


def open_offramp(path: Path, threads: int) -> Bind:
    import offramp

    program = offramp.load(path, threads=threads)
    return lambda inputs: lambda: program(*inputs)


def open_eager(path: Path, threads: int) -> Bind:
    import torch

    from benchmarks import models

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module, _ = models.build(path.parent.name)

    def bind(inputs: list[Any]) -> Callable[[], Any]:
        tensors = [torch.from_numpy(array) for array in inputs]
        return lambda: module(*tensors)

    return bind


def write_executorch(exported: Any, path: Path) -> dict[str, int]:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    nodes = edge.exported_program().graph.nodes
    partitions = sum("executorch_call_delegate" in str(node.target) for node in nodes)
    with path.open("wb") as file:
        edge.to_executorch().write_to_file(file)
    return {"xnnpack": partitions}


def open_executorch(path: Path, threads: int) -> Bind:
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(threads)
    method = Runtime.get().load_program(path).load_method("forward")

    def bind(inputs: list[Any]) -> Callable[[], Any]:
        tensors = [torch.from_numpy(array) for array in inputs]
        return lambda: method.execute(tensors)[0]

    return bind


def write_onnxruntime(exported: Any, path: Path) -> dict[str, int]:
    import torch

    torch.onnx.export(exported, verbose=False).save(path, external_data=False)
    return {}


def open_onnxruntime(path: Path, threads: int) -> Bind:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def bind(inputs: list[Any]) -> Callable[[], Any]:
        feed = dict(zip((entry.name for entry in session.get_inputs()), inputs, strict=True))
        return lambda: session.run(None, feed)[0]

    return bind


def compile_openvino(path: Path, threads: int, precision: str) -> Any:
    from offramp_openvino.binding import ov as openvino  # The package, without its telemetry.

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    return openvino.Core().compile_model(path, "CPU", settings)


def open_openvino(path: Path, threads: int, precision: str = "f32") -> Bind:
    """Left to itself, it would pick bf16 where the CPU has it."""
    request = compile_openvino(path, threads, precision).create_infer_request()
    return lambda inputs: lambda: request.infer(inputs, share_inputs=True)[0]


US = "offramp"
ENGINES = {
    US: Engine("Offramp", "offramp", ".offramp", write_offramp, open_offramp),
    "eager": Engine("eager", "torch", ".pt2", None, open_eager),
    "executorch": Engine("ExecuTorch", "executorch", ".pte", write_executorch, open_executorch),
    "onnxruntime": Engine(
        "ONNX Runtime", "onnxruntime", ".onnx", write_onnxruntime, open_onnxruntime
    ),
    # OpenVINO reads the same ONNX file.
    "openvino": Engine("OpenVINO", "openvino", ".onnx", write_onnxruntime, open_openvino),
}
