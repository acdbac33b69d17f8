"""FlatBuffers without generated code: a table is a `NamedTuple` with its fields in schema order.

| annotation | FlatBuffers type |
|---|---|
| `int`, `float` | `long`, `double` |
| `str` | `string` |
| a table | that table |
| `X \\| None` | `X`, optional |
| `tuple[X, ...]` | a vector of `long`, `double`, strings or tables |

A field without a default is required. The official builder writes. Python's flatbuffers has no
verifier, so the reader is ours: it checks every offset, and its work is linear in the buffer.
"""

from __future__ import annotations

import functools
import struct
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar

import numpy as np

from offramp._errors import FormatError

T = TypeVar("T")

MAX_DEPTH = 100
# An item is a table, an element of a vector, or 64 bytes of a string.
MAX_ITEMS = 1 << 23
# Equal objects up to this size are stored once. Sharing larger ones would let a small buffer
# stand for a huge structure.
_SHARED_ITEMS = 64

_I32, _U32, _U16 = (struct.Struct(f"<{code}").unpack_from for code in "iIH")
# The types that a table holds in place, as formats of `struct`.
_SCALARS = {int: "<q", float: "<d"}
_REQUIRED = object()


def encode(root: tuple[Any, ...], identifier: bytes) -> bytes:
    """The FlatBuffer that holds the table `root`."""
    writer = _Writer()
    writer.builder.Finish(writer.store(_kind(type(root)), root), identifier)
    return bytes(writer.builder.Output())


def decode(table: Callable[..., T], data: bytes, identifier: bytes) -> T:
    """The root table of untrusted bytes. Raises `FormatError`."""
    if data[4:8] != identifier:
        raise FormatError(f"the identifier {identifier.decode()} is missing")
    try:
        root: T = _Reader(data).follow(_kind(table), 0, 0)
    except struct.error:
        raise FormatError("an offset points outside the buffer") from None
    except UnicodeDecodeError:
        raise FormatError("a string is not UTF-8") from None
    return root


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.vtables: dict[tuple[_Kind, int], tuple[int, ...]] = {}
        self._items = 0
        self._unread = len(data)
        self._shared: dict[tuple[_Kind, int], tuple[Any, int]] = {}

    def follow(self, kind: _Kind, at: int, depth: int) -> Any:
        """The object that the offset stored at `at` points to."""
        at += _U32(self.data, at)[0]
        if known := self._shared.get((kind, at)):
            self._items += known[1]
            return known[0]
        before = self._items
        found = kind.read(self, at, depth)
        self.spend(0, 0)
        if self._items - before <= _SHARED_ITEMS:
            self._shared[kind, at] = found, self._items - before
        return found

    def spend(self, items: int, nbytes: int) -> None:
        self._items += items
        self._unread -= nbytes
        if self._unread < 0:
            raise FormatError("its contents overlap, or are longer than the buffer")
        if self._items > MAX_ITEMS:
            raise FormatError(f"it holds more than the limit of {MAX_ITEMS:,} items")


class _Writer:
    def __init__(self) -> None:
        # Imported here, since loading a program writes nothing.
        import flatbuffers

        self.builder = flatbuffers.Builder(1024)
        self.items = 0
        self._shared: dict[tuple[_Kind, Any], int] = {}

    def store(self, kind: _Kind, value: Any) -> int:
        """Write `value`, unless an equal one is there. Returns its offset."""
        before = self.items
        content = kind.prepare(self, value)
        if self.items - before > _SHARED_ITEMS:
            return kind.write(self.builder, content)
        offset = self._shared.get((kind, content))
        if offset is None:
            offset = self._shared[kind, content] = kind.write(self.builder, content)
        return offset


class _Kind:
    """How one type that is reached through an offset is read and written."""

    def read(self, reader: _Reader, at: int, depth: int) -> Any:
        raise NotImplementedError

    def prepare(self, writer: _Writer, value: Any) -> Any:
        """Store what `value` refers to, count its items, and return its content, hashable."""
        raise NotImplementedError

    def write(self, builder: Any, content: Any) -> int:
        raise NotImplementedError


