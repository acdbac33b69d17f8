"""Ids for delegates that ExecuTorch's runtime caches across all the files of a process.

An id depends on the whole file, so the file is written with placeholders, which are then replaced.
"""

import dataclasses
import hashlib
import mmap
from collections.abc import Iterable

from offramp._plugin.pte import PteDelegate

_ID_BYTES = 8
# A placeholder is found together with this much of the payload behind it.
_CONTEXT_BYTES = 256


def _id_of(data: bytes) -> bytes:
    number = int.from_bytes(hashlib.sha256(data).digest()[:_ID_BYTES]) >> 1
    return number.to_bytes(_ID_BYTES, "little")


def with_placeholder(delegate: PteDelegate, method: str, position: int) -> PteDelegate:
    """Each place in the file has its own, so equal payloads are not merged."""
    if (start := delegate.id_offset) is None:
        return delegate
    payload = memoryview(delegate.payload)
    if not 0 <= start <= len(payload) - _ID_BYTES:
        raise ValueError(f"id_offset {start} leaves no room for an id in {len(payload)} bytes")
    parts = payload[:start], _id_of(f"{position} {method}".encode()), payload[start + _ID_BYTES :]
    return dataclasses.replace(delegate, payload=b"".join(parts))


def fill_in(path: str, delegates: Iterable[PteDelegate]) -> None:
    """Replace the delegates' placeholders in the finished file."""
    marks = [
        each.payload[each.id_offset : each.id_offset + _CONTEXT_BYTES]
        for each in delegates
        if each.id_offset is not None
    ]
    if not marks:
        return
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as contents:
        digest, found = hashlib.sha256(contents).digest(), 0
        for mark in marks:
            # Payloads are mostly in this order. That of a delegate with unused results is absent.
            if (at := contents.find(mark, found)) >= 0 or (at := contents.find(mark, 0)) >= 0:
                contents[at : at + _ID_BYTES], found = _id_of(digest + mark), at
