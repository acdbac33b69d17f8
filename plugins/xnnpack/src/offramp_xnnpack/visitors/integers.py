"""Quantized activations as XNNPACK's kernels take them: int8, with one scale."""

import math
from dataclasses import replace

import numpy as np

from offramp.sdk import Builder, Quantization, Value

# Visitors work on bools as floats and on uint8 as int8. They convert both ways without loss.
DISGUISED = ("bool", "uint8")
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def signed(value: Value, graph: Builder) -> Quantization:
    """How int8 stands for the same reals as the value's integers do."""
    how = value.quantization
    if how is None:
        graph.refuse("XNNPACK has no kernel for this mix of floats and integers")
    graph.require(value.dtype in ("int8", "uint8"), f"XNNPACK has no {value.dtype} activations")
    graph.require(how.is_per_tensor, "an activation must have one scale")
    shift = 128 * (value.dtype == "uint8")
    graph.require(
        how.scale.item() >= SMALLEST_SCALE and -128 <= how.zero_point.item() - shift < 128,
        "the scale must be positive, and the zero point in range",
    )
    low, high = (None if end is None else end - shift for end in (how.minimum, how.maximum))
    zero_point = np.asarray(how.zero_point - shift)
    return Quantization(scale=how.scale, zero_point=zero_point, minimum=low, maximum=high)


def unlimited(how: Quantization) -> Quantization:
    return replace(how, minimum=None, maximum=None)


def real_limits(how: Quantization) -> tuple[float, float]:
    """XNNPACK takes the limits of a clamp as reals."""
    scale, zero_point = how.scale.item(), how.zero_point.item()
    low = -math.inf if how.minimum is None else scale * (how.minimum - zero_point)
    high = math.inf if how.maximum is None else scale * (how.maximum - zero_point)
    return low, high
