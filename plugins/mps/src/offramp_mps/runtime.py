"""Runs a partition on MPSGraph. The same code runs on a Mac and on the simulator."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import (
    Array,
    Delegate,
    DeviceBuffer,
    EngineError,
    InputError,
    RunSettings,
    RuntimeAdapter,
    Subgraph,
    Value,
)
from offramp_mps import binding
from offramp_mps.compiler import compile_graph, shape_of
from offramp_mps.sizing import specialize

# A graph is compiled for each set of dynamic sizes, and may hold its own copy of the weights.
CACHED_GRAPHS = 4


class MpsRuntime(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self._graph = delegate.graph()
        if settings.simulate:
            from offramp_mps import simulator

            self._apple = simulator.frameworks()
        else:
            self._apple = binding.native()
        if "queue" not in settings.shared:
            with self._apple.objc.autorelease_pool():
                settings.shared["device"] = self._apple.device()
                settings.shared["queue"] = settings.shared["device"].newCommandQueue()
        # Only the payload's constants serve the next graph. Workarounds make theirs anew for each.
        self._constants: dict[Value, Any] = {
            value: None for op in self._graph.ops for value in op.inputs if value.is_constant
        }
        self._prepared = functools.lru_cache(CACHED_GRAPHS)(self._prepare)

    def _prepare(self, sizes: frozenset[tuple[str, int]]) -> "_Prepared":
        graph = specialize(self._graph, dict(sizes))
        return _Prepared(self._apple, self.settings.shared["device"], graph, self._constants)

    def allocate_state(self, name: str, value: Value) -> DeviceBuffer:
        with self._apple.objc.autorelease_pool():
            return _Buffer(self._apple, self.settings.shared["device"], value)

    def run_into(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        with self._apple.objc.autorelease_pool():
            try:
                prepared = self._prepared(frozenset(sizes.items()))
                prepared.run(self.settings.shared["queue"], inputs, outputs)
            except self._apple.objc.error as error:
                raise EngineError(f"MPSGraph failed: {error}") from error

    def close(self) -> None:
        self._prepared.cache_clear()
        self._constants.clear()


def _storage(value: Value) -> np.dtype[Any]:
    return np.dtype("uint16" if value.dtype == "bfloat16" else value.dtype)


class _Buffer(DeviceBuffer):
    """Memory that the CPU and the GPU share. `array` is valid only while this object lives.

    It is not `in_place`: nothing here shows that one buffer can be both a feed and a result.
    """

    def __init__(self, apple: binding.Frameworks, device: Any, value: Value) -> None:
        self._value = value
        shape, length = shape_of(value) or [1], int(value.numel) * _storage(value).itemsize
        shared = apple.metal.MTLResourceStorageModeShared
        fits = length <= device.maxBufferLength()
        self._buffer = device.newBufferWithLength_options_(length, shared) if fits else None
        if self._buffer is None:
            raise EngineError(f"the GPU has too little memory for a {value}; use smaller inputs")
        memory = self._buffer.contents().as_buffer(length)
        self.array = np.frombuffer(memory, _storage(value)).reshape(shape)
        self.data = apple.graph.MPSGraphTensorData.alloc().initWithMTLBuffer_shape_dataType_(
            self._buffer, shape, apple.data_type(value.dtype)
        )

    def read(self) -> Array:
        return self.array.reshape(self._value.fixed_shape)

    def write(self, array: Array) -> None:
        self.array[...] = array

    def extremes(self) -> tuple[float, float] | None:
        if self._value.dtype == "bfloat16":
            return None
        return float(self.array.min()), float(self.array.max())


class _Prepared:
    """A compiled graph and its buffers, for one set of sizes."""

    def __init__(
        self,
        apple: binding.Frameworks,
        device: Any,
        graph: Subgraph,
        constants: dict[Value, Any],
    ) -> None:
        self._graph = graph
        self._executable = None
        # Made on first use, since state that stays on the GPU comes in buffers of its own.
        self._staging = functools.cache(functools.partial(_Buffer, apple, device))
        if any(value.numel for value in graph.outputs):
            self._executable = compile_graph(apple, device, graph, constants)

    def run(self, queue: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        executable = self._executable
        if not executable:
            return
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        wanted = dict(zip(self._graph.outputs, outputs, strict=True))
        feeds = [self._buffer_for(value, given[value]) for value in executable.feeds]
        targets = {v: self._buffer_for(v, wanted.get(v)) for v in executable.targets}
        for value, buffer in zip(executable.feeds, feeds, strict=True):
            if buffer is not given[value]:
                buffer.write(given[value])
        executable.handle.runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
            queue,
            [buffer.data for buffer in feeds],
            [buffer.data for buffer in targets.values()],
            None,
        )
        for flag, fault in executable.faults.items():
            if targets[flag].array[0]:
                raise InputError(fault)
        for value, output in zip(self._graph.outputs, outputs, strict=True):
            if value.numel and output is not targets[value]:
                output[...] = targets[value].array.reshape(output.shape)

    def _buffer_for(self, value: Value, item: Any) -> _Buffer:
        return item if isinstance(item, _Buffer) else self._staging(value)
