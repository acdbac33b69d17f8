"""XNNPACK's own timings, by the node that each operator came from."""

import ctypes
from collections import deque
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any

from offramp.sdk import EngineError, OpTime
from offramp_xnnpack.sizing import SizedGraph
from offramp_xnnpack.validation.shapes import BIASED

_COUNT, _NAMES, _MICROSECONDS = range(3)
_LONGEST_NAME = 256


def read_times(library: ctypes.CDLL, runtime: c_void_p, sized: SizedGraph) -> list[OpTime]:
    """With XNNPACK's optimizer off, its operators are our nodes, in their order.

    The type of an fp16 operation ends in "_fp16". For a layer, XNNPACK's own name must say so.
    """

    def read(what: int, into: c_size_t | ctypes.Array[Any]) -> None:
        needed = ctypes.byref(c_size_t())
        size = ctypes.sizeof(into)
        library.xnn_get_runtime_profiling_info(runtime, what, size, ctypes.byref(into), needed)

    count = c_size_t()
    read(_COUNT, count)
    names = ctypes.create_string_buffer(count.value * _LONGEST_NAME)
    microseconds = (c_uint64 * count.value)()
    read(_NAMES, names)
    read(_MICROSECONDS, microseconds)

    waiting, times = deque(sized.nodes), []
    for name, elapsed in zip(names.raw.split(b"\0"), microseconds, strict=False):
        if not waiting:
            break
        op, node = waiting[0]
        # XNNPACK may or may not fold dynamic quantization into the operator that follows.
        if node.dynamic_axes and name.startswith(b"Convert"):
            times.append(OpTime(type="convert", origin=op.origin, seconds=elapsed / 1e6))
        else:
            on_fp16 = op.inputs[0].dtype == op.outputs[0].dtype == "float16"
            is_fp16 = b"F16" in name if op.type in BIASED else on_fp16
            kind = f"{op.type}_fp16" if is_fp16 else op.type
            times.append(OpTime(type=kind, origin=op.origin, seconds=elapsed / 1e6))
            waiting.popleft()
    if waiting or len(times) != count.value:
        raise EngineError("this build of XNNPACK rewrote the graph, so its profile cannot be read")
    return times
