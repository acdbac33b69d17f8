"""Grids for the views that move, select or make elements."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp.testing._grids.base import IMAGE, Samples, call, constant, integers, mask, weight, x


def reshape() -> Samples:
    for shape in [(-1,), (2, -1), (6, 20), (2, 3, 20), (2, 12, 5), (5, 4, 3, 2), (2, 3, 2, 2, 5)]:
        yield call(torch.reshape, x(*IMAGE), shape)
    for axis in (0, 2, -1):
        yield call(torch.unsqueeze, x(*IMAGE), axis)
    for shape in [(2, 3, 1, 1), (1, 3, 4, 1), (1, 1)]:
        yield call(torch.squeeze, x(*shape))
    yield call(torch.reshape, x(), (1, 1))
    yield call(torch.flatten, integers(3, 5))


def permute() -> Samples:
    for axes in list(itertools.permutations(range(4)))[1:]:
        yield call(torch.permute, x(*IMAGE), axes)
    yield call(torch.permute, x(2, 3, 5), (-1, 0, -2))
    yield call(torch.permute, x(2, 3, 1, 4, 5), (4, 2, 0, 3, 1))
    yield call(torch.permute, x(2, 3, 2, 2, 3, 2), (0, 3, 1, 5, 2, 4))
    for given in (x(3, 5), x(1, 5), x(2, 4, 4), integers(3, 5), mask(3, 5)):
        yield call(torch.transpose, given, -1, -2)


def expand() -> Samples:
    for shape in [(2, 3, 1, 1), (1, 3, 4, 5), (2, 1, 4, 1), (5,), ()]:
        yield call(Tensor.expand, x(*shape), IMAGE)
    yield call(Tensor.expand, x(2, 3, 1, 5), (2, -1, -1, 4, -1))
    yield call(Tensor.expand, mask(1, 5), (3, 5))


def _sliced(values: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return values[(slice(None),) * axis + (slice(*bounds),)]


def slice_() -> Samples:
    for axis in range(4):
        for bounds in [(1, None), (None, -1), (-2, 99), (None, None, 2), (1, None, 3), (2, 1)]:
            yield call(_sliced, x(3, 5, 4, 6), axis, *bounds)
    yield call(_sliced, integers(9), 0, 2, 8, 2)


def select() -> Samples:
    for axis, index in itertools.product(range(4), (0, 1, -1)):
        yield call(torch.select, x(*IMAGE), axis, index)
    yield call(torch.select, x(5), 0, 3)


def split() -> Samples:
    for axis in range(4):
        yield call(torch.split, x(3, 5, 4, 6), 2, axis)
        yield call(torch.unbind, x(*IMAGE), axis)
    for sizes in [(1, 4), (2, 1, 2), (5,), (2, 0, 3)]:
        yield call(torch.split, x(2, 5, 3, 4), sizes, 1)
    yield call(torch.chunk, x(2, 14), 7, -1)


def _repeated(values: Tensor, axis: int) -> Tensor:
    return torch.cat([values, -values, values], axis)


def concat() -> Samples:
    for axis in (0, 1, 2, -1):
        other = list(IMAGE)
        other[axis] = 1
        yield call(torch.cat, [x(*IMAGE), x(*other)], axis)
        yield call(torch.cat, [weight(*other), x(*IMAGE)], axis)
        yield call(_repeated, x(*IMAGE), axis)
        yield call(torch.stack, [x(*IMAGE), x(*IMAGE)], axis)
    yield call(torch.cat, [x(2, n) for n in range(1, 10)], 1)
    yield call(torch.cat, [x(2, 3), x(2, 0), x(2, 1)], 1)
    yield call(torch.cat, [x(3), integers(2)])


def pad() -> Samples:
    for widths in [(1, 2), (0, 0, 2, 0), (1, 2, 3, 1), (1, -1, -2, 2)]:
        for mode in ("constant", "reflect", "replicate", "circular"):
            yield call(F.pad, x(*IMAGE[-len(widths) // 2 - 2 :]), widths, mode)
    for widths in [(1, 1), (0, 0, 0, 0, 1, 2), (1, 0, 0, 1, 1, 0, 0, 1)]:
        yield call(F.pad, x(*IMAGE), widths, value=-1.5)
    yield call(F.pad, x(1, 2, 3, 4, 5), (1, 2, 0, 1, 2, 1), "reflect")
    yield call(F.pad, x(*IMAGE), (7, 0, 0, 6), "replicate")
    yield call(F.pad, integers(3, 5), (1, 2), value=7)


def flip() -> Samples:
    for axes in [(0,), (1,), (-1,), (2, 3), (0, 1, 2, 3)]:
        yield call(torch.flip, x(*IMAGE), axes)


def pixel_shuffle() -> Samples:
    for shape, factor in [
        ((2, 4, 3, 5), 2),
        ((1, 12, 3, 2), 2),
        ((1, 18, 2, 3), 3),
        ((8, 2, 3), 2),
    ]:
        yield call(F.pixel_shuffle, x(*shape), factor)
    yield call(F.pixel_unshuffle, x(2, 3, 4, 6), 2)


def _subscripted(values: Tensor, *subscript: Any) -> Tensor:
    return values[subscript]


def gather() -> Samples:
    for table in (weight(9, 4), x(9, 4)):
        for ids in (integers(2, 5, low=0, high=9), integers(3, low=0, high=9).int()):
            yield call(F.embedding, ids, table)
    for axis in range(4):
        yield call(torch.index_select, x(*IMAGE), axis, torch.tensor([1, 0, 1]))
        yield call(torch.index_select, x(*IMAGE), axis, constant(torch.tensor([1, 1, 0])))
    for indices in (torch.tensor([[-1, 0], [2, -3]]), constant(torch.tensor([-1, 0]))):
        yield call(_subscripted, x(*IMAGE), slice(None), indices)


def gather_elements() -> Samples:
    for axis in range(4):
        for shape in (IMAGE, (1, 2, 3, 2)):
            yield call(torch.gather, x(*IMAGE), axis, integers(*shape, low=0, high=IMAGE[axis]))
    yield call(torch.gather, x(3, 5), 1, constant(integers(3, 8, low=0, high=5)))


def index() -> Samples:
    rows, columns, every = torch.tensor([[1], [-2]]), torch.tensor([0, -1, 1]), slice(None)
    for subscript in [
        (rows, columns),
        (every, rows, columns),
        (every, rows, every, columns),
        (constant(rows), every, constant(columns)),
    ]:
        yield call(_subscripted, x(*IMAGE), *subscript)


def index_put() -> Samples:
    rows, columns = torch.tensor([1, -2]), torch.tensor([2, 0])
    for accumulate in (False, True):
        yield call(torch.index_put, x(*IMAGE), (rows,), x(2, 3, 4, 5), accumulate)
        yield call(torch.index_put, x(*IMAGE), (rows, columns), x(5), accumulate)
    yield call(torch.index_put, x(5), (torch.tensor([1, 3, 1, 1]),), x(4), True)
    for positions in (columns, constant(columns)):
        yield call(torch.index_copy, x(*IMAGE), 2, positions, x(2, 3, 2, 5))


def slice_scatter() -> Samples:
    for axis in range(4):
        for bounds in [(1, None, 1), (0, -1, 1), (0, None, 2)]:
            source = _sliced(x(*IMAGE), axis, *bounds).contiguous()
            yield call(torch.slice_scatter, x(*IMAGE), source, axis, *bounds)


def _plus_full(values: Tensor, fill: float) -> Tensor:
    return values + torch.full_like(values, fill)


def full() -> Samples:
    for fill in (0, -2.5):
        yield call(torch.full_like, x(*IMAGE), fill)
        yield call(_plus_full, x(*IMAGE), fill)


def _plus_arange(values: Tensor, start: float, step: float) -> Tensor:
    return values + torch.arange(start, start + step * values.shape[-1], step)


def arange() -> Samples:
    for start, step in [(0, 1), (3, -2), (0.5, 0.25)]:
        yield call(_plus_arange, x(*IMAGE), start, step)


GRIDS = {
    "Arange": arange,
    "Concat": concat,
    "Expand": expand,
    "Flip": flip,
    "Full": full,
    "Gather": gather,
    "GatherElements": gather_elements,
    "Index": index,
    "IndexPut": index_put,
    "Pad": pad,
    "Permute": permute,
    "PixelShuffle": pixel_shuffle,
    "Reshape": reshape,
    "Select": select,
    "Slice": slice_,
    "SliceScatter": slice_scatter,
    "Split": split,
}
