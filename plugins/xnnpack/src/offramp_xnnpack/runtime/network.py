"""One XNNPACK runtime: a partition at fixed sizes."""

import math
import mmap
from collections.abc import Sequence
from ctypes import c_void_p

import numpy as np

from offramp.sdk import Array, InputError, OpTime, Subgraph
from offramp_xnnpack import binding
from offramp_xnnpack.runtime.engine import Engine
from offramp_xnnpack.runtime.packing import padded_bytes
from offramp_xnnpack.runtime.profiling import read_times
from offramp_xnnpack.runtime.subgraph import define_subgraph
from offramp_xnnpack.sizing import SizedGraph
from offramp_xnnpack.validation.shapes import Shape

# Up to this size, copying through a fixed buffer is cheaper than telling XNNPACK a new address.
# That visits every operator, so the limit grows with their number.
_STAGED_BYTES, _STAGED_BYTES_PER_NODE = 1 << 16, 512
# With no tensor larger than this, waking the other threads takes longer than the work.
_SERIAL_ELEMENTS = 1 << 14


class Network:
    """Owns an `xnn_runtime_t`. `overhead` is roughly the bytes that it holds for itself."""

    def __init__(
        self, engine: Engine, graph: Subgraph, sized: SizedGraph, *, timed: bool = False
    ) -> None:
        self._engine = engine
        self._library = library = engine.library
        self._invoke = library.xnn_invoke_runtime
        # XNNPACK keeps pointers to the constants.
        self._sized = sized
        boundary = (*graph.inputs, *graph.outputs)
        self._types = [(sized.shapes[value], np.dtype(value.dtype)) for value in boundary]
        limit = max(_STAGED_BYTES, _STAGED_BYTES_PER_NODE * len(sized.nodes))
        buffers = [
            _allocate(shape, dtype) if math.prod(shape) * dtype.itemsize <= limit else None
            for shape, dtype in self._types
        ]
        self._inputs, self._outputs = buffers[: len(graph.inputs)], buffers[len(graph.inputs) :]
        self._staged = [buffer for buffer in buffers if buffer is not None]
        self._all_staged = len(self._staged) == len(buffers)
        self._staged_outputs = self._staged[len(graph.inputs) :]
        self.overhead = sized.overhead + sum(buffer.nbytes for buffer in self._staged)

        # Empty tensors never reach the library.
        used = {value for op, _ in sized.nodes for value in (*op.inputs, *op.outputs)}
        self._positions = [i for i, value in enumerate(boundary) if value in used]
        # A slice is a memcpy, so a KV cache needs no bytes after its end.
        computed = {x for op, _ in sized.nodes if op.type != "static_slice" for x in op.inputs}
        self._is_overread = [value in computed for value in graph.inputs]
        self._bound: list[int] | None = None
        externals = [boundary[position] for position in self._positions]
        inputs = set(graph.inputs)

        def create() -> c_void_p:
            subgraph = binding.create(library.xnn_create_subgraph, len(externals), 0)
            try:
                _scales = define_subgraph(engine, subgraph, sized, externals, inputs)
                parallel = sized.largest > _SERIAL_ELEMENTS
                return engine.create_runtime(subgraph, parallel=parallel, timed=timed)
            finally:
                library.xnn_delete_subgraph(subgraph)

        self._runtime = engine.uninterrupted(create)
        try:
            with engine.lock:
                library.xnn_reshape_runtime(self._runtime)
                if self._all_staged:
                    self._bind(self._staged)
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._all_staged:
            return self._run_in_place(inputs)
        staged = self._staged
        for position, array in enumerate(inputs):
            staged[position][...] = array
        with self._engine.lock:
            self._invoke(self._runtime)
        return [buffer.copy() for buffer in self._staged_outputs]

    def times(self) -> list[OpTime]:
        """Of the last run of a `timed` network."""
        return read_times(self._library, self._runtime, self._sized)

    def close(self) -> None:
        self._engine.delete_runtime(self._runtime)

    def _run_in_place(self, inputs: Sequence[Array]) -> list[Array]:
        """Have XNNPACK read the large inputs, and write the large outputs, where they are."""
        arrays = []
        slots = zip(inputs, self._inputs, self._is_overread, self._types, strict=False)
        for array, buffer, is_overread, (shape, dtype) in slots:
            if array.shape != shape or array.dtype != dtype:
                raise InputError(f"XNNPACK needs a {dtype}{list(shape)}, not {list(array.shape)}")
            if buffer is None and not (is_overread and _ends_near_page_end(array)):
                arrays.append(array)
            else:
                arrays.append(_allocate(shape, dtype) if buffer is None else buffer)
                arrays[-1][...] = array
        outputs = [
            _allocate(shape, dtype) if buffer is None else buffer
            for buffer, (shape, dtype) in zip(
                self._outputs, self._types[len(inputs) :], strict=True
            )
        ]
        with self._engine.lock:
            self._bind(arrays + outputs)
            self._invoke(self._runtime)
        pairs = zip(outputs, self._outputs, strict=True)
        return [array if buffer is None else array.copy() for array, buffer in pairs]

    def _bind(self, arrays: list[Array]) -> None:
        """Setting up visits every operator, and a state keeps its address from call to call."""
        addresses = [arrays[position].ctypes.data for position in self._positions]
        if addresses != self._bound:
            self._bound = None
            values = map(binding.ExternalValue, range(len(addresses)), addresses)
            externals = (binding.ExternalValue * len(addresses))(*values)
            self._library.xnn_setup_runtime_v2(self._runtime, len(externals), externals)
            self._bound = addresses


def _allocate(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    return padded_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _ends_near_page_end(array: Array) -> bool:
    """Whether reading a little too far could touch the next page, which may not be mapped."""
    return bool(-(array.ctypes.data + array.nbytes) % mmap.PAGESIZE < binding.EXTRA_BYTES)
