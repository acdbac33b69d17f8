"""Imports OpenVINO without its telemetry, asks what a device can do, and survives `fork`."""

import ctypes
import functools
import importlib
import os
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from offramp.sdk import Array

PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_CONVERTER = "openvino.tools.ovc"


def _import_openvino() -> Any:
    """The model converter sends a telemetry event as it loads, so it waits until it is used."""
    if "openvino" in sys.modules or _CONVERTER in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        module = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]

    def load_converter(name: str) -> Any:
        if name not in ("convert_model", "tools"):
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        vars(module)["convert_model"] = importlib.import_module(_CONVERTER).convert_model
        return vars(module)[name]

    vars(module)["__getattr__"] = load_converter
    return module


ov = _import_openvino()
_factory = ov.utils.node_factory.NodeFactory("opset13")
# The objects that hold OpenVINO's compiled models and requests, and so its threads.
owners: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def core() -> Any:
    return ov.Core()


def node(type: str, /, *inputs: Any, **attributes: Any) -> Any:
    """The first result of a new operation. Python numbers become float32, and lists int64."""
    dtypes = {int: np.float32, float: np.float32, list: np.int64}
    operands = [
        constant(np.array(x, dtypes[x.__class__])) if x.__class__ in dtypes else x for x in inputs
    ]
    made = _factory.create(type, operands, attributes)
    if type == "Divide":  # Or it becomes a product with the reciprocal, and 41 / 41 is below 1.
        made.get_rt_info()["nonconvertable_divide_0"] = ""
    return made.output(0)


def is_nan(x: Any) -> Any:
    """On AVX2, a fused IsNaN or IsInf overwrites its operand."""
    return node("NotEqual", x, x)


def constant(array: Array) -> Any:
    return ov.op.Constant(array).output(0)


def tensor(array: Array) -> Any:
    """Shares the array's memory. OpenVINO wants it writable, even where it only reads."""
    if not array.flags.writeable:
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return ov.Tensor(array, shared_memory=True)


def half_precisions(device: str) -> list[str]:
    """The 16-bit float types that the device has arithmetic for."""
    found = core().get_property(device, "OPTIMIZATION_CAPABILITIES")
    return [name for name, flag in (("bfloat16", "BF16"), ("float16", "FP16")) if flag in found]


@functools.cache
def saturates(device: str) -> bool:
    """Whether int8 kernels add pairs of products in 16 bits, as they do on x86 without VNNI."""
    if device != "CPU":
        return False
    x = ov.op.Parameter(ov.Type.f32, ov.Shape([1, 16, 4, 4]))
    weight = node("Convert", constant(np.full((16, 16, 1, 1), 127, "int8")), destination_type="f32")
    window = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}
    quantized = node("FakeQuantize", x.output(0), 0, 255, 0, 255, levels=256)
    model = ov.Model([node("Convolution", quantized, node("Multiply", weight, 2), **window)], [x])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = core().compile_model(model, device, {**settings, "INFERENCE_NUM_THREADS": 1})
    return bool(compiled(np.full((1, 16, 4, 4), 255, "float32"))[0].min() < 16 * 255 * 127 * 2)


def _before_fork() -> None:
    """OpenVINO reuses idle thread pools, whose threads a child lacks. Freeing a Core drops them."""
    if core.cache_info().currsize:
        ov.Core().get_property("CPU", "FULL_DEVICE_NAME")


def _after_fork() -> None:
    """Never free what the child inherits, even at exit: that would join the parent's threads."""
    for owner in owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
