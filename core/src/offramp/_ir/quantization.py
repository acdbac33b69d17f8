"""Quantization parameters, and the arithmetic that plugins need for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantization:
    """`real = scale * (integer - zero_point)`.

    `scale` (float32) and `zero_point` (int32) have the value's rank. On each axis their size
    divides the value's: 1 shares them along the axis, the full size is per channel, and anything
    between is block-wise. `bits` may be less than the dtype's width; the data is not packed.

    An op that writes the value must keep it within `minimum` and `maximum`, which are None where
    the dtype's own limit is meant. A ReLU or clamp before the quantize has been folded into them.
    """

    scale: NDArray[Any]
    zero_point: NDArray[Any]
    bits: int = 8
    minimum: int | None = None
    maximum: int | None = None

    @property
    def is_per_tensor(self) -> bool:
        """Whether there is one scale and one zero point."""
        return self.scale.size == 1 and self.zero_point.size == 1

    def is_per_channel(self, axis: int) -> bool:
        """Whether the scale varies along no other axis than this. Also true per tensor."""
        return bool(self.scale.size == self.scale.shape[axis])

    def is_same_as(self, other: Quantization) -> bool:
        """Whether both are per tensor and alike, so that moving integers between them is a copy."""

        def key(q: Quantization) -> tuple[object, ...]:
            return q.scale.item(), q.zero_point.item(), q.bits, q.minimum, q.maximum

        return self.is_per_tensor and other.is_per_tensor and key(self) == key(other)

    def integer_range(self, dtype: str) -> tuple[int, int]:
        """`minimum` and `maximum`, with the limits of `dtype` in place of None."""
        limits = np.iinfo(dtype)
        low = limits.min if self.minimum is None else self.minimum
        return low, limits.max if self.maximum is None else self.maximum

    def quantize(self, real: NDArray[Any], dtype: str) -> NDArray[Any]:
        """The nearest integers, with ties to even."""
        low, high = self.integer_range(dtype)
        scale, zero_point = (
            _expand_blocks(part, real.shape) for part in (self.scale, self.zero_point)
        )
        with np.errstate(all="ignore"):
            rounded = np.rint(real * (1 / scale)) + zero_point
            return np.asarray(np.clip(rounded, low, high)).astype(dtype)

    def dequantize(self, integers: NDArray[Any]) -> NDArray[np.float32]:
        """The real values of quantized integers."""
        scale, zero = (
            _expand_blocks(part, integers.shape) for part in (self.scale, self.zero_point)
        )
        return np.asarray(np.subtract(integers, zero, dtype=np.float32) * scale)


def _expand_blocks(part: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Block-wise parameters, repeated until they broadcast."""
    for axis, (count, size) in enumerate(zip(part.shape, shape, strict=True)):
        if count not in (1, size):
            part = part.repeat(size // count, axis)
    return part


def pack_int4(integers: NDArray[Any]) -> NDArray[np.uint8]:
    """Integers from -8 to 7, each plus 8, two to a byte along the last axis, low half first.

    A weight that two backends pack in this way is stored once.
    """
    shifted = (integers + 8).astype(np.uint8)
    return np.asarray(shifted[..., 0::2] | (shifted[..., 1::2] << 4))
