"""The binding of Exynos AI LiteCore, Samsung's host SDK. Only the compiler's child runs this.

One library records a graph and serializes it; the other compiles those bytes to an NNC model.
Both formats are closed.
"""

import contextlib
import ctypes
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from offramp.sdk import Array, EngineError, OfframpError, Op, Subgraph, Value
from offramp_enn.validation.dtypes import QUANT_DTYPE, qparams
from offramp_enn.validation.shapes import dims


class _Parameter(ctypes.Structure):
    """Samsung's `ParamWrapper`. `size` counts elements."""

    _fields_ = (("size", c_uint32), ("data", c_void_p), ("is_scalar", c_bool), ("type", c_int32))


class _Model(ctypes.Structure):
    """Samsung's `NNCBuffer`."""

    _fields_ = (("address", c_void_p), ("size", c_uint32))


_Ids = POINTER(c_uint64)
_Sizes = POINTER(c_int32)
_Handle = c_void_p
_Status = c_int32

# For each library, each function's result and then its arguments.
LIBRARIES: dict[str, dict[str, list[Any]]] = {
    "libgraph_wrapper.so": {
        "create_graph": [_Handle, c_char_p],
        "define_tensor": [_Status, _Handle, _Ids, c_char_p, _Sizes, c_uint32, c_char_p, c_char_p],
        "set_data_for_constant_tensor": [_Status, _Handle, c_uint64, c_void_p, c_uint64],
        "set_quantize_param_for_tensor": [
            _Status,
            _Handle,
            c_uint64,
            c_char_p,
            *[POINTER(_Parameter)] * 2,
        ],
        "define_op_node": [_Status, _Handle, _Ids, c_char_p, c_char_p, *[_Ids, c_uint32] * 2],
        "add_op_parameter": [_Status, _Handle, c_uint64, c_char_p, POINTER(_Parameter)],
        "set_graph_input_tensors": [_Status, _Handle, _Ids, c_uint32],
        "set_graph_output_tensors": [_Status, _Handle, _Ids, c_uint32],
        "finish_build_graph": [_Status, _Handle],
        "serialize": [_Status, _Handle, POINTER(c_void_p), POINTER(c_uint64)],
        "release_graph": [None, _Handle],
    },
    "libgraphgen_api.so": {
        "graphgen_create": [_Handle],
        "graphgen_initialize_context": [_Status, _Handle, c_int32],
        "graphgen_generate": [_Status, _Handle, c_void_p, c_uint32, POINTER(POINTER(_Model))],
        "graphgen_release_buffer": [_Status, _Handle, POINTER(_Model)],
        "graphgen_release": [None, _Handle],
    },
}
REQUIREMENTS = "The SDK needs Android, or x86-64 Linux as new as the Ubuntu that it was built for."
_TYPE_CODES = {"int32": 4, "uint8": 10, "bool": 11, "float64": 12, "float32": 13}
# The compiler takes the graph's length in 32 bits, and `ctypes.string_at` a signed one.
_MAX_BYTES = 2**31 - 1

# Samsung's backends for ExecuTorch and LiteRT give these other names, so both are sent.
_ALIASES = {("CONV2D", "groups"): "group", ("CAST", "out_dtype"): "to"}
# ExecuTorch ignores the status of `add_op_parameter`, so the SDK may reject a key that it sends.
# That is harmless for these, which repeat what the tensors or the next operation say.
_REDUNDANT = {
    *("in_channels", "out_channels", "out_dtype", "quant_dtype", "scales", "zero_points"),
    *("new_shape", "constant_index", "normalize_shape", "param_num", "activation"),
}


def _is_redundant(op: Op, key: str) -> bool:
    """Whether the operation means the same without this parameter."""
    item = op.attributes[key]
    if key == "groups":
        return item == 1 or op.type == "DWCONV2D"
    # ExecuTorch 1.5 sent neither: it meant the last axis, and both of TopK's results.
    is_default = (key == "axis" and op.type in ("RMSNORM", "TopK")) or item == "both"
    return is_default or key in _REDUNDANT


class _Sdk:
    """The functions of the SDK's two libraries."""

    def __init__(self, directory: Path) -> None:
        self.functions: dict[str, Any] = {}
        for file, signatures in LIBRARIES.items():
            try:
                library = ctypes.CDLL(str(directory / file))
                for name, (result, *arguments) in signatures.items():
                    function = self.functions[name] = library[name]
                    function.restype, function.argtypes = result, arguments
            except (OSError, AttributeError) as error:
                # Not an EngineError, which would blame the model's nodes.
                raise OfframpError(
                    f"cannot load Samsung's {file}: {error}. {REQUIREMENTS}"
                ) from None

    def call(self, name: str, *arguments: Any, about: str = "the partition") -> None:
        if status := self.functions[name](*arguments):
            raise EngineError(f"Samsung's compiler rejected {about}: {name} returned {status}")

    def create(self, name: str, *arguments: Any) -> int:
        handle: int | None = self.functions[name](*arguments)
        if not handle:
            raise OfframpError(f"Samsung's compiler cannot start: {name} failed")
        return handle


