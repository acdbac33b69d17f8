"""Quantized activations as XNNPACK's kernels take them: int8, with one scale."""

import math

import numpy as np

from offramp.sdk import Builder, Quantization, Value

SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def as_int8(value: Value, graph: Builder) -> Quantization:
    """The scalar int8 qparams that represent the same real numbers as those of `value`."""
    qparams = value.quantization
    if qparams is None:
        graph.refuse("XNNPACK has no kernel for this mix of floats and integers")
    graph.require(value.dtype in ("int8", "uint8"), f"XNNPACK has no {value.dtype} activations")
    graph.require(qparams.is_per_tensor, "an activation must have one scale")
    shift = 128 * (value.dtype == "uint8")
    graph.require(
        qparams.scale.item() >= SMALLEST_SCALE and -128 <= qparams.zero_point.item() - shift < 128,
        "the scale must be positive, and the zero point in range",
    )
    low, high = (None if end is None else end - shift for end in (qparams.minimum, qparams.maximum))
    scale, zero_point = qparams.scale.reshape(()), np.reshape(qparams.zero_point - shift, ())
    return Quantization(scale=scale, zero_point=zero_point, minimum=low, maximum=high)


def unlimited(qparams: Quantization) -> Quantization:
    """The same scale and zero point, as scalars, over all of int8."""
    return Quantization(scale=qparams.scale.reshape(()), zero_point=qparams.zero_point.reshape(()))


def real_limits(qparams: Quantization) -> tuple[float, float]:
    """The dequantized minimum and maximum, which is how XNNPACK takes a clamp's limits."""
    scale, zero_point = qparams.scale.item(), qparams.zero_point.item()
    low = -math.inf if qparams.minimum is None else scale * (qparams.minimum - zero_point)
    high = math.inf if qparams.maximum is None else scale * (qparams.maximum - zero_point)
    return low, high
