"""Moves the arrays of a pickled message between two processes through shared memory."""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

# A smaller buffer is cheaper to leave in the pickle.
_SMALLEST = 4096
# The memory is reused from call to call, unless it has grown past this size.
_KEPT = 64 << 20
_LENGTH_BYTES = 8


class Message(NamedTuple):
    """A pickle, and the buffers that were left out of it."""

    pickled: bytes
    buffers: list[memoryview]


def dumps(item: object) -> Message:
    buffers: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes < _SMALLEST:
            return True
        buffers.append(view)
        return False

    return Message(pickle.dumps(item, 5, buffer_callback=stays_in_pickle), buffers)


def create() -> BinaryIO:
    """A file in memory. It has no name, so it is freed however its processes end."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("offramp"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def store(descriptor: int, message: Message) -> bytes:
    """Write the buffers over those of the last message, and return the pickle to send."""
    offset = 0
    for buffer in message.buffers:
        for rest in memoryview(buffer.nbytes.to_bytes(_LENGTH_BYTES)), buffer:
            while rest.nbytes:
                count = os.pwrite(descriptor, rest[: 1 << 30], offset)
                rest, offset = rest[count:], offset + count
    return message.pickled


def loads(descriptor: int, pickled: bytes) -> Any:
    """The other process's message. Its arrays are copies, which no later message changes."""
    return pickle.loads(pickled, buffers=_buffers(descriptor))


def _buffers(descriptor: int) -> Iterator[memoryview]:
    import numpy as np

    offset = 0
    while True:
        size = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, offset))
        rest = buffer = np.empty(size, np.uint8).data
        offset += _LENGTH_BYTES
        while rest.nbytes and (count := os.preadv(descriptor, [rest[: 1 << 30]], offset)):
            rest, offset = rest[count:], offset + count
        yield buffer


def trim(descriptor: int) -> None:
    """Free what one large message, such as a model's weights, has left behind."""
    if os.fstat(descriptor).st_size > _KEPT:
        os.ftruncate(descriptor, 0)
