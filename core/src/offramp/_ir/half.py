"""Converts between float32 and the two 16-bit float types, without torch."""

from __future__ import annotations

import numpy as np

from offramp._ir.values import Array, Value, storage_dtype

HALF_DTYPES = ("bfloat16", "float16")

# Rounding takes several passes, so it goes by blocks that stay in the cache.
_BLOCK = 1 << 15
_BFLOAT16_NAN = 0x7FC0


def widen(array: Array, dtype: str) -> Array:
    """An array of `dtype` as float32. A bfloat16 array holds its bits."""
    if dtype == "float16":
        return array.astype(np.float32)
    return np.asarray(np.left_shift(array, 16, dtype=np.uint32)).view(np.float32)


def narrow(array: Array, dtype: str) -> Array:
    """A float32 array rounded to `dtype`, to nearest with ties to even, as PyTorch rounds."""
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return array.astype(np.float16)
    flat = array.reshape(-1)
    result = np.empty(flat.size, np.uint16)
    for start in range(0, flat.size, _BLOCK):
        block, rounded = flat[start : start + _BLOCK], result[start : start + _BLOCK]
        bits = block.view(np.uint32)
        carry = bits >> 16
        carry &= 1
        carry += 0x7FFF
        carry += bits
        np.right_shift(carry, 16, out=rounded, casting="unsafe")
        if np.isnan(block.max()):
            rounded[np.isnan(block)] = _BFLOAT16_NAN
    return result.reshape(array.shape)


def narrow_exactly(array: Array, dtype: str) -> Array | None:
    """A float32 array as `dtype`, unless that changes a bit of it."""
    flat = array.reshape(-1)
    result = np.empty(flat.size, storage_dtype(dtype))
    for start in range(0, flat.size, _BLOCK):
        block, kept = flat[start : start + _BLOCK], result[start : start + _BLOCK]
        bits = block.view(np.uint32)
        kept[...] = bits >> 16 if dtype == "bfloat16" else narrow(block, dtype)
        if not np.array_equal(widen(kept, dtype).view(np.uint32), bits):
            return None
    return result.reshape(array.shape)


class Widened(Value):
    """A 16-bit constant as float32. A large one is converted on each read."""

    __slots__ = ("source",)

    def __init__(self, source: Value) -> None:
        super().__init__("float32", source.shape, lambda: widen(source.data, source.dtype))
        self.source = source
