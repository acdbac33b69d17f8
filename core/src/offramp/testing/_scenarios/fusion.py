"""Chains of ops that engines fuse. Each returns its result, and a value from inside the chain."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp.testing._grids.base import Samples, call, constant, weight, x

Pair: TypeAlias = tuple[Tensor, Tensor]


def linear_gelu(values: Tensor, matrix: Tensor, bias: Tensor, approximate: str) -> Pair:
    hidden = F.linear(values, matrix, bias)
    return F.gelu(hidden, approximate=approximate), hidden


def linear_relu(values: Tensor, matrix: Tensor, bias: Tensor) -> Pair:
    hidden = F.linear(values, matrix, bias)
    return hidden.relu(), hidden


def conv_clamp(image: Tensor, kernel: Tensor, limit: float | None) -> Pair:
    hidden = F.conv2d(image, kernel)
    return hidden.relu() if limit is None else F.hardtanh(hidden, 0, limit), hidden


def add_layer_norm(values: Tensor, residual: Tensor, scale: Tensor, bias: Tensor) -> Pair:
    total = values + residual
    return F.layer_norm(total, scale.shape, scale, bias, eps=0.1), total


def add_rms_norm(values: Tensor, residual: Tensor, scale: Tensor) -> Pair:
    total = values + residual
    factor = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 0.1)
    return total * factor * scale, factor


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    rotated = torch.cat((-values[..., 4:], values[..., :4]), -1)
    return values * cos + rotated * sin, rotated


def rotary_interleaved(values: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    rotated = torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)
    return values * cos + rotated * sin, rotated


def gate(values: Tensor, other: Tensor) -> Pair:
    """It looks like SiLU, but the sigmoid is of another tensor."""
    opened = other.sigmoid()
    return values * opened, opened


def attention(query: Tensor, key: Tensor, value: Tensor) -> Pair:
    weights = (query @ key.mT * 0.3).softmax(-1)
    return weights @ value, weights


def alone(chain: Callable[..., Pair], *args: Any) -> Tensor:
    return chain(*args)[0]


def inner_returned(chain: Callable[..., Pair], *args: Any) -> Pair:
    return chain(*args)


def inner_read_again(chain: Callable[..., Pair], *args: Any) -> Tensor:
    result, inner = chain(*args)
    return result + inner


def fusion() -> Samples:
    dense = x(2, 3, 8) / 4, weight(8, 8), weight(8)
    heads = x(1, 2, 3, 8), x(3, 8) / 2, x(3, 8) / 2
    chains: list[tuple[Any, ...]] = [
        (linear_gelu, *dense, "none"),
        (linear_relu, *dense),
        (conv_clamp, x(1, 3, 4, 5), weight(4, 3, 1, 1), None),
        (add_layer_norm, x(2, 3, 8), x(2, 3, 8), weight(8), weight(8)),
        (add_rms_norm, x(2, 3, 8), x(2, 3, 8), weight(8)),
        (rotary, *heads),
        (attention, *(x(3, 1, 2, 4, 4) / 2)),
    ]
    for chain in chains:
        for use in (alone, inner_returned, inner_read_again):
            yield call(use, *chain)
    # Near misses, which a pattern that checks too little takes for one of the above.
    yield call(alone, linear_gelu, *dense, "tanh")
    yield call(alone, conv_clamp, x(1, 3, 4, 5), weight(4, 3, 1, 1), 1.5)
    yield call(alone, add_layer_norm, x(2, 3, 8), constant(x(3, 1)), weight(8), weight(8))
    yield call(alone, rotary_interleaved, *heads)
    yield call(alone, gate, x(3, 8), x(3, 8))
