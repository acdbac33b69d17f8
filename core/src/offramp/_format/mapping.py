"""Maps a file's weights into memory, and notices when the file is overwritten under them."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from offramp._errors import FormatError
from offramp._format.schema import Extent
from offramp._ir.values import Array

if sys.platform == "linux":
    import fcntl

_WRITER_WAIT_SECONDS = 1.0


def release_pages(array: Array) -> None:
    """Frees the memory of a weight that lies in a mapped file, once an engine has its own copy.

    The array stays valid: a later read brings its pages back. Other arrays are left alone.
    """
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if sys.platform != "win32" and isinstance(owner, mmap.mmap):
        whole = np.frombuffer(owner, np.uint8)
        start = array.ctypes.data - whole.ctypes.data
        slack = start % mmap.PAGESIZE
        if not whole.flags.writeable:
            with contextlib.suppress(OSError):  # The process may have locked its memory.
                owner.madvise(mmap.MADV_DONTNEED, start - slack, array.nbytes + slack)


class MappedFile:
    """The data section of an open file, from its current position on.

    `cp` writes into the very pages that are mapped: a reader would see another model's weights,
    or die of SIGBUS past the new end. So read `data` only inside `unchanged()`.
    """

    def __init__(self, file: BinaryIO, name: str, weights: Sequence[Extent]) -> None:
        self._name, self._weights = name, weights
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self._overwritten = self._was_leased = False
        whole = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self.data: Array = np.frombuffer(whole, np.uint8)[file.tell() :]

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises `FormatError`, before and after the block, if the weights have changed."""
        lease = self._lease()
        try:
            self._check()
            yield
        finally:
            if sys.platform == "linux" and lease is not None:
                # Closing is not enough if a fork has copied the descriptor meanwhile.
                with contextlib.suppress(OSError):
                    fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                os.close(lease)
        self._check()

    def _lease(self) -> int | None:
        """A descriptor that makes writers wait in `open`. Linux grants it to the file's owner."""
        if sys.platform != "linux":
            return None
        deadline = time.monotonic() + _WRITER_WAIT_SECONDS
        while True:
            lease = None
            try:
                # A lease belongs to an open file, so each thread and process opens its own.
                lease = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
                # A waiting writer sends a signal. SIGIO would end the process; SIGURG is ignored.
                fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                self._was_leased = True
                return lease
            except OSError as error:
                if lease is not None:
                    os.close(lease)
                # A writer that has just opened the file may be about to truncate it: let it finish.
                new_writer = self._was_leased and isinstance(error, BlockingIOError)
                if not new_writer or time.monotonic() > deadline:
                    self._was_leased = False
                    return None
                time.sleep(0.001)

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _check(self) -> None:
        stamp = self._current_stamp()
        if stamp != self._stamp and not self._overwritten:
            # `touch`, `chmod` and a rename change the stamp too, so the checksums decide.
            self._overwritten = stamp[0] != self._stamp[0] or any(
                zlib.crc32(self.data[w.offset : w.offset + w.size].data) != w.checksum
                for w in self._weights
            )
            self._stamp = stamp
        if self._overwritten:
            raise FormatError(
                f"{self._name} was overwritten after it was loaded, and its weights are mapped "
                "into memory. Load it again. To replace a file that is in use, rename the new one "
                "over it, as mv and Program.save do"
            )
