"""The constants of a program, each stored once."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from offramp._errors import FormatError
from offramp._ir.values import Array, storage_dtype

ALIGNMENT = 64
# Vector kernels read past the end of a buffer.
TAIL_PADDING = 128
_CHUNK = 1 << 16


class Weights:
    """Numbered blocks of bytes that all the partitions of a program share.

    Each block is read-only, starts on a 64-byte boundary, is followed by 128 readable bytes, and
    lives as long as any array taken from it.
    """

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._checksums: list[int] = []
        self._known: dict[int, int] = {}
        # Set if the blocks are mapped from a file, which another process could overwrite.
        self._file_guard: Callable[[], AbstractContextManager[None]] | None = None

    @classmethod
    def _of(
        cls,
        blocks: Sequence[Array],
        checksums: Sequence[int],
        file_guard: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> Weights:
        weights = cls()
        weights._file_guard = file_guard
        weights._blocks, weights._checksums = list(blocks), list(checksums)
        weights._known = {checksum: index for index, checksum in enumerate(checksums)}
        return weights

    def _copy(self) -> Weights:
        """A store with the same blocks under the same numbers, to which more can be added."""
        return Weights._of(self._blocks, self._checksums)

    def _unchanged(self) -> AbstractContextManager[None]:
        """Read the blocks inside this. Raises `FormatError` if their file has been overwritten."""
        return self._file_guard() if self._file_guard else nullcontext()

    def add(self, array: Array) -> int:
        """Store a copy of `array` in C order, unless its bytes are there. Returns its number."""
        in_order = array.flags.c_contiguous and array.dtype.isnative
        data = array.reshape(-1).view(np.uint8) if in_order else aligned_copy(array)
        checksum = zlib.crc32(data.data)
        known = self._known.get(checksum)
        if known is not None and _equal(self._blocks[known], data):
            return known
        self._known[checksum] = len(self._blocks)
        self._blocks.append(aligned_copy(data) if in_order else data)
        self._checksums.append(checksum)
        return len(self._blocks) - 1

    def get(self, index: int, dtype: str, shape: Sequence[int]) -> Array:
        """Block `index` as an array, without a copy. Raises `FormatError` unless it fits."""
        storage = storage_dtype(dtype)
        if (
            not 0 <= index < len(self._blocks)
            or any(size < 0 for size in shape)
            or math.prod(shape) * storage.itemsize != self._blocks[index].size
        ):
            raise FormatError(f"weight {index} does not hold a {dtype}{list(shape)}")
        return self._blocks[index].view(storage).reshape(shape)


def aligned_copy(array: Array) -> Array:
    """The array's bytes as a block."""
    room = np.zeros(array.nbytes + ALIGNMENT + TAIL_PADDING, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    block = room[start : start + array.nbytes]
    block.view(array.dtype.newbyteorder("=")).reshape(array.shape)[...] = array
    block.flags.writeable = False
    return block


def _equal(a: Array, b: Array) -> bool:
    """Compares in chunks, to avoid a temporary as large as the arrays."""
    chunks = (slice(start, start + _CHUNK) for start in range(0, a.size, _CHUNK))
    return a.size == b.size and all(np.array_equal(a[chunk], b[chunk]) for chunk in chunks)
