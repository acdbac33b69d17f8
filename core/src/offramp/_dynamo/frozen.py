"""Notices when weights that a program has copied are changed."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from offramp._runtime.tensors import to_array

# A write through `.data` or NumPy leaves no mark, and reading every weight would cost as much as
# the call. So small ones are compared whole, and more of the smallest while they fit in a budget.
# Of any other, three stretches are compared.
_SMALL = 1024
_BUDGET = 1 << 18
_STRETCH = 64


def _samples(tensors: Sequence[torch.Tensor]) -> list[list[memoryview]]:
    sizes = sorted(tensor.nbytes for tensor in tensors)
    fitting = bisect.bisect(list(itertools.accumulate(sizes)), _BUDGET)
    limit = max(_SMALL, sizes[fitting] - 1) if fitting < len(sizes) else _BUDGET

    def stretches(tensor: torch.Tensor) -> list[memoryview]:
        data = to_array(tensor.detach()).ravel("K").view(np.uint8).data
        # Another graph may update one row of a cache, and inference mode leaves no mark of it.
        unmarked = tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)
        if len(data) <= limit or unmarked:
            return [data]
        return [data[at : at + _STRETCH] for at in (0, len(data) // 2, len(data) - _STRETCH)]

    return list(map(stretches, tensors))


class Snapshot:
    """Enough of some tensors to tell if they change. `on_death` is called when one is freed."""

    def __init__(self, tensors: Sequence[torch.Tensor], on_death: Callable[[Any], None]) -> None:
        self._references = [weakref.ref(tensor, on_death) for tensor in tensors]
        # Tensors made in inference mode do not count their changes.
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._marks = self._marks_of(tensors)
        self._samples = _samples(tensors)
        self._flat = [sample for samples in self._samples for sample in samples]
        self._contents = [b"".join(samples) for samples in self._samples]
        self._joined = b"".join(self._contents)

    def _marks_of(self, tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
        pairs = zip(tensors, self._counted, strict=True)
        return [(tensor.data_ptr(), counted and tensor._version) for tensor, counted in pairs]

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the same tensors are unchanged. Samples are read only from memory in place."""
        return self._marks_of(tensors) == self._marks and b"".join(self._flat) == self._joined

    def changed(self) -> list[int]:
        """The positions of those that were changed or freed."""

        def differs(position: int) -> bool:
            tensor = self._references[position]()
            return (
                tensor is None
                or self._marks[position]
                != (tensor.data_ptr(), self._counted[position] and tensor._version)
                or b"".join(self._samples[position]) != self._contents[position]
            )

        return list(filter(differs, range(len(self._references))))
