"""Float functions, composed so that they are accurate over all of fp16's range.

Several of the native ops are wrong far from zero, and others are missing.
"""

import math
from collections.abc import Callable
from functools import partial

from offramp_qnn.visitors.tensor import SMALLEST, Tensor

# 2 pi, split into a part whose multiples are exact in fp16, and the remainder.
_TAU_HIGH = 6.25
_TAU_LOW = math.tau - _TAU_HIGH


def _sigmoid(x: Tensor) -> Tensor:
    """The native op is only good to 5e-4 absolute, which loses small probabilities."""
    odds = x.clamp(-18, 9).unary("exp")
    return odds / (odds + 1)


def exp(x: Tensor) -> Tensor:
    """The native op gives 131008 for -1000, and 0 for 100."""
    return x.clamp(-18, 12).unary("exp")


def log(x: Tensor, base: float = math.e) -> Tensor:
    """Saturates outside the domain, where the native op gives plausible numbers."""
    logs = x.maximum(SMALLEST).unary("log")
    logs = logs if base == math.e else logs * (1 / math.log(base))
    return logs.masked_fill(x <= 0, -math.inf)


def divide(x: Tensor | float, y: Tensor) -> Tensor:
    """The native op takes `1 / y` in fp16, which gives 0 for a large `y` and saturates for a tiny
    one. Scaling both sides by `1 / sqrt(abs(y))` keeps the divisor in the middle of the range.
    """
    scale = abs(y).unary("rsqrt")
    return ((x * scale) / (y * scale)).masked_fill(y.eq(0), math.inf)


def _periodic(function: str, x: Tensor) -> Tensor:
    """The native ops lose 1e-2 by `x = 9`, so whole periods are subtracted first."""
    periods = (x * (1 / math.tau)).unary("round")
    return (x - periods * _TAU_HIGH - periods * _TAU_LOW).unary(function)


def _log1p(x: Tensor) -> Tensor:
    """Near zero, where `1 + x` would round `x` away, three terms of the series."""
    series = ((x * (1 / 3) + -1 / 2) * x + 1) * x
    return series.where(abs(x) < 1 / 8, log(x + 1))


def _cosh(x: Tensor) -> Tensor:
    return exp(x) * 0.5 + exp(-x) * 0.5


def _odd_cubic(x: Tensor, linear: float, cubic: float) -> Tensor:
    """`linear * x + cubic * x ** 3`, with `x` clamped to where a tanh of that still changes."""
    x = x.clamp(-8, 8)
    return x * (x * x * cubic + linear)


def _gelu_tanh(x: Tensor) -> Tensor:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid(_odd_cubic(x, slope, slope * 0.044715))


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: partial(Tensor.unary, function=name)
        for name in ("abs", "gelu", "hardswish", "neg", "sqrt", "tanh")
    },
    # The native op saturates for large arguments.
    "atan": lambda x: x.clamp(-4096, 4096).unary("atan"),
    "cos": partial(_periodic, "cos"),
    "cosh": _cosh,
    # This fit is within 4e-4, which is below fp16's spacing at 1.
    "erf": lambda x: _odd_cubic(x, 2 / math.sqrt(math.pi), 0.10277).unary("tanh"),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    # This form does not cancel near zero.
    "expm1": lambda x: (x * 0.5).unary("tanh") * (exp(x) + 1),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x: x.activation("ElementWiseNeuron", operation=2, alpha=1 / 6, beta=0.5),
    "log": log,
    "log10": partial(log, base=10),
    "log1p": _log1p,
    "log2": partial(log, base=2),
    "reciprocal": partial(divide, 1),
    "rsqrt": lambda x: x.unary("rsqrt").masked_fill(x.eq(0), math.inf),
    "sigmoid": _sigmoid,
    "sin": partial(_periodic, "sin"),
    "sinh": lambda x: x.unary("tanh") * _cosh(x),
    "square": lambda x: x * x,
}
