"""The layouts and numbers of QNN's C interface, version 2, on 64-bit Linux."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_float,
    c_int32,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum

API_MAJOR = 2
UNDEFINED = 0x7FFFFFFF
LOG_ERRORS = 1
OP_PACKAGE = b"qti.aisw"
DTYPES = {
    "bool": 0x508,
    "float32": 0x232,
    "int32": 0x32,
    "int64": 0x64,
    "uint32": 0x132,
}
QUANTIZED_DTYPES = {"int8": 0x308, "int32": 0x332, "uint8": 0x408, "uint16": 0x416}


class Kind(IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERMEDIATE = 3
    CONSTANT = 4


class ScaleOffset(Structure):
    """`real = scale * (integer + offset)`, so the offset is minus the zero point."""

    _fields_ = (("scale", c_float), ("offset", c_int32))


class PerAxis(Structure):
    _fields_ = (("axis", c_int32), ("count", c_uint32), ("entries", POINTER(ScaleOffset)))


class Encoding(Union):
    _fields_ = (("per_tensor", ScaleOffset), ("per_axis", PerAxis), ("_widest", c_uint64 * 4))


class Quantization(Structure):
    _fields_ = (("defined", c_uint32), ("is_per_axis", c_uint32), ("encoding", Encoding))


class Tensor(Structure):
    """Version 1, with room for the fields of version 2."""

    _fields_ = (
        ("version", c_uint32),
        ("_padding", c_uint32),
        ("id", c_uint32),
        ("name", c_char_p),
        ("kind", c_uint32),
        ("format", c_uint32),
        ("dtype", c_uint32),
        ("quantization", Quantization),
        ("rank", c_uint32),
        ("dims", c_void_p),
        ("memory", c_uint32),
        ("data", c_void_p),
        ("size", c_uint32),
        ("_version_2", c_uint64 * 3),
    )


class Number(Union):
    _fields_ = (
        ("bool", c_uint8),
        ("float32", c_float),
        ("int32", c_int32),
        ("uint32", c_uint32),
        ("_widest", c_uint64),
    )


class Scalar(Structure):
    _fields_ = (("dtype", c_uint32), ("value", Number))


class ParamValue(Union):
    _fields_ = (("scalar", Scalar), ("tensor", Tensor))


class Param(Structure):
    _fields_ = (("is_tensor", c_uint32), ("name", c_char_p), ("value", ParamValue))


class OpConfig(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
    )


class Config(Structure):
    """An entry of a configuration list. Option 0 points at a struct of the HTP backend's own."""

    _fields_ = (("option", c_uint32), ("custom", c_void_p))


class Provider(Structure):
    _fields_ = (
        ("backend", c_uint32),
        ("name", c_char_p),
        ("api_version", c_uint32 * 3),
        ("backend_version", c_uint32 * 3),
        ("functions", c_void_p * 49),
    )


class ChipInfo(Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("vtcm_mb", c_uint64),
        ("soc", c_uint32),
        ("_features", c_uint8 * 2),
        ("hexagon", c_uint32),
    )


class DeviceInfo(Structure):
    _fields_ = (("_unused", c_uint64 * 4), ("chip", POINTER(ChipInfo)))


class PlatformInfo(Structure):
    _fields_ = (("_version", c_uint64), ("count", c_uint32), ("devices", POINTER(DeviceInfo)))


class Infrastructure(Structure):
    """The HTP backend's functions for performance votes."""

    _fields_ = (
        ("kind", c_uint32),
        ("create_id", CFUNCTYPE(c_uint64, c_uint32, c_uint32, c_void_p)),
        ("destroy_id", CFUNCTYPE(c_uint64, c_uint32)),
        ("set_config", CFUNCTYPE(c_uint64, c_uint32, c_void_p)),
    )


# An option's number, then its 32-bit fields, of which there are at most 16 today.
PowerConfig = c_uint32 * 32

# Takes a printf format, the level, a time stamp and a va_list.
LogCallback = CFUNCTYPE(None, c_char_p, c_uint32, c_uint64, c_void_p)

_P = c_void_p
# Each function's place in the provider's table, and its arguments. All return a 64-bit status.
FUNCTIONS: dict[str, tuple[int, tuple[type, ...]]] = {
    "backendCreate": (1, (_P, _P, _P)),
    "backendGetBuildId": (4, (_P,)),
    "backendValidateOpConfig": (7, (_P, OpConfig)),
    "contextCreate": (9, (_P, _P, _P, _P)),
    "contextGetBinarySize": (11, (_P, _P)),
    "contextGetBinary": (12, (_P, _P, c_uint64, _P)),
    "contextCreateFromBinary": (13, (_P, _P, _P, _P, c_uint64, _P, _P)),
    "contextFree": (14, (_P, _P)),
    "graphCreate": (15, (_P, c_char_p, _P, _P)),
    "graphAddNode": (18, (_P, OpConfig)),
    "graphFinalize": (19, (_P, _P, _P)),
    "graphRetrieve": (20, (_P, c_char_p, _P)),
    "graphExecute": (21, (_P, _P, c_uint32, _P, c_uint32, _P, _P)),
    "tensorCreateGraphTensor": (24, (_P, _P)),
    "logCreate": (25, (LogCallback, c_uint32, _P)),
    "deviceGetPlatformInfo": (37, (_P, _P)),
    "deviceFreePlatformInfo": (38, (_P, _P)),
    "deviceGetInfrastructure": (39, (_P,)),
    "deviceCreate": (40, (_P, _P, _P)),
}
