"""Grids for the views that compute each element on its own."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from offramp.testing._grids.base import (
    IMAGE,
    Samples,
    call,
    constant,
    corners,
    integers,
    mask,
    non_finite,
    positive,
    weight,
    whole,
    x,
)

_ANY_INPUT = """abs neg sign square exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf floor
    ceil trunc round sigmoid logical_not isnan isinf"""
_POSITIVE_INPUT = "reciprocal sqrt rsqrt log log2 log10 log1p"
_BROADCASTS = [
    (IMAGE, IMAGE),
    (IMAGE, (5,)),
    (IMAGE, (3, 1, 1)),
    ((2, 1, 4, 1), (1, 3, 1, 5)),
    ((), (3, 5)),
    ((2, 3, 1, 4, 5), (3, 2, 1, 5)),
]


def unary() -> Samples:
    activations = [F.silu, F.gelu, F.hardswish, F.hardsigmoid]
    typical: list[tuple[Any, torch.Tensor]] = [
        *((getattr(torch, name), x(*IMAGE)) for name in _ANY_INPUT.split()),
        *((function, x(*IMAGE)) for function in activations),
        *((getattr(torch, name), positive(*IMAGE)) for name in _POSITIVE_INPUT.split()),
        *((function, x(3, 5).tanh() * 0.9) for function in (torch.asin, torch.acos, torch.atanh)),
        (torch.acosh, positive(3, 5) + 1),
    ]
    for function, values in typical:
        for given in (values, corners(), non_finite()):
            yield call(function, given)
    for given in (x(*IMAGE), corners(), x()):
        yield call(F.gelu, given, approximate="tanh")
    for function in (torch.abs, torch.neg, torch.sign, torch.bitwise_not, torch.logical_not):
        yield call(function, integers(3, 5))
    yield call(torch.bitwise_not, mask(3, 5))
    # Far down the tail, where no large result makes room for an absolute error.
    for function in (torch.sigmoid, F.silu, torch.exp):
        yield call(function, -14 - positive(3, 5))


def clamp() -> Samples:
    for given in (x(*IMAGE) * 2, corners(), non_finite(), x()):
        yield call(F.relu, given)
        yield call(F.relu6, given)
        yield call(F.hardtanh, given, -0.5, 2.0)
    for low, high in [(None, 0.5), (-1, None), (1, 1), (2, -1), (-math.inf, math.inf), (0, 1e30)]:
        yield call(torch.clamp, x(*IMAGE), low, high)
    yield call(torch.clamp, integers(3, 5), -2, 4)


def leaky_relu() -> Samples:
    for slope in (0.01, 0.2, 0.0, 1.5, -0.5):
        yield call(F.leaky_relu, x(*IMAGE), slope)
    yield call(F.leaky_relu, non_finite())


def elu() -> Samples:
    for alpha in (1.0, 0.5, 2.0, -1.0):
        yield call(F.elu, x(*IMAGE), alpha)
    for given in (corners(), non_finite()):
        yield call(F.elu, given)


def binary() -> Samples:
    function: Callable[..., Any]
    for function in (torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum):
        for left, right in _BROADCASTS:
            yield call(function, x(*left), positive(*right) * x(*right).sign())
        yield call(function, x(*IMAGE), constant(positive(3, 1, 1)))
        yield call(function, weight(5), positive(*IMAGE))
        yield call(function, non_finite(), non_finite().T.contiguous())
    for function in (torch.add, torch.sub, torch.mul, torch.div, torch.rsub):
        yield call(function, x(*IMAGE), 2.5)
    for function in (torch.add, torch.sub):
        yield call(function, x(*IMAGE), x(5), alpha=-1.5)
    yield call(_with_itself, x(*IMAGE))
    for exponent in (2, 3, 0.5, -1, -0.5, 0, 1.7):
        yield call(torch.pow, positive(*IMAGE), exponent)
        yield call(torch.pow, corners(), exponent)
    yield call(torch.pow, positive(*IMAGE), x(5))
    yield call(torch.pow, 2.0, x(*IMAGE))
    for function in (torch.atan2, torch.copysign):
        yield call(function, x(*IMAGE), x(5))
        yield call(function, whole(3, 5), whole(3, 5))
    for channels in (1, 3):
        yield call(F.prelu, x(*IMAGE), weight(channels))
    yield call(F.prelu, x(4, 3), x(3))

    divisors = torch.tensor([-4, -2, -1, 2, 3])
    for pair in [(x(3, 5), x(5)), (whole(3, 5) * 2, divisors.float()), (integers(3, 5), divisors)]:
        yield call(torch.remainder, *pair)
        yield call(torch.fmod, *pair)
        yield call(torch.div, *pair, rounding_mode="floor")
        yield call(torch.div, *pair, rounding_mode="trunc")
    for name in ("add", "sub", "mul", "maximum", "pow", "bitwise_and", "bitwise_or", "bitwise_xor"):
        yield call(getattr(torch, name), integers(3, 5), divisors)
    for function in (torch.logical_and, torch.logical_or, torch.logical_xor):
        yield call(function, mask(3, 5), mask(5))
    yield call(torch.mul, x(3, 5), integers(5))


def _with_itself(value: torch.Tensor) -> torch.Tensor:
    return value * value - value


def compare() -> Samples:
    for function in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge):
        yield call(function, whole(*IMAGE), whole(3, 1, 5))
        yield call(function, whole(3, 5), 1)
        yield call(function, integers(3, 5), integers(5))
        yield call(function, non_finite(), non_finite())


def where() -> Samples:
    for left, right in _BROADCASTS:
        yield call(torch.Tensor.where, x(*left), mask(*right), x(*right))
    yield call(torch.where, constant(mask(4, 5)), x(*IMAGE), weight(5))
    yield call(torch.where, mask(3, 3), non_finite(), 1.0)
    yield call(torch.where, mask(3, 5), integers(3, 5), integers(5))
    for value in (0.0, -1e4, -math.inf):
        yield call(torch.masked_fill, x(*IMAGE), mask(4, 5), value)


def cast() -> Samples:
    dtypes = [torch.float32, torch.float16, torch.int64, torch.int32, torch.int8, torch.bool]
    for source in (x(*IMAGE) * 5, corners(), integers(3, 5), integers(3, 5).int(), mask(3, 5)):
        yield from (call(torch.Tensor.to, source, d) for d in dtypes if d != source.dtype)
    yield call(torch.Tensor.to, positive(3, 5) * 70, torch.uint8)
    yield call(torch.Tensor.to, x(3, 5).half(), torch.float32)


GRIDS = {
    "Binary": binary,
    "Cast": cast,
    "Clamp": clamp,
    "Compare": compare,
    "Elu": elu,
    "LeakyRelu": leaky_relu,
    "Unary": unary,
    "Where": where,
}
