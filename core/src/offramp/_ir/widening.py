"""The float32 copies of weights that are stored in 16 bits."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Mapping

import numpy as np

from offramp._ir.half import widen
from offramp._ir.values import Array, storage_dtype

_CHUNK = 1 << 18


class ScratchFile:
    """Holds the copies in an unnamed temporary file, which is mapped read-only.

    So they are like the weights of a float32 file: once an engine has packed one, its pages can
    leave memory, and a later read brings them back. `sizes` are the bytes to set aside for each
    block. The file is sparse, so only the blocks that are asked for take room.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        pages = [size + -size % mmap.PAGESIZE for size in sizes.values()]
        self._starts = dict(zip(sizes, itertools.accumulate(pages, initial=0), strict=False))
        self._written: set[int] = set()
        with tempfile.TemporaryFile() as file:
            file.truncate(sum(pages))
            self._data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "u1")
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def widened(self, index: int, block: Array, dtype: str) -> Array:
        """The bytes of block `index` as float32. Raises `OSError` if the disk is full."""
        start = self._starts[index]
        if index not in self._written:
            for done in range(0, block.size, _CHUNK):
                wide = widen(block[done : done + _CHUNK].view(storage_dtype(dtype)), dtype)
                if os.pwrite(self._descriptor, wide.data, start + 2 * done) != wide.nbytes:
                    raise OSError("the temporary directory is full")
            self._written.add(index)
            _release(block)
        return self._data[start : start + 2 * block.size]


def _release(block: Array) -> None:
    """Drop the pages of a block that is mapped from a file."""
    whole = block.base
    owner = getattr(getattr(whole, "base", None), "obj", None)
    if isinstance(owner, mmap.mmap) and whole is not None:
        start = block.ctypes.data - whole.ctypes.data
        slack = start % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # The process may have locked its memory.
            owner.madvise(mmap.MADV_DONTNEED, start - slack, block.size + slack)
