"""Qualcomm's HTP backend: its validator, its compiler, and the NPU or its x86 emulator."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offramp.sdk import Array, EngineError, Op, Quantization, Subgraph, Value
from offramp_qnn.binding import abi
from offramp_qnn.binding.structs import Structs

GRAPH_NAME = "forward"

# Each is an option's number, padding and its value.
GRAPH_OPTIONS = (
    (2, 0, 1),  # Compute floats in fp16.
    (3, 0, 0),  # Use all of the chip's VTCM. The default is 4 MB.
    (1, 0, 3, int(np.float32(3).view(np.uint32))),  # Optimization level 3.
)
_LOG_LINES = 3
# The statuses of a context binary that is damaged, or in the format of another SDK version.
_BAD_BINARY = (5000, 5005, 30001, 30010)
_LOG_PREFIX = re.compile(r"^\s*(QnnDsp\s*)?(<\w>|\[\w+\])?\s*")
# Lines that only repeat that the call failed.
_LOG_NOISE = re.compile(r"$|QnnBackend_validateOpConfig failed|Failed to validate op")


class UnreadableBinaryError(EngineError):
    """This SDK cannot read a context binary."""


class Chip(NamedTuple):
    """A machine's chip, as the library reports it."""

    number: int
    hexagon: int
    vtcm_mb: int


@dataclass(frozen=True)
class Port:
    """An input or output of a context binary. QNN matches buffers to them by `id`."""

    id: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    quantization: Quantization | None = None


