"""Grids for the conversions between floats and quantized integers."""

import torch

from offramp._torch_internals.conformance import quantized_decomposed as ops
from offramp.testing._grids.base import IMAGE, Samples, call, constant, corners, integers, x

# Scale, zero point, min, max and dtype. With the first, halves are ties and 100 saturates.
_PER_TENSOR = [
    (1.0, 40, -128, 127, torch.int8),
    (0.03, 0, -127, 127, torch.int8),
    (0.02, 128, 0, 255, torch.uint8),
]


def _per_channel() -> tuple[object, ...]:
    scales, zero_points = torch.tensor([0.02, 0.05, 0.5]), torch.zeros(3, dtype=torch.int64)
    return constant(scales), constant(zero_points), 1, -127, 127, torch.int8


def quantize() -> Samples:
    for parameters in _PER_TENSOR:
        for given in (x(*IMAGE), corners()):
            yield call(ops.quantize_per_tensor, given, *parameters)
    yield call(ops.quantize_per_channel, x(*IMAGE), *_per_channel())


def dequantize() -> Samples:
    for scale, zero_point, minimum, maximum, dtype in _PER_TENSOR:
        given = integers(*IMAGE, low=minimum, high=maximum + 1).to(dtype)
        yield call(
            ops.dequantize_per_tensor,
            given,
            scale,
            zero_point,
            minimum,
            maximum,
            dtype,
        )
    yield call(
        ops.dequantize_per_channel,
        integers(*IMAGE).to(torch.int8),
        *_per_channel(),
    )


GRIDS = {"Dequantize": dequantize, "Quantize": quantize}
