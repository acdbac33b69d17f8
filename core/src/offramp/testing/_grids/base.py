"""Helpers that make the grids' tensors and samples."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from offramp.testing._sample import Sample

Samples: TypeAlias = Iterator[Sample]

# No two sizes are equal, so that a mix-up of axes cannot go unseen.
IMAGE = (2, 3, 4, 5)
SHAPES = [(7,), (3, 5), (2, 3, 5), IMAGE, (2, 3, 1, 4, 5)]


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sample:
    return Sample(function, args, kwargs)


def x(*shape: int) -> Tensor:
    """An input, wide enough to reach the nonlinear parts of activations."""
    return torch.randn(shape) * 2


def weight(*shape: int) -> nn.Parameter:
    return constant(torch.randn(shape))


def constant(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def positive(*shape: int) -> Tensor:
    return torch.rand(shape) * 3 + 0.25


def whole(*shape: int) -> Tensor:
    """Floats that are small integers, and so often equal."""
    return torch.randint(-2, 3, shape).float()


def integers(*shape: int, low: int = -9, high: int = 10) -> Tensor:
    return torch.randint(low, high, shape)


def mask(*shape: int) -> Tensor:
    return torch.rand(shape) < 0.5


def corners() -> Tensor:
    """Zeros, halves, and the points where activations bend or saturate."""
    return torch.tensor([0, 0.5, 1, 1.5, 2.5, 3, 6, 20, 100]) * torch.tensor([[1], [-1]])


def non_finite() -> Tensor:
    return torch.tensor([[1, math.nan, -2], [math.inf, 0, 3], [-1, -math.inf, 2]])


def product(**choices: Any) -> Iterator[dict[str, Any]]:
    """Every combination of keyword arguments."""
    for picked in itertools.product(*choices.values()):
        yield dict(zip(choices, picked, strict=True))