@dataclass(frozen=True)
class ContextBinary:
    """A compiled graph, with its inputs and outputs."""

    data: bytes
    sdk_version: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class Library:
    """The loaded library. It stays loaded, with its devices, until the process ends."""

    def __init__(self, path: Path) -> None:
        providers, count = POINTER(POINTER(abi.Provider))(), c_uint32()
        try:
            ctypes.CDLL(str(path)).QnnInterface_getProviders(byref(providers), byref(count))
        except (OSError, AttributeError) as error:
            raise EngineError(f"cannot load {path}: {error}") from error
        if not count.value or providers[0].contents.api_version[0] != abi.API_MAJOR:
            raise EngineError(f"{path} does not offer version {abi.API_MAJOR} of QNN's interface")
        table = providers[0].contents.functions
        self._functions = {
            name: ctypes.CFUNCTYPE(c_uint64, *arguments)(table[index])
            for name, (index, arguments) in abi.FUNCTIONS.items()
        }
        self._format = ctypes.CDLL(None).vsnprintf
        self._format.argtypes = (c_char_p, c_size_t, c_char_p, c_void_p)
        self._messages: list[str] = []
        self.last_status = 0
        self._callback = abi.LogCallback(self._record)
        self.log = self.create("logCreate", self._callback, abi.LOG_ERRORS)
        build = c_char_p()
        self.call("backendGetBuildId", byref(build))
        self.version = (build.value or b"").decode()

    def _record(self, template: bytes, level: int, time: int, arguments: int) -> None:
        text = ctypes.create_string_buffer(400)
        self._format(text, len(text), template, arguments)
        line = " ".join(text.value.decode(errors="replace").split())
        if not _LOG_NOISE.match(line := _LOG_PREFIX.sub("", line)):
            self._messages.append(line.replace("[4294967295]", "an operand or parameter"))

    def try_call(self, function: str, *arguments: Any) -> str | None:
        """Call a function. If it fails, return what it logged; successes log errors too."""
        self._messages.clear()
        status = self.last_status = self._functions[function](*arguments) & 0xFFFF
        if not status:
            return None
        lines = list(dict.fromkeys(self._messages))[:_LOG_LINES]
        return f"{'; '.join(lines)} (error {status})".strip()

    def call(self, function: str, *arguments: Any) -> None:
        if reason := self.try_call(function, *arguments):
            raise EngineError(f"QNN's {function} failed: {reason}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        """Call a function whose last argument receives a new handle."""
        handle = c_void_p()
        self.call(function, *arguments, byref(handle))
        return handle

    def chip(self) -> Chip:
        found = POINTER(abi.PlatformInfo)()
        self.call("deviceGetPlatformInfo", self.log, byref(found))
        try:
            if not (found and found.contents.count and found.contents.devices[0].chip):
                raise EngineError("QNN lists no NPU")
            info = found.contents.devices[0].chip.contents
            return Chip(info.soc, info.hexagon, info.vtcm_mb)
        finally:
            self.try_call("deviceFreePlatformInfo", self.log, found)


class Htp:
    """The backend, set up for one SoC. None is this machine's own."""

    def __init__(self, library: Library, soc: int | None) -> None:
        self.library = library
        self._structs = Structs()
        self.backend = library.create("backendCreate", library.log, None)
        # Releases up to 2.43 read the SoC from the second word, and later ones from the third.
        configuration = None if soc is None else self._structs.configuration((0, soc, soc))
        self.device = library.create("deviceCreate", library.log, configuration)

    def validate(self, op: Op, constant: Sequence[bool]) -> str | None:
        """Why the validator rejects `op`, if it does. `constant` tells which inputs are."""
        structs = Structs()

        def tensor(name: str, value: Value, is_constant: bool = False) -> abi.Tensor:
            kind = abi.Kind.CONSTANT if is_constant else abi.Kind.INTERMEDIATE
            return structs.tensor(name, kind, *declared_type(value), value.quantization)

        inputs = [tensor(f"in{n}", value, constant[n]) for n, value in enumerate(op.inputs)]
        outputs = [tensor(f"out{n}", value) for n, value in enumerate(op.outputs)]
        config = structs.op(op.type, op, inputs, outputs)
        return self.library.try_call("backendValidateOpConfig", self.backend, config)

    def compile(self, graph: Subgraph, name: str = GRAPH_NAME) -> ContextBinary:
        library, structs = self.library, Structs()
        context = library.create("contextCreate", self.backend, self.device, None)
        try:
            configuration = structs.configuration(*GRAPH_OPTIONS)
            handle = library.create("graphCreate", context, name.encode(), configuration)
            tensors = self._build(handle, graph, structs)
            library.call("graphFinalize", handle, None, None)
            size = c_uint64()
            library.call("contextGetBinarySize", context, byref(size))
            data = np.empty(size.value, np.uint8)
            library.call("contextGetBinary", context, data.ctypes.data, size, byref(size))
        finally:
            library.try_call("contextFree", context, None)

        def port(value: Value) -> Port:
            tensor = tensors[value]
            return Port(tensor.id, tensor.name.decode(), *declared_type(value), value.quantization)

        inputs, outputs = tuple(map(port, graph.inputs)), tuple(map(port, graph.outputs))
        return ContextBinary(data[: size.value].tobytes(), library.version, inputs, outputs)

    def _build(
        self, handle: c_void_p, graph: Subgraph, structs: Structs
    ) -> dict[Value, abi.Tensor]:
        tensors: dict[Value, abi.Tensor] = {}

        def register(tensor: abi.Tensor) -> abi.Tensor:
            self.library.call("tensorCreateGraphTensor", handle, byref(tensor))
            return tensor

        def declare(value: Value, name: str, kind: abi.Kind) -> None:
            dtype, shape = declared_type(value)
            data = np.ascontiguousarray(value.data, dtype) if value.is_constant else None
            tensors[value] = register(
                structs.tensor(name, kind, dtype, shape, value.quantization, data)
            )

        # ExecuTorch's QnnBackend binds inputs by these names, and outputs in order of creation.
        for position, value in enumerate(graph.inputs):
            declare(value, f"input_{position}_tensor", abi.Kind.INPUT)
        for position, value in enumerate(graph.outputs):
            declare(value, f"output_{position}_tensor", abi.Kind.OUTPUT)
        for position, op in enumerate(graph.ops):
            for value in (*op.inputs, *op.outputs):
                if value not in tensors:
                    kind = abi.Kind.CONSTANT if value.is_constant else abi.Kind.INTERMEDIATE
                    declare(value, f"tensor_{len(tensors)}", kind)
            inputs, outputs = [tensors[v] for v in op.inputs], [tensors[v] for v in op.outputs]
            config = structs.op(f"{op.type}_{position}", op, inputs, outputs, register)
            # graphAddNode checks nothing, and a wrong shape can crash much later.
            self.library.call("backendValidateOpConfig", self.backend, config)
            self.library.call("graphAddNode", handle, config)
        return tensors


class Context:
    """A loaded context binary."""

    def __init__(self, htp: Htp, binary: ContextBinary) -> None:
        self._htp, self._library, self._binary = htp, htp.library, binary
        self._context = c_void_p()
        source = (htp.backend, htp.device, None, binary.data, len(binary.data))
        try:
            self._library.call("contextCreateFromBinary", *source, byref(self._context), None)
        except EngineError as error:
            if htp.library.last_status in _BAD_BINARY or binary.sdk_version != htp.library.version:
                raise UnreadableBinaryError(str(error)) from error
            raise
        try:
            self._graph = self._library.create("graphRetrieve", self._context, GRAPH_NAME.encode())
        except EngineError:
            self.close()
            raise

    def execute(self, arrays: Sequence[Array]) -> list[Array]:
        structs, binary = Structs(), self._binary

        def bind(ports: Sequence[Port], kind: abi.Kind, buffers: Sequence[Array]) -> Any:
            tensors = (abi.Tensor * len(ports))()
            for position, (port, buffer) in enumerate(zip(ports, buffers, strict=True)):
                # QNN reads past a buffer that is too small; the reshape rules that out.
                data = np.ascontiguousarray(buffer, port.dtype).reshape(port.shape)
                tensors[position] = structs.tensor(
                    port.name, kind, port.dtype, port.shape, port.quantization, data
                )
                tensors[position].id = port.id
            return tensors

        results = [np.zeros(port.shape, port.dtype) for port in binary.outputs]
        inputs = bind(binary.inputs, abi.Kind.INPUT, arrays)
        outputs = bind(binary.outputs, abi.Kind.OUTPUT, results)
        buffers = (inputs, len(inputs), outputs, len(outputs))
        self._library.call("graphExecute", self._graph, *buffers, None, None)
        return results

    def close(self) -> None:
        self._library.try_call("contextFree", self._context, None)


def declared_type(value: Value) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that QNN is told.

    It has no rank 0. Both float types compute in fp16, but some graphs with float16 inputs fail.
    """
    dtype = "float32" if value.dtype == "float16" else value.dtype
    return dtype, tuple(map(int, value.shape)) or (1,)
