"""Grids for the views that combine the elements along some axes."""

import math

import torch

from offramp.testing._grids.base import (
    IMAGE,
    SHAPES,
    Samples,
    call,
    integers,
    mask,
    non_finite,
    product,
    whole,
    x,
)

_AXES = [(0,), (1,), (-1,), (2, 3), (1, 2), (0, 2), (1, 2, 3), (0, 1, 2, 3)]


def reduce() -> Samples:
    for function in (torch.sum, torch.mean, torch.amax, torch.amin):
        for options in product(dim=_AXES, keepdim=(False, True)):
            yield call(function, x(*IMAGE), **options)
        for shape in ((7,), (2, 3, 1, 4, 5), (3, 70)):
            yield call(function, x(*shape) - 9, dim=-1)
        yield call(function, non_finite(), dim=1)
    for axis in (0, 1, -1):
        yield call(torch.prod, x(*IMAGE), axis)
        yield call(torch.any, mask(*IMAGE), axis)
        yield call(torch.all, mask(*IMAGE), axis, keepdim=True)
        yield call(torch.sum, integers(*IMAGE), axis)


def arg_reduce() -> Samples:
    for function in (torch.argmax, torch.argmin):
        for options in product(dim=(None, 0, 1, -1), keepdim=(False, True)):
            yield call(function, x(*IMAGE), **options)
        for given in (whole(4, 20), non_finite(), integers(4, 20)):
            yield call(function, given, dim=1)


def cumsum() -> Samples:
    for axis in range(4):
        yield call(torch.cumsum, x(*IMAGE), axis)
    for given in (x(70), integers(3, 5), mask(3, 5)):
        yield call(torch.cumsum, given, -1)


def _top_values(values: torch.Tensor, k: int, dim: int, largest: bool) -> torch.Tensor:
    return values.topk(k, dim, largest).values


def top_k() -> Samples:
    for options in product(k=(1, 3), dim=(1, -1), largest=(True, False)):
        yield call(torch.topk, x(*IMAGE), **options)
        yield call(_top_values, whole(*IMAGE), **options)
    yield call(_top_values, non_finite(), 2, 1, True)


def softmax() -> Samples:
    for function in (torch.softmax, torch.log_softmax):
        for axis in range(3):
            yield call(function, x(*IMAGE), axis)
        for shape in [*SHAPES, (3, 1)]:
            yield call(function, x(*shape), -1)
        # A plain exponential overflows on the first, and its logarithm is infinite on the second.
        yield call(function, whole(3, 5) + 200, -1)
        yield call(function, whole(3, 5) * 60, -1)
        yield call(function, x(3, 5).index_fill(1, torch.tensor([0, 3]), -math.inf), -1)
        yield call(function, non_finite(), -1)


GRIDS = {
    "ArgReduce": arg_reduce,
    "Cumsum": cumsum,
    "Reduce": reduce,
    "Softmax": softmax,
    "TopK": top_k,
}
