"""The constants of a program, each stored once."""

from __future__ import annotations

import math
import os
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

import numpy as np

from offramp._errors import FormatError
from offramp._ir.half import HALF_DTYPES, narrow_exactly, widen
from offramp._ir.values import Array, storage_dtype

if TYPE_CHECKING:
    from offramp._ir.widening import ScratchFile

ALIGNMENT = 64
# Vector kernels read past the end of a buffer.
TAIL_PADDING = 128
_CHUNK = 1 << 16
# Blocks are padded to 64 bytes, so narrowing a smaller array would save nothing.
_MIN_NARROWED = 32


class Weights:
    """Numbered blocks of bytes that all the partitions of a program share.

    Each block is read-only, starts on a 64-byte boundary, is followed by 128 readable bytes, and
    lives as long as any array taken from it. The float32 weights of a half-precision model are
    stored in 16 bits where that is exact, and `get` converts them back.
    """

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._checksums: list[int] = []
        self._known: dict[int, int] = {}
        # Set if the blocks are mapped from a file, which another process could overwrite.
        self._file_guard: Callable[[], AbstractContextManager[None]] | None = None
        # Whether `add` tries to store float32 data in 16 bits.
        self._narrows = False
        # The 16-bit dtype of each block that can also be read as float32.
        self._narrowed: dict[int, str] = {}
        self._wide: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._scratch: ScratchFile | None = None

    @classmethod
    def _of(
        cls,
        blocks: Sequence[Array],
        checksums: Sequence[int],
        file_guard: Callable[[], AbstractContextManager[None]] | None = None,
        narrowed: Mapping[int, str] | None = None,
        narrows: bool = False,
    ) -> Weights:
        weights = cls()
        weights._narrowed, weights._narrows = dict(narrowed or {}), narrows
        weights._file_guard = file_guard
        weights._blocks, weights._checksums = list(blocks), list(checksums)
        weights._known = {checksum: index for index, checksum in enumerate(checksums)}
        return weights

    def _copy(self) -> Weights:
        """A store with the same blocks under the same numbers, to which more can be added."""
        return Weights._of(self._blocks, self._checksums, None, self._narrowed, self._narrows)

    def _unchanged(self) -> AbstractContextManager[None]:
        """Read the blocks inside this. Raises `FormatError` if their file has been overwritten."""
        return self._file_guard() if self._file_guard else nullcontext()

    def __contains__(self, array: Array) -> bool:
        """Whether a block has these bytes, so that `add` would store nothing."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        known = self._known.get(zlib.crc32(data.data))
        return known is not None and _equal(self._blocks[known], data)

    def add(self, array: Array) -> int:
        """Store a copy of `array` in C order, unless its bytes are there. Returns its number."""
        if self._narrows and array.dtype == np.float32 and array.size >= _MIN_NARROWED:
            array = np.ascontiguousarray(array)
            for dtype in HALF_DTYPES:
                if (narrow := narrow_exactly(array, dtype)) is not None:
                    index = self._add(narrow)
                    if self._narrowed.setdefault(index, dtype) == dtype:
                        return index
        return self._add(array)

    def _add(self, array: Array) -> int:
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
        """Block `index` as an array. Raises `FormatError` unless it fits.

        Arrays of one block share their memory. Only a block that `add` narrowed needs a copy.
        """
        storage = storage_dtype(dtype)
        if 0 <= index < len(self._blocks) and all(size >= 0 for size in shape):
            block, wanted = self._blocks[index], math.prod(shape) * storage.itemsize
            if wanted == block.size:
                return block.view(storage).reshape(shape)
            if wanted == 2 * block.size and index in self._narrowed:
                return self._widened(index).view(storage).reshape(shape)
        raise FormatError(f"weight {index} does not hold a {dtype}{list(shape)}")

    def _widened(self, index: int) -> Array:
        block, dtype = self._blocks[index], self._narrowed[index]
        room = self._wide.get(index)
        if room is None and self._file_guard and hasattr(os, "pwrite"):
            from offramp._ir.widening import ScratchFile

            # Without a temporary directory that has room, the copy stays in memory.
            with suppress(OSError):
                self._scratch = self._scratch or ScratchFile(
                    {i: 2 * self._blocks[i].size + TAIL_PADDING for i in self._narrowed}
                )
                return self._scratch.widened(index, block, dtype)
        if room is None:
            # Arrays that are taken from the copy refer to its base, so that is what stays alive.
            room = aligned_copy(widen(block.view(storage_dtype(dtype)), dtype)).base
            assert room is not None
            room.flags.writeable = False
            self._wide[index] = room
        start = -room.ctypes.data % ALIGNMENT
        return room[start : start + 2 * block.size]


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