class _Text(_Kind):
    def read(self, reader: _Reader, at: int, depth: int) -> str:
        (length,) = _U32(reader.data, at)
        reader.spend(length // 64, 4 + length)
        if at + 4 + length >= len(reader.data):
            raise FormatError("a string runs past the end of the buffer")
        return reader.data[at + 4 : at + 4 + length].decode(errors="surrogatepass")

    def prepare(self, writer: _Writer, value: str) -> bytes:
        content = value.encode(errors="surrogatepass")
        writer.items += len(content) // 64
        return content

    def write(self, builder: Any, content: bytes) -> int:
        return int(builder.CreateString(content))


class _Numbers(_Kind):
    def __init__(self, code: str) -> None:
        self._code = code

    def read(self, reader: _Reader, at: int, depth: int) -> tuple[Any, ...]:
        (length,) = _U32(reader.data, at)
        reader.spend(length, 4 + 8 * length)
        return struct.unpack(f"<{length}{self._code}", reader.data[at + 4 : at + 4 + 8 * length])

    def prepare(self, writer: _Writer, value: tuple[Any, ...]) -> bytes:
        writer.items += len(value)
        return struct.pack(f"<{len(value)}{self._code}", *value)

    def write(self, builder: Any, content: bytes) -> int:
        return int(builder.CreateNumpyVector(np.frombuffer(content, f"<{self._code}")))


class _Vector(_Kind):
    def __init__(self, element: _Kind) -> None:
        self._element = element

    def read(self, reader: _Reader, at: int, depth: int) -> tuple[Any, ...]:
        (length,) = _U32(reader.data, at)
        reader.spend(length, 4 + 4 * length)
        places = range(at + 4, at + 4 + 4 * length, 4)
        return tuple([reader.follow(self._element, place, depth) for place in places])

    def prepare(self, writer: _Writer, value: tuple[Any, ...]) -> tuple[int, ...]:
        writer.items += len(value)
        return tuple([writer.store(self._element, element) for element in value])

    def write(self, builder: Any, content: tuple[int, ...]) -> int:
        builder.StartVector(4, len(content), 4)
        for offset in reversed(content):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())


class _Table(_Kind):
    def __init__(self, table: Any) -> None:
        self._table = table

    @functools.cached_property
    def _fields(self) -> list[tuple[_Kind | str, Any]]:
        """Each field's kind or format, and its default. Lazy, since tables may be recursive."""
        return [
            (_field(hint), self._table._field_defaults.get(name, _REQUIRED))
            for name, hint in typing.get_type_hints(self._table).items()
        ]

    def _slots(self, data: bytes, vtable: int) -> tuple[int, ...]:
        """Where each field lies in the table, or 0. Fields of a later schema are ignored."""
        if vtable < 0:
            raise FormatError("an offset points outside the buffer")
        stored = min(max(_U16(data, vtable)[0] // 2 - 2, 0), len(self._fields))
        absent = (0,) * (len(self._fields) - stored)
        return struct.unpack_from(f"<{stored}H", data, vtable + 4) + absent

    def read(self, reader: _Reader, at: int, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise FormatError(f"tables are nested deeper than the limit of {MAX_DEPTH}")
        reader.spend(1, 4)
        data = reader.data
        vtable = at - _I32(data, at)[0]
        slots = reader.vtables.get((self, vtable))
        if slots is None:
            slots = reader.vtables[self, vtable] = self._slots(data, vtable)
        values: list[Any] = []
        for (kind, default), slot in zip(self._fields, slots, strict=True):
            if not slot:
                if default is _REQUIRED:
                    name = self._table._fields[len(values)]
                    raise FormatError(f"{self._table.__name__}.{name} is missing")
                values.append(default)
            elif isinstance(kind, str):
                values.append(struct.unpack_from(kind, data, at + slot)[0])
            else:
                values.append(reader.follow(kind, at + slot, depth + 1))
        return self._table._make(values)

    def prepare(self, writer: _Writer, value: tuple[Any, ...]) -> tuple[Any, ...]:
        writer.items += 1
        content: list[Any] = []
        for (kind, default), field in zip(self._fields, value, strict=True):
            if field == default:
                content.append(None)
            else:
                content.append(field if isinstance(kind, str) else writer.store(kind, field))
        return tuple(content)

    def write(self, builder: Any, content: tuple[Any, ...]) -> int:
        builder.StartObject(len(content))
        for slot, ((kind, _), field) in enumerate(zip(self._fields, content, strict=True)):
            if field is None:
                continue
            if isinstance(kind, _Kind):
                builder.PrependUOffsetTRelative(field)
            elif kind == _SCALARS[int]:
                builder.PrependInt64(field)
            else:
                builder.PrependFloat64(field)
            builder.Slot(slot)
        return int(builder.EndObject())


def _field(hint: Any) -> _Kind | str:
    if typing.get_origin(hint) in (UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    return _SCALARS.get(hint) or _kind(hint)


@functools.cache
def _kind(hint: Any) -> _Kind:
    if typing.get_origin(hint) is tuple:
        element = _field(typing.get_args(hint)[0])
        return _Numbers(element[1:]) if isinstance(element, str) else _Vector(element)
    return _Text() if hint is str else _Table(hint)
