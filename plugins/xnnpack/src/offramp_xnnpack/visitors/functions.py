"""Elementwise functions, composed so that they are accurate over all of float32.

XNNPACK's own approximations fail at the ends of their range; each comment says where.
"""

import math
from collections.abc import Callable

import numpy as np

from offramp_xnnpack.rewrites.writer import scalar_of
from offramp_xnnpack.visitors.tensor import Tensor

LARGEST = float(np.finfo(np.float32).max)
_LN2 = math.log(2)

# A float32 that is 1,288 * 2 * pi, and its relative error.
_TURNS, _TURNS_EXCESS = 8092.74267578125, 1.6550954736405258e-11
# Pi in three parts (Cody-Waite). The first two are short, so their integer multiples are exact.
_PI_PARTS = 3.140625, 0.0009675025939941406, 1.5099580252808664e-07
# A minimax fit of atanh(erf(x)) / x on [0, 4], in x squared, highest power first.
_ERF = 1.41909705e-7, -5.66928225e-6, 8.76412415e-5, -6.19792659e-4, -1.91824093e-4, 0.102769054
_ERF_CONSTANT = 1.12837927


def exp(x: Tensor) -> Tensor:
    # XNNPACK's overflows early, from 88.4, and gives 0 for NaN.
    return (x * 0.5).op("exp").op("square") + x.nan_or_zero()


def _with_sign_of(x: Tensor, result: Tensor) -> Tensor:
    """Restores -0.0 in a result that has the sign of `x`."""
    if x.graph.for_pte:  # ExecuTorch has no copysign.
        return abs(result) * (1 / x.clamp(-1, 1)).clamp(-1, 1)
    return result.binary("copysign", x)


