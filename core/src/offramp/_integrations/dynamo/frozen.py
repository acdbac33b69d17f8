"""Notices when weights that a program has copied are changed."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from offramp._ir.values import Array
from offramp._runtime.tensors import to_array
from offramp._torch_internals.dynamo import negated_view, version_of


def _view(tensor: torch.Tensor) -> Array:
    """An array in the tensor's memory. A lazy conjugate or negation would be copied."""
    tensor = tensor.detach()
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return to_array(negated_view(tensor) if tensor.is_neg() else tensor)


def _bytes(array: Array) -> memoryview:
    return array.ravel("K").view(np.uint8).data


def _live(array: Array) -> memoryview | Array:
    """The array's bytes in place, or else the array, if it must be gathered for each comparison."""
    data = _bytes(array)
    return data if np.may_share_memory(data, array) else array


class Snapshot:
    """Detects changes to some tensors. `on_free` is called when one is freed.

    A write through `.data` or NumPy, or to a tensor made in inference mode, does not advance the
    tensor's version. Only `compare` sees those, by keeping a copy of every byte.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], on_free: Callable[[Any], None], compare: bool
    ) -> None:
        self._references = [weakref.ref(tensor, on_free) for tensor in tensors]
        self._versioned = [not tensor.is_inference() for tensor in tensors]
        self._stamps = self._stamps_of(tensors)
        # One graph may update a cache that the next reads, which must work without `compare` too.
        views = {
            position: _view(tensor)
            for position, tensor in enumerate(tensors)
            if compare or (tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter))
        }
        # A bytearray compares itself to any buffer with memcmp.
        self._copies = {at: (bytearray(_bytes(view)), _live(view)) for at, view in views.items()}

    def _stamps_of(self, tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
        pairs = zip(tensors, self._versioned, strict=True)
        return [(x.data_ptr(), versioned and version_of(x)) for x, versioned in pairs]

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the same tensors are unchanged. Bytes are compared only if none has moved."""
        return self._stamps_of(tensors) == self._stamps and all(map(self._same, self._copies))

    def _same(self, position: int) -> bool:
        saved, view = self._copies[position]
        return saved == (view if isinstance(view, memoryview) else _bytes(view))

    def changed(self) -> list[int]:
        """The positions of those that were changed or freed."""

        def differs(position: int) -> bool:
            tensor = self._references[position]()
            return (
                tensor is None
                or self._stamps[position]
                != (tensor.data_ptr(), self._versioned[position] and version_of(tensor))
                or (position in self._copies and not self._same(position))
            )

        return list(filter(differs, range(len(self._references))))
