"""Views that compute each element on its own.

Operands broadcast as in NumPy. The core has applied PyTorch's type promotion and made Python
numbers rank-0 constants, so the operands of one view share a dtype.
"""

from offramp._ir.values import Value
from offramp._ir.views.base import View


class Unary(View):
    """`output = function(input)`, of the input's dtype but for the three that give bool.

    `function` is one of: abs, neg, sign, reciprocal, square, sqrt, rsqrt, exp, exp2, expm1, log,
    log2, log10, log1p, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh, erf,
    floor, ceil, trunc, round (ties to even), sigmoid, silu, gelu, gelu_tanh, hardswish,
    hardsigmoid, bitwise_not, and, giving bool, logical_not, isnan, isinf. Later releases may add
    names: refuse those that you do not know.
    """

    function: str
    input: Value
    output: Value


class Clamp(View):
    """Limits to `[minimum, maximum]`, where None is no limit. Also ReLU, ReLU6 and hardtanh."""

    input: Value
    output: Value
    minimum: float | None = None
    maximum: float | None = None


class LeakyRelu(View):
    """`x if x > 0 else slope * x`."""

    input: Value
    output: Value
    slope: float = 0.01


class Elu(View):
    """`x if x > 0 else alpha * (exp(x) - 1)`."""

    input: Value
    output: Value
    alpha: float = 1.0


class Binary(View):
    """`output = function(left, right)`, all three of one dtype.

    `function` is one of: add, sub, mul, div (floats only), floor_divide, trunc_divide, remainder
    (the divisor's sign), fmod (the dividend's), pow, maximum, minimum, atan2, copysign, prelu
    (`right` is the slope), bitwise_and, bitwise_or, bitwise_xor (integers), logical_and,
    logical_or, logical_xor (bools). Later releases may add names.
    """

    function: str
    left: Value
    right: Value
    output: Value


class Compare(View):
    """A bool `output`. `function` is one of eq, ne, lt, le, gt, ge."""

    function: str
    left: Value
    right: Value
    output: Value


class Where(View):
    """`if_true` where the bool `condition` holds, else `if_false`. Also `masked_fill`."""

    condition: Value
    if_true: Value
    if_false: Value
    output: Value


class Cast(View):
    """Converts to the output's dtype. Floats truncate to integers; to bool means `!= 0`."""

    input: Value
    output: Value