def _odd(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Keeps the sign of -0.0."""
    return lambda x: function(abs(x)) * x.like(1).binary("copysign", x)


def _expm1(x: Tensor) -> Tensor:
    return (x * 0.5).op("tanh") * (exp(x) + 1)


def _log_beyond(x: Tensor, start: float) -> Tensor:
    """`log(x / start)` above `start`, and 0 below it."""
    # XNNPACK's logarithm of infinity is finite, except with AVX-512.
    return (x * (1 / start)).clamp(1).op("log") + (x - LARGEST).clamp(0)


def _log_of(x: Tensor, less_one: Tensor) -> Tensor:
    """The logarithm of `x`, given `x - 1` as well."""
    # XNNPACK's overflows above 2e38, and near 1 is only within 1e-7 of the answer. One Newton step
    # on tanh(y / 2) = (x - 1) / (x + 1) corrects that.
    huge = 2.0**100
    rough = x.clamp(maximum=huge).op("log") + _log_beyond(x, huge)
    near = less_one.clamp(-0.5, 1)
    return rough + (near / (near + 2) - (rough.clamp(-_LN2, _LN2) * 0.5).op("tanh")) * 2


def log(x: Tensor) -> Tensor:
    return _log_of(x, x - 1)


def _log1p(x: Tensor) -> Tensor:
    return _log_of(x + 1, x)


def _sqrt(x: Tensor) -> Tensor:
    # XNNPACK's is not exact at squares, is wrong above 8e37, and gives NaN for infinity.
    # The clamp is for -inf, whose powers are not NaN.
    return _with_sign_of(x, x.clamp(-1) ** 0.5)


def _rsqrt(x: Tensor) -> Tensor:
    return _with_sign_of(x, x.clamp(-1) ** -0.5)


def _reduce_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Range reduction: an angle and a small correction, whose sum is `x` modulo 2 * pi."""
    x = x.op("wrap_angle")
    angle = x.binary("modulus", _TURNS)
    return angle, ((x - angle) * _TURNS_EXCESS).clamp(-1000, 1000)


def _sine(angle: Tensor, rest: Tensor, *, cosine: bool) -> Tensor:
    # XNNPACK's loses its relative accuracy near each zero, and leaves [-1, 1] for large angles.
    count = (angle * (1 / math.pi)).op("ceiling" if cosine else "bankers_rounding")
    offset = count - 0.5 if cosine else count
    for part in _PI_PARTS:
        angle = angle - offset * part
    half = count * 0.5
    sign = (half - half.op("floor")) * -4 + 1
    return (angle + rest).op("sine") * sign


def _tan(x: Tensor) -> Tensor:
    angles = _reduce_range(x)
    return _sine(*angles, cosine=False) / _sine(*angles, cosine=True)


def _sqrt_one_minus_square(x: Tensor) -> Tensor:
    return _sqrt((1 - x) * (x + 1))


def _cosh(x: Tensor) -> Tensor:
    root = (abs(x) * 0.5).op("exp")
    half = root * 0.5 * root
    return half + 0.25 / half + x.nan_or_zero()


def _with_far_tail(near: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`near(x)` for a function that grows like the logarithm, but whose formula would overflow."""
    far = 2.0**20
    return near(x.clamp(maximum=far)) + _log_beyond(x, far)


def _asinh(x: Tensor) -> Tensor:
    def near(x: Tensor) -> Tensor:
        square = x.op("square")
        return _log1p(x + square / (_sqrt(square + 1) + 1))

    return _with_far_tail(near, abs(x)).binary("copysign", x)


def _acosh(x: Tensor) -> Tensor:
    def near(x: Tensor) -> Tensor:
        excess = x.clamp(0) - 1
        return _log1p(excess + _sqrt(excess * (excess + 2)))

    return _with_far_tail(near, x)


def _atanh(x: Tensor) -> Tensor:
    size = abs(x)
    return (_log1p(size * 2 / (1 - size)) * 0.5).binary("copysign", x)


def _erf(x: Tensor) -> Tensor:
    x = x.clamp(-4, 4)
    square = x.op("square")
    total = square * _ERF[0]
    for coefficient in _ERF[1:]:
        total = (total + coefficient) * square
    return ((total + _ERF_CONSTANT) * x).op("tanh")


def _sigmoid(x: Tensor) -> Tensor:
    # XNNPACK's gives NaN for some magnitudes above 4e26, which masks do reach.
    return x.clamp(-128, 128).op("sigmoid")


def _trunc(x: Tensor) -> Tensor:
    return abs(x).op("floor").binary("copysign", x)


def _native(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.op(name)


UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": abs,
    "neg": lambda x: x * -1,  # XNNPACK's own gives +0.0 for +0.0.
    "sign": _native("sign"),
    "square": _native("square"),
    "floor": _native("floor"),
    "ceil": _native("ceiling"),
    "round": _native("bankers_rounding"),
    "trunc": _trunc,
    "reciprocal": lambda x: 1 / x,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": exp,
    "exp2": lambda x: x.like(2) ** x,
    "expm1": _expm1,
    "log": log,
    "log2": lambda x: log(x) / _LN2,
    "log10": lambda x: log(x) / math.log(10),
    "log1p": lambda x: _with_sign_of(x, _log1p(x)),
    "sin": _odd(lambda x: _sine(*_reduce_range(x), cosine=False)),
    "cos": lambda x: _sine(*_reduce_range(x), cosine=True),
    "tan": _odd(_tan),
    "asin": lambda x: x.binary("atan2", _sqrt_one_minus_square(x)),
    "acos": lambda x: _sqrt_one_minus_square(x).binary("atan2", x),
    "atan": lambda x: x.binary("atan2", 1),
    "sinh": lambda x: x.op("tanh") * _cosh(x),
    "cosh": _cosh,
    "tanh": _native("tanh"),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _native("gelu"),
    "gelu_tanh": _native("approxgelu"),
    "hardswish": _native("hardswish"),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "isnan": lambda x: 1 - x.is_number(),
    "isinf": lambda x: (abs(x) - LARGEST).is_positive(),
    "logical_not": lambda x: 1 - truth(x),
}


def truth(x: Tensor) -> Tensor:
    """1 where `x != 0`, which includes NaN."""
    return abs(x.op("sign")) + (1 - x.is_number())


def select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """XNNPACK has no such node. But `x ** 0` is 1 even for NaN, and `x ** 1` is `x`."""

    def or_one(x: Tensor, chosen: Tensor) -> Tensor:
        if x.is_constant and np.isfinite(x.value.data).all():
            return x * chosen - (chosen - 1)  # Subtracting 0 keeps a negative zero.
        return x.binary("select_power", chosen)

    return or_one(if_true, condition) * or_one(if_false, 1 - condition)


def _extreme(name: str, a: Tensor, b: Tensor) -> Tensor:
    # XNNPACK's drops NaN.
    for x, limit in ((a, b), (b, a)):
        if (number := scalar_of(limit.value)) is not None and not math.isnan(number):
            return x.clamp(minimum=number) if name == "maximum" else x.clamp(maximum=number)
    return a.binary(name, b) * a.clamp(1, 1) * b.clamp(1, 1)


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    match scalar_of(exponent.value):
        case 1:
            return base
        case 2:
            return base.op("square")
        case 3:
            return base.op("square") * base
        case 0.5:
            return _sqrt(base)
        case -0.5:
            return _rsqrt(base)
        case -1:
            return 1 / base
    return base**exponent


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    # XNNPACK's gives 0 for a divisor of 0.
    return a.binary("modulus", b) - abs(0 / b)


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """1 where the remainder of a truncating division and the divisor have opposite signs."""
    return (rest.op("sign") * divisor.op("sign") * -1).clamp(0)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return rest - select(_wraps(rest, b), b * -1, b.like(0))


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # `floor(a / b)` is one too high where the quotient rounds up to a whole number.
    rest = a.binary("modulus", b)
    quotient = ((a - rest) / b - _wraps(rest, b)).op("bankers_rounding")
    ratio = a / b
    return select(truth(b), quotient.binary("copysign", ratio), ratio)


BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": Tensor.__add__,
    "sub": Tensor.__sub__,
    "mul": lambda a, b: a.op("square") if a.value is b.value else a * b,
    "div": Tensor.__truediv__,
    "floor_divide": _floor_divide,
    "trunc_divide": lambda a, b: _trunc(a / b),
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _pow,
    "maximum": lambda a, b: _extreme("maximum", a, b),
    "minimum": lambda a, b: _extreme("minimum", a, b),
    "atan2": lambda a, b: a.binary("atan2", b),
    "copysign": lambda a, b: a.binary("copysign", b),
    "prelu": lambda a, b: a.binary("prelu", b),
}
LOGICAL: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "logical_and": Tensor.__mul__,
    "logical_or": Tensor.maximum,
    "logical_xor": lambda a, b: a.binary("squared_difference", b),
}


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return a.is_number() * b.is_number() - abs((a - b).op("sign"))


COMPARE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "gt": lambda a, b: (a - b).is_positive(),
    "lt": lambda a, b: (b - a).is_positive(),
    "ge": lambda a, b: a.is_number() * b.is_number() - (b - a).is_positive(),
    "le": lambda a, b: a.is_number() * b.is_number() - (a - b).is_positive(),
}
