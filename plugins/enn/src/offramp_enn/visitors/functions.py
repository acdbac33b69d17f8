"""The unary functions that ENN lacks, composed of the operators that it has."""

import math
from collections.abc import Callable

from offramp_enn.visitors.tensor import Tensor


def expm1(x: Tensor) -> Tensor:
    """`tanh(x / 2) * (exp(x) + 1)`, which keeps the digits that `exp(x) - 1` loses near zero."""
    return (x * 0.5).op("TANH") * (x.op("Exp") + 1)


def _cosh(x: Tensor) -> Tensor:
    """Halved in the exponent, so that it overflows only where the result does."""
    return (x - math.log(2)).op("Exp") + (-math.log(2) - x).op("Exp")


def _gelu_tanh(x: Tensor) -> Tensor:
    """ENN's GELU has no `approximate`. Uses `1 + tanh(u) = 2 * sigmoid(2 * u)`."""
    scale = math.sqrt(8 / math.pi)
    return x * (x * (x * x * (0.044715 * scale) + scale)).op("SIGMOID")


COMPOSED: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": lambda x: x.maximum(x.op("Neg")) + 0,  # Adding zero turns -0.0 into 0.0.
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2**x,  # Unlike `exp(x * log(2))`, this is exact for whole numbers.
    "expm1": expm1,
    "log2": lambda x: x.op("LOG") * (1 / math.log(2)),
    "log10": lambda x: x.op("LOG") * (1 / math.log(10)),
    "tan": lambda x: x.op("Sin") / x.op("Cos"),
    "cosh": _cosh,
    "sinh": lambda x: x.op("TANH") * _cosh(x),
    "gelu_tanh": _gelu_tanh,
}
