"""The `.offramp` file: metadata, its checksum, then the data section (`docs/format.md`)."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, TypeAlias

import numpy as np

from offramp._errors import FormatError, OfframpError
from offramp._format import codec, program, schema
from offramp._format.kinds import IDENTIFIER as IDENTIFIER
from offramp._format.kinds import PROGRAM, check_output
from offramp._format.mapping import MappedFile
from offramp._format.program import Contents as Contents
from offramp._format.validate import validate
from offramp._ir.flow import with_flow
from offramp._ir.half import HALF_DTYPES
from offramp._ir.weights import ALIGNMENT, TAIL_PADDING, Weights, aligned_copy

PathLike: TypeAlias = str | os.PathLike[str]

MAX_METADATA = 1 << 27
# A smaller file is copied into memory, so that its short calls need not check the file.
MAPPED_FROM = 1 << 22
_CHUNK = 1 << 18
# The root table's offset, the identifier, the metadata's size and its checksum.
_HEADER = struct.Struct("<I4sII")


def write(contents: Contents, path: PathLike) -> None:
    """Save a program. Whatever happens, `path` holds either its old contents or the new."""
    name = _name(path)
    check_output(name, PROGRAM)
    original = contents.executables[0].weights
    weights = original._copy()
    with original._unchanged():
        table, blobs = program.pack(contents, weights)
    pieces = [*(block.data for block in weights._blocks), *(memoryview(blob) for blob in blobs)]
    extents = _lay_out(pieces, [*weights._checksums, *map(zlib.crc32, blobs)])
    count = len(weights._blocks)
    stored = tuple(
        extent._replace(narrowed=weights._narrowed.get(index, ""))
        for index, extent in enumerate(extents[:count])
    )
    table = table._replace(weights=stored, blobs=extents[count:])
    metadata = frame(codec.encode(table, IDENTIFIER))
    try:
        # Better to fail now than to leave a file that does not load.
        _check_metadata_size(len(metadata))
        with replacing(name) as file, original._unchanged():
            decoded = codec.decode(schema.Program, metadata, IDENTIFIER)
            validate(program.unpack(decoded, weights, blobs).executables)
            file.write(metadata)
            for piece in sorted(pieces, key=len):
                file.write(piece)
                file.write(bytes(-piece.nbytes % ALIGNMENT))
            file.write(bytes(TAIL_PADDING))
    except FormatError as error:
        raise FormatError(f"cannot save {name}: {error}") from None
    except OSError as error:
        raise OfframpError(f"cannot save {name}: {error.strerror or error}") from error


def read(path: PathLike, check_weights: bool = True) -> Contents:
    """Open an untrusted file. The weights of a large one stay on disk, mapped into memory."""
    name = _name(path)
    try:
        # Opening a pipe would wait for its writer.
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise OfframpError(f"cannot read {name}: it is not a regular file")
        with open(name, "rb") as file:
            metadata = _read_metadata(file, name)
            with _damaged(name):
                return _read_program(file, name, metadata, check_weights)
    except OSError as error:
        raise OfframpError(f"cannot read {name}: {error.strerror or error}") from error


def frame(buffer: bytes) -> bytes:
    """The metadata: the FlatBuffer, padded, with its size and checksum after the identifier.

    Offsets are relative, so once the root's is moved the result is still a valid FlatBuffer.
    """
    root, size = int.from_bytes(buffer[:4], "little") + 8, _aligned(len(buffer) + 8)
    metadata = (_HEADER.pack(root, IDENTIFIER, size, 0) + buffer[8:]).ljust(size, b"\0")
    return _HEADER.pack(root, IDENTIFIER, size, metadata_checksum(metadata)) + metadata[16:]


def metadata_checksum(metadata: bytes) -> int:
    """Covers all but the four bytes that hold it."""
    return zlib.crc32(memoryview(metadata)[16:], zlib.crc32(metadata[:12]))


def _name(path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise OfframpError(f"expected the path of a file, not {repr(path)[:80]}")
    return os.fsdecode(path)


def _lay_out(pieces: Sequence[memoryview], checksums: Sequence[int]) -> tuple[schema.Extent, ...]:
    """Smallest first: reading a small constant maps its neighbours, up to 2 MB of them."""
    extents, offset = {}, 0
    for index, piece in sorted(enumerate(pieces), key=lambda item: len(item[1])):
        extents[index] = schema.Extent(offset, piece.nbytes, checksums[index])
        offset += _aligned(piece.nbytes)
    return tuple(extents[index] for index in range(len(pieces)))


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


@contextlib.contextmanager
def replacing(name: str) -> Iterator[BinaryIO]:
    """Write beside the file and rename: overwriting a mapped file would kill its readers."""
    target = os.path.realpath(name)
    old = os.stat(target) if os.path.exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError("it is not a regular file")
    draft = os.path.join(os.path.dirname(target), f".offramp-{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb") as file:
            if old:
                os.chmod(draft, stat.S_IMODE(old.st_mode))
            yield file
            if old:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


@contextlib.contextmanager
def _damaged(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(
            f"{name} is damaged: {error}. Copy it again, or lower the model again"
        ) from None


def _check_metadata_size(size: int) -> None:
    if size > MAX_METADATA:
        raise FormatError(f"its metadata is over the limit of {MAX_METADATA >> 20} MiB")


def _read_metadata(file: BinaryIO, name: str) -> bytes:
    """Leaves `file` at the start of the data section."""
    start = file.read(_HEADER.size)
    if start[4:8] != IDENTIFIER:
        archive = start.startswith(b"PK")
        advice = "; if it is a .pt2, convert it with `offramp lower`" if archive else ""
        raise FormatError(f"{name} is not an Offramp program{advice}")
    with _damaged(name):
        _, _, size, checksum = _HEADER.unpack(start.ljust(_HEADER.size, b"\0"))
        _check_metadata_size(size)
        file.seek(0)
        metadata = file.read(size)
        if len(metadata) < size or len(start) < _HEADER.size:
            raise FormatError("it is cut short")
        if size % ALIGNMENT or metadata_checksum(metadata) != checksum:
            raise FormatError("its metadata does not match its checksum")
        version = codec.decode(schema.Header, metadata, IDENTIFIER).version
        if version < 1:
            raise FormatError(f"there is no format version {version}")
    if version > program.VERSION:
        raise FormatError(
            f"{name} has format version {version}, which is newer than this release of Offramp "
            f"reads ({program.VERSION}); upgrade Offramp"
        )
    return metadata


def _read_program(file: BinaryIO, name: str, metadata: bytes, check_weights: bool) -> Contents:
    table = codec.decode(schema.Program, metadata, IDENTIFIER)
    start = file.tell()
    if os.fstat(file.fileno()).st_size - start < MAPPED_FROM:
        mapped, data = None, aligned_copy(np.frombuffer(file.read(), np.uint8))
    else:
        mapped = MappedFile(file, name, table.weights)
        data = mapped.data
    _check_layout([*table.weights, *table.blobs], data.size)
    weights = Weights._of(
        [data[extent.offset : extent.offset + extent.size] for extent in table.weights],
        [extent.checksum for extent in table.weights],
        mapped.unchanged if mapped else None,
        {index: extent.narrowed for index, extent in enumerate(table.weights) if extent.narrowed},
    )
    with weights._unchanged():
        blobs = []
        for position, extent in enumerate(table.blobs):
            file.seek(start + extent.offset)
            blobs.append(file.read(extent.size))
            if zlib.crc32(blobs[-1]) != extent.checksum:
                raise FormatError(f"blob {position} does not match its checksum")
        contents = program.unpack(table, weights, blobs)
        validate(contents.executables)
        for position, extent in enumerate(table.weights if check_weights else ()):
            file.seek(start + extent.offset)
            if _checksum(file, extent.size) != extent.checksum:
                raise FormatError(f"weight {position} does not match its checksum")
    return contents._replace(executables=list(map(with_flow, contents.executables)))


def _check_layout(extents: Sequence[schema.Extent], available: int) -> None:
    needed = max((e.offset + _aligned(e.size) for e in extents), default=0) + TAIL_PADDING
    if needed > available:
        raise FormatError(f"it is cut short by {needed - available:,} bytes")
    end = 0
    for extent in sorted(extents):
        if extent.offset < end or extent.offset % ALIGNMENT or extent.size < 0:
            raise FormatError("its weights overlap or are not aligned")
        if extent.narrowed and (extent.narrowed not in HALF_DTYPES or extent.size % 2):
            raise FormatError(f"{extent.size} bytes cannot be weights of {extent.narrowed[:40]!r}")
        end = extent.offset + _aligned(extent.size)


def _checksum(file: BinaryIO, size: int) -> int:
    """Reads rather than maps, so that checking a weight does not make it resident."""
    checksum = 0
    for done in range(0, size, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, size - done)), checksum)
    return checksum
