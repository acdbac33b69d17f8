"""Runs a partition on MPSGraph. The same code runs on a Mac and on the simulator."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.sdk import (
    Array,
    Delegate,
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
        self._constants: dict[Value, Any] = {}
        self._prepared = functools.lru_cache(CACHED_GRAPHS)(self._prepare)

    def _prepare(self, sizes: frozenset[tuple[str, int]]) -> "_Prepared":
        graph = specialize(self._graph, dict(sizes))
        return _Prepared(self._apple, self.settings.shared["device"], graph, self._constants)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        with self._apple.objc.autorelease_pool():
            try:
                prepared = self._prepared(frozenset(sizes.items()))
                results = prepared.run(self.settings.shared["queue"], inputs)
            except self._apple.objc.error as error:
                raise EngineError(f"MPSGraph failed: {error}") from error
        return [
            result if value.rank else result.reshape(())
            for result, value in zip(results, self._graph.outputs, strict=True)
        ]

    def close(self) -> None:
        self._prepared.cache_clear()
        self._constants.clear()


def _storage(value: Value) -> np.dtype[Any]:
    return np.dtype("uint16" if value.dtype == "bfloat16" else value.dtype)


class _Buffer:
    """Memory that the CPU and the GPU share. `array` is valid only while this object lives."""

    def __init__(self, apple: binding.Frameworks, device: Any, value: Value) -> None:
        shape, length = shape_of(value), int(value.numel) * _storage(value).itemsize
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
        self._buffers: dict[Value, _Buffer] = {}
        if any(value.numel for value in graph.outputs):
            self._executable = compile_graph(apple, device, graph, constants)
            for value in (*self._executable.feeds, *self._executable.targets):
                self._buffers[value] = _Buffer(apple, device, value)

    def run(self, queue: Any, inputs: Sequence[Array]) -> list[Array]:
        buffers, executable = self._buffers, self._executable
        if executable:
            for value, array in zip(self._graph.inputs, inputs, strict=True):
                if value in buffers:
                    buffers[value].array[...] = array
            executable.handle.runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
                queue,
                [buffers[value].data for value in executable.feeds],
                [buffers[value].data for value in executable.targets],
                None,
            )
            for flag, fault in executable.faults.items():
                if buffers[flag].array[0]:
                    raise InputError(fault)
        return [
            buffers[value].array.copy()
            if value.numel
            else np.empty(shape_of(value), _storage(value))
            for value in self._graph.outputs
        ]
