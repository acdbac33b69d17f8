"""Integers that need all 64 bits, and indices that are out of range."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp.testing._grids.base import Samples, integers, mask, weight, x
from offramp.testing._scenarios.base import calls


def int64() -> Samples:
    """Each call is beyond one type that an engine may use: float32, int32 or float64."""
    small, other = integers(2, 4, low=1), integers(2, 4, low=1)
    signs = torch.tensor([1, -1, 1, -1])
    wide = [(small + 2**bits) * signs for bits in (24, 32, 53)]
    # Operands that fit into 32 bits, with results that do not.
    near = [small + 2**16, 2**31 - small]
    arithmetic = (torch.add, torch.sub, torch.mul, torch.maximum, torch.bitwise_xor)
    function: Any
    for function in (*arithmetic, torch.eq, torch.lt):
        pairs = [(big, big + other % 2) for big in wide] + [(big, big - other) for big in near]
        yield calls(function, (small, other), *pairs, (near[1], -near[1]), may_raise=True)
    for function in (torch.floor_divide, torch.remainder):
        yield calls(function, (small, other), *((big, other) for big in wide), may_raise=True)
    for function in (torch.neg, torch.t, Tensor.float, Tensor.bool, add_a_wide_constant):
        yield calls(function, small, *wide, small * 2**32, may_raise=True)
    for function in (torch.sum, torch.cumsum, torch.amax, torch.argmax):
        yield calls(function, *((each, 1) for each in (small, *wide, *near)), may_raise=True)
    condition, index = mask(2, 4), torch.tensor([3, 0])
    yield calls(torch.where, *((condition, n, other) for n in (small, *wide)), may_raise=True)
    yield calls(torch.index_select, *((n, 1, index) for n in (small, *wide)), may_raise=True)
    yield calls(Tensor.long, x(4), torch.tensor([3e9, -3e9, 2.0**40, 7.9]), may_raise=True)


def add_a_wide_constant(values: Tensor) -> Tensor:
    return values + (2**33 + 1)


def index(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def index_two_axes(values: Tensor, indices: Tensor) -> Tensor:
    """With a flattened index, a column out of range would read from the next row."""
    return values[torch.zeros_like(indices), indices]


def index_put(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_put((indices,), values[:2] * 2)


def index_copy(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_copy(0, indices, values[:2] * 2)


def index_select(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(1, indices)


def gather(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(1, indices[None])


def scatter(values: Tensor, indices: Tensor) -> Tensor:
    return values.scatter(1, indices[None], values * 2)


def embedding(table: Tensor, indices: Tensor) -> Tensor:
    return F.embedding(indices, table)


def bad_index() -> Samples:
    """Where PyTorch raises, so must the program. The last call is valid again."""
    # Only some ops count -1 from the end. In 32 bits, 2**32 + 1 is a valid index.
    indices = [torch.tensor([0, last]) for last in (4, 5, -1, -6, 1000, 2**32 + 1, 2)]
    values = x(5, 5)
    for function in (index, index_two_axes, index_select, gather, index_put, index_copy, scatter):
        yield calls(function, *((values, each) for each in indices))
    table = weight(5, 3)
    yield calls(embedding, *((table, each) for each in indices))
    yield calls(embedding, *((table, each.int()) for each in indices))
