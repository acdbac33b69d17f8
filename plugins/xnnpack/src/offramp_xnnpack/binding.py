"""ctypes declarations for the part of `xnnpack.h` that the plugin calls."""

import ctypes
import os
from ctypes import c_float, c_int, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from offramp.sdk import EngineError

# The path of another build. It is not a backend option, because options are read from a program's
# file, and a file must not choose which library gets loaded.
LIBRARY_VARIABLE = "OFFRAMP_XNNPACK_LIBRARY"
REMEDY = (
    f"reinstall offramp-xnnpack and leave {LIBRARY_VARIABLE} unset, or set it to the path of a "
    "shared build of XNNPACK's commit 92a7ad50"
)
# Resolve symbols in the library's own dependencies first, even if the process has loaded another
# XNNPACK or ExecuTorch with RTLD_GLOBAL. macOS always does so, and has no such flag.
_LOAD_MODE = ctypes.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0)

MAX_RANK = 6
MAX_CONCATENATED = 5
# The blocks of a 4-bit weight hold a multiple of this many elements.
BLOCK_MULTIPLE = 32
# Kernels may read this many bytes past the end of any buffer.
EXTRA_BYTES = 16
NO_VALUE = 0xFFFFFFFF

# `xnn_datatype`, keyed by the names in `validation.dtypes`.
DATATYPE = {
    "f32": 1,
    "f16": 2,
    "qs8": 3,
    "qu8": 4,
    "bool": 4,
    "qc8": 6,
    "qc32": 7,
    "qc4": 8,
    "qd8": 9,
    "qb4": 12,
}
EXTERNAL_INPUT, EXTERNAL_OUTPUT = 1, 2
TRANSPOSE_B, ALIGN_CORNERS, KEEP_DIMS = 0x1, 0x8, 0x40
BASIC_PROFILING, DONT_SPIN_WORKERS, NO_OPERATOR_FUSION = 0x8, 0x10, 0x80000000


def _enum(names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split()) if name != "-"}


# A dash stands for a member that we do not use.
UNARY = _enum(
    "abs approxgelu bankers_rounding ceiling clamp convert cosine elu exp floor gelu hardswish "
    "leaky_relu log negate reciprocal_square_root sigmoid sine square_root square tanh - - - - sign"
)
BINARY = _enum(
    "add subtract multiply divide maximum minimum copysign squared_difference prelu modulus "
    "atan2 pow"
)
REDUCE = _enum("sum sum_squared mean mean_squared max min")
_STATUS = {
    1: "uninitialized",
    2: "invalid parameter",
    3: "invalid state",
    4: "unsupported parameter",
    5: "unsupported hardware",
    6: "out of memory",
}

# p: pointer, u: uint32_t, i: enum or int32_t, z: size_t, f: float. Each returns an xnn_status.
_TYPES = {"p": c_void_p, "u": c_uint32, "i": c_int32, "z": c_size_t, "f": c_float}
_SIGNATURES = {
    "initialize": "p",
    "create_subgraph": "uu p",
    "delete_subgraph": "p",
    "create_workspace": "p",
    "release_workspace": "p",
    "create_weights_cache_with_size": "z p",
    "finalize_weights_cache": "p i",
    "delete_weights_cache": "p",
    "create_runtime_v4": "pppp u p",
    "reshape_runtime": "p",
    "setup_runtime_v2": "p zp",
    "invoke_runtime": "p",
    "get_runtime_profiling_info": "p i zpp",
    "delete_runtime": "p",
    "define_tensor_value": "p i zp p uu p",
    "define_quantized_tensor_value": "p i if zp p uu p",
    "define_channelwise_quantized_tensor_value_v2": "p i ip zzp p uu p",
    "define_blockwise_quantized_tensor_value": "p i ip zzzp p uu p",
    "define_dynamically_quantized_tensor_value": "p i zzp uu p",
    "define_unary": "p ip uu u",
    "define_binary": "p ip uuu u",
    "define_static_reduce": "p i zp uu u",
    "define_softmax": "p uu u",
    "define_fully_connected": "p ff uuuu u",
    "define_batch_matrix_multiply": "p uuu u",
    "define_convolution_2d": "p uuuu uu uu uu uzz ff uuuu u",
    "define_deconvolution_2d": "p uuuu uu uu uu uu uzz ff uuuu u",
    "define_average_pooling_2d": "p uuuu uu uu ff uu u",
    "define_max_pooling_2d": "p uuuu uu uu uu ff uu u",
    "define_static_resize_bilinear_2d": "p zz uu u",
    "define_static_reshape": "p zp uu u",
    "define_static_transpose": "p zp uu u",
    "define_static_slice": "p zpp uu u",
    "define_static_constant_pad": "p pp f uu u",
    "define_concatenate": "p i zp u u",
}


class ExternalValue(ctypes.Structure):
    _fields_ = (("id", c_uint32), ("data", c_void_p))


def load(path: Path) -> ctypes.CDLL:
    """The library, initialized. Its functions raise `EngineError` instead of returning a status."""
    try:
        library = ctypes.CDLL(str(path), _LOAD_MODE)
        for name, signature in _SIGNATURES.items():
            function = getattr(library, f"xnn_{name}")
            function.argtypes = [_TYPES[code] for code in signature.replace(" ", "")]
            function.restype = c_int
            function.errcheck = _check
    except (OSError, AttributeError) as error:
        raise EngineError(f"{path} does not load as XNNPACK ({error}): {REMEDY}") from None
    library.xnn_initialize(None)
    return library


def _check(status: Any, function: Any, _: Any) -> Any:
    if status:
        raise EngineError(f"XNNPACK's {function.__name__} failed: {_STATUS.get(status, status)}")
    return status


def create(function: Any, *arguments: Any) -> c_void_p:
    """Call a function whose last parameter receives a new handle."""
    handle = c_void_p()
    function(*arguments, ctypes.byref(handle))
    return handle


def size_array(numbers: tuple[int, ...]) -> ctypes.Array[c_size_t]:
    return (c_size_t * MAX_RANK)(*numbers)
