"""A partition's compiled model, which all the replicas and copies of a program share."""

import mmap
import os
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from offramp.sdk import Delegate, Dim, EngineError, Op, RunSettings, Value, release_pages
from offramp_openvino import binding
from offramp_openvino.barriers import crashes_fusion
from offramp_openvino.compiler import Network

# Dynamic quantization has a scale for each run of this many features.
_GROUP = 32


@dataclass(frozen=True, eq=False)
class Build:
    """A compiled model. It is right for any values in the inputs at the positions `unbounded`."""

    model: Any
    sizes: tuple[Dim, ...]
    norms: int
    checks: int
    unbounded: frozenset[int]
    streams: int


class Engine:
    """Compiles at the first call, and again if calls need more guards or more streams.

    Attributes:
        updates: By output position, each scatter into an input, such as a KV cache. OpenVINO
            would copy the whole input, so the adapter writes these.
        results: What the model computes: the other outputs, and then the updates' operands.
        calls: The adapters that are in a call now.
    """

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        self.graph = graph = delegate.graph()
        self._precision: str = delegate.options.precision
        self._threads, self._options = settings.threads, settings.options
        writers = {v: op for op in graph.ops for v in op.outputs}
        self.updates: dict[int, Op] = {
            position: op
            for position, value in enumerate(graph.outputs)
            if (op := writers[value]).type == "ScatterUpdate" and len(op.inputs) == 4
            if op.inputs[0] in graph.inputs and op.inputs[3].is_constant
        }
        self.direct = [n for n in range(len(graph.outputs)) if n not in self.updates]
        self._operands = list(
            dict.fromkeys(v for op in self.updates.values() for v in op.inputs[1:3])
        )
        self.results: list[Value] = [*(graph.outputs[n] for n in self.direct), *self._operands]
        self.calls: set[object] = set()
        self.build: Build | None = None
        self._lock = threading.Lock()
        binding.owners.add(self)

    def build_for(self, unbounded: frozenset[int], overlapping: int) -> Build:
        """A stream runs one call at a time, and each costs compile time and memory."""
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        streams = max(1, min(1 << (overlapping - 1).bit_length(), (cpus or 1) // self._threads))
        with self._lock:
            old = self.build
            if old is None:
                self.build = self.compile(unbounded, streams)
            elif streams > old.streams or not unbounded <= old.unbounded:
                self.build = self.compile(unbounded | old.unbounded, max(streams, old.streams))
            assert self.build is not None
            return self.build

    def compile(self, unbounded: frozenset[int], streams: int, profile: bool = False) -> Build:
        device, ops = self._options.device, self.graph.ops
        on_integers = any(op.type == "Dequantize" for op in ops)
        network = Network(self.graph, unbounded, on_integers and binding.saturates(device))
        source = network.model(self.results, True)
        settings: dict[str, Any] = {"PERF_COUNT": profile}
        precision = self._precision
        if precision != "float32" and precision not in binding.half_precisions(device):
            warnings.warn(
                f"this {device} has no {precision}: OpenVINO runs in float32", stacklevel=1
            )
            precision = self._precision = "float32"
        if device.startswith("NPU") and precision != "float16":
            raise EngineError('an NPU computes in float16: lower with precision="float16"')
        if not device.startswith("NPU"):
            # Its kernels for dynamic quantization need VNNI. Without, activations stay floats.
            is_dynamic = any(op.attributes.get("dynamic") for op in ops)
            is_dynamic = is_dynamic and not binding.saturates(device)
            settings["INFERENCE_PRECISION_HINT"] = binding.PRECISIONS[precision]
            settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = _GROUP * is_dynamic
        if device == "CPU":
            settings |= {
                "KV_CACHE_PRECISION": binding.PRECISIONS[precision],
                "NUM_STREAMS": streams,
                "INFERENCE_NUM_THREADS": streams * self._threads,
                "ENABLE_CPU_PINNING": False,
                "ENABLE_HYPER_THREADING": True,
            }
            if crashes_fusion(source):
                settings["SNIPPETS_MODE"] = "DISABLE"
        if self._options.cache and not profile:
            try:
                os.makedirs(self._options.cache, exist_ok=True)
            except (OSError, ValueError) as error:
                raise EngineError(f"the run option 'cache' must name a folder: {error}") from error
            settings["CACHE_DIR"] = self._options.cache
        try:
            model = binding.core().compile_model(source, device, settings)
        except RuntimeError as error:
            raise EngineError(f"OpenVINO cannot compile for the {device}: {error}") from error
        for op in ops:
            for value in op.inputs:
                if value.is_constant and value.data.nbytes > 16 * mmap.PAGESIZE:
                    release_pages(value.data)  # OpenVINO has packed a copy.
        counts = len(network.norms), len(network.checks)
        return Build(model, tuple(network.sizes), *counts, unbounded, streams)