class _Recorder:
    """Replays a graph into the SDK's."""

    def __init__(self, sdk: _Sdk, handle: int) -> None:
        self._sdk = sdk
        self._handle = handle
        self._ids: dict[Value, int] = {}
        self._float_ends: set[Value] = set()
        # The SDK may keep pointers to parameters and constants until it has serialized the graph.
        self._keep_alive: list[object] = []

    def serialize(self, graph: Subgraph) -> bytes:
        self._float_ends = {op.inputs[0] for op in graph.ops if op.type == "QUANTIZE"}
        self._float_ends |= {op.outputs[0] for op in graph.ops if op.type == "DEQUANTIZE"}
        inputs = self._tensors(graph.inputs)
        for position, op in enumerate(graph.ops):
            self._op(f"op{position}_{op.origin}", op)
        self._call("set_graph_input_tensors", *inputs)
        self._call("set_graph_output_tensors", *self._tensors(graph.outputs))
        self._call("finish_build_graph")
        address, size = c_void_p(), c_uint64()
        self._call("serialize", byref(address), byref(size))
        return _copied(address.value, size.value, "serialized graph")

    def _call(self, name: str, *arguments: Any, about: str = "the partition") -> None:
        self._keep_alive += arguments
        self._sdk.call(name, self._handle, *arguments, about=about)

    def _tensors(self, values: tuple[Value, ...]) -> tuple[Any, int]:
        return (c_uint64 * len(values))(*map(self._tensor, values)), len(values)

    def _tensor(self, value: Value) -> int:
        if value not in self._ids:
            id_, shape = c_uint64(), dims(value)
            name, dtype = b"tensor%d" % len(self._ids), value.dtype.upper().encode()
            sizes, layout = (
                (c_int32 * len(shape))(*shape),
                b"NCHW" if value.rank == 4 else b"UNDEFINED",
            )
            about = f"a {value}"
            self._call(
                "define_tensor", byref(id_), name, sizes, len(shape), dtype, layout, about=about
            )
            if value.quantization or value in self._float_ends:
                # As in ExecuTorch, the float side of a conversion has no kind and a scale of 1.
                kind = QUANT_DTYPE.encode() if value.quantization else b""
                numbers = qparams(value) if value.quantization else ([1.0], [0])
                scales, zero_points = map(self._parameter, numbers)
                self._call(
                    "set_quantize_param_for_tensor", id_, kind, scales, zero_points, about=about
                )
            if value.is_constant:
                data = np.ascontiguousarray(value.data)
                self._call(
                    "set_data_for_constant_tensor", id_, data.ctypes, data.nbytes, about=about
                )
            self._ids[value] = id_.value
        return self._ids[value]

    def _op(self, name: str, op: Op) -> None:
        id_, about = c_uint64(), f"{op.type} (from {op.origin})"
        operands = (*self._tensors(op.inputs), *self._tensors(op.outputs))
        self._call(
            "define_op_node", byref(id_), name.encode(), op.type.encode(), *operands, about=about
        )
        for key, item in op.attributes.items():
            if key == "attention":  # Only the simulator reads it.
                continue
            parameter = self._parameter(item, wide=key == "upsampling_factor")
            names = [key]
            if (op.type, key) in _ALIASES and item != 1:
                names.append(_ALIASES[op.type, key])
            add = self._sdk.functions["add_op_parameter"]
            statuses = [add(self._handle, id_, name, parameter) for name in self._kept(names)]
            if all(statuses) and not _is_redundant(op, key):
                raise EngineError(
                    f"Samsung's compiler rejected {key} of {about}: add_op_parameter returned "
                    f"{statuses[0]}"
                )

    def _kept(self, names: list[str]) -> list[bytes]:
        encoded = [name.encode() for name in names]
        self._keep_alive += encoded
        return encoded

    def _parameter(self, item: Any, *, wide: bool = False) -> object:
        """A pointer to `item` in the width that the SDK takes. A string has no terminator."""
        data: Array
        if isinstance(item, str):
            data = np.frombuffer(item.encode(), np.uint8)
        else:
            widths = {"b": "bool", "i": "int32", "f": "float64" if wide else "float32"}
            data = np.array(item, widths[np.array(item).dtype.kind])
        pointer = byref(
            _Parameter(data.size, data.ctypes.data, not data.ndim, _TYPE_CODES[data.dtype.name])
        )
        self._keep_alive += data, pointer
        return pointer


def _copied(address: int | None, size: int, what: str) -> bytes:
    if not address or not 0 < size <= _MAX_BYTES:
        raise EngineError(f"Samsung's compiler gave a {what} of {size} bytes: 1 byte to 2 GiB fit")
    return ctypes.string_at(address, size)


def loader_errors(directory: Path) -> list[str]:
    """What the loader says about each of the SDK's libraries that lacks something."""
    errors = []
    for path in sorted(directory.glob("*.so")):
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            # A library may count on symbols of the one that loads it.
            if "symbol" not in str(error).replace(str(directory), ""):
                errors.append(f"{path.name}: {error}")
    return errors


def generate(directory: Path, graph: Subgraph, chipset: int) -> bytes:
    """Compile a checked graph to an NNC model, with the libraries in `directory`."""
    sdk = _Sdk(directory)
    with contextlib.ExitStack() as owned:
        compiler = sdk.create("graphgen_create")
        owned.callback(sdk.functions["graphgen_release"], compiler)
        if status := sdk.functions["graphgen_initialize_context"](compiler, chipset):
            raise OfframpError(
                f"Samsung's SDK cannot compile for the chipset E{chipset} (status {status}): "
                "choose another, or a newer SDK"
            )
        handle = sdk.create("create_graph", b"")
        recorder = _Recorder(sdk, handle)
        try:
            serialized = recorder.serialize(graph)
        finally:
            sdk.functions["release_graph"](handle)
        model = POINTER(_Model)()
        sdk.call("graphgen_generate", compiler, serialized, len(serialized), byref(model))
        if not model:
            raise EngineError("Samsung's compiler gave no model")
        owned.callback(sdk.functions["graphgen_release_buffer"], compiler, model)
        return _copied(model.contents.address, model.contents.size, "model")
