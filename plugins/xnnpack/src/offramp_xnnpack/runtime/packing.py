"""A weights cache, so that each weight is packed once for all the runtimes of a program's copies.

XNNPACK's own cache never finds anything by key: it packs again and then compares the bytes. This
one replaces its three functions that run while a runtime is created. The two that run on each call
stay native, and still see the original, which is empty and finalized.
"""

import ctypes
from collections.abc import Hashable
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from offramp.sdk import Array, Op, release_pages
from offramp_xnnpack import binding

_ALIGNMENT = 128
# NumPy asks for huge pages only for arrays of 4 MiB or more, so many weights share one slab.
_HUGE_BYTES, _MAX_SLAB_BYTES = 4 << 20, 64 << 20
_NOT_FOUND = c_size_t(-1).value
_SOFT_FINALIZATION = 1


class _Key(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint32),
        ("kernel", c_void_p),
        ("bias", c_void_p),
        ("fingerprint", c_uint32),
    )


_LookUp = CFUNCTYPE(c_size_t, c_void_p, POINTER(_Key))
_Reserve = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Insert = CFUNCTYPE(c_size_t, c_void_p, POINTER(_Key), c_void_p, c_size_t)


class _Provider(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("look_up", _LookUp),
        ("reserve_space", _Reserve),
        ("look_up_or_insert", _Insert),
        ("is_finalized", c_void_p),
        ("offset_to_addr", CFUNCTYPE(c_void_p, c_void_p, c_size_t)),
        ("delete_cache", c_void_p),
        ("alias_data", c_void_p),
    )


def padded_bytes(count: int) -> Array:
    """`count` new bytes that are aligned for any kernel, which may also read past their end."""
    room = np.empty(count + _ALIGNMENT + binding.EXTRA_BYTES, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + count]


class WeightsCache:
    """`handle` is an `xnn_weights_cache_t`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.handle = binding.create(library.xnn_create_weights_cache_with_size, 1)
        library.xnn_finalize_weights_cache(self.handle, _SOFT_FINALIZATION)
        provider = ctypes.cast(self.handle, POINTER(_Provider)).contents
        self._base: int = provider.offset_to_addr(provider.context, 0)
        self._callbacks = _LookUp(self._look_up), _Reserve(self._reserve), _Insert(self._insert)
        provider.look_up, provider.reserve_space, provider.look_up_or_insert = self._callbacks
        self._reserved = self._slab = padded_bytes(0)
        self._total = 0
        self._packed: dict[Hashable, Array] = {}
        # By a weight's address, then by how it is used: the array that XNNPACK gets.
        self._uses: dict[int, dict[Hashable, Array]] = {}
        self._scales: dict[int, list[Array]] = {}
        self._newly_packed: list[Array] = []
        self._widened: dict[Hashable, Array] = {}

    def widened(self, data: Array) -> Array:
        """An fp16 weight in float32. Each partition gets the same copy, so it is packed once."""
        key = data.ctypes.data, data.shape
        if key not in self._widened:
            self._widened[key] = padded_bytes(4 * data.size).view(np.float32).reshape(data.shape)
            self._widened[key][...] = data
        return self._widened[key]

    def weight_of(self, op: Op) -> Array:
        """The data to give XNNPACK for the constant weight of `op`.

        XNNPACK's key is the weight's address and an exclusive-or of a few sizes. Equal bytes are
        stored once, so a 2x3 and a 3x2 matrix could share a key: each further use gets a copy.
        """
        data = op.inputs[1].data
        settings = [item for item in op.attributes.items() if not item[0].startswith("output_")]
        # Integer kernels pack the scales of all the operands, and the input's zero point, too.
        quantizations = [value.quantization for value in (*op.inputs, *op.outputs)]
        scales = [
            qparams and (self._scale_number(data, qparams.scale), qparams.zero_point.item(0))
            for qparams in quantizations
        ]
        use = op.type, op.inputs[0].dtype, data.shape, data.dtype, repr(settings), *scales
        uses = self._uses.setdefault(data.ctypes.data, {})
        if use not in uses:
            if uses:
                copy = padded_bytes(data.nbytes).view(data.dtype).reshape(data.shape)
                copy[...] = data
                data = copy
            uses[use] = data
        return uses[use]

    def _scale_number(self, weight: Array, scale: Array) -> int:
        """The same number for equal scales. Each partition has its own copy of bfloat16 ones."""
        known = self._scales.setdefault(weight.ctypes.data, [])
        for number, other in enumerate(known):
            if other is scale or np.array_equal(other, scale):
                return number
        known.append(scale)
        return len(known) - 1

    def settle(self) -> None:
        """Release the newly packed weights again: reading one maps up to 2 MB of its neighbours."""
        while self._newly_packed:
            release_pages(self._newly_packed.pop())

    def close(self) -> None:
        self._library.xnn_delete_weights_cache(self.handle)
        # The callbacks hold this object in a cycle, which would keep the memory until a collection.
        del self._callbacks, self._packed, self._uses, self._scales, self._widened
        del self._reserved, self._slab

    def _look_up(self, _: int, key: Any) -> int:
        packed = self._packed.get(_identity(key.contents))
        return _NOT_FOUND if packed is None else c_size_t(packed.ctypes.data - self._base).value

    def _reserve(self, _: int, count: int) -> int | None:
        if count > len(self._slab):
            usual = min(self._total, _MAX_SLAB_BYTES) if self._total >= _HUGE_BYTES else 0
            try:
                self._slab = padded_bytes(max(count, usual))
            except MemoryError:
                return None
        self._reserved = self._slab[:count]
        return self._reserved.ctypes.data

    def _insert(self, context: int, key: Any, *_: int) -> int:
        # A deconvolution is packed again for each runtime. The duplicate's room is reused.
        if self._packed.setdefault(_identity(key.contents), self._reserved) is self._reserved:
            room = len(self._reserved) + -len(self._reserved) % _ALIGNMENT
            self._slab, self._total = self._slab[room:], self._total + room
        for source in self._uses.get(key.contents.kernel, {}).values():
            release_pages(source)
            self._newly_packed.append(source)
        return self._look_up(context, key)


def _identity(key: _Key) -> Hashable:
    return key.seed, key.kernel, key.bias, key.fingerprint
