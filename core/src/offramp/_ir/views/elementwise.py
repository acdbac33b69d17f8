"""Views that compute each element on its own."""

from offramp._ir.values import Value
from offramp._ir.views.base import View, one_of


class Unary(View):
    """`output = function(input)`, of the input's dtype except for the three that give bool.

    `function` is one of: abs, neg, sign, reciprocal, square, sqrt, rsqrt, exp, exp2, expm1, log,
    log2, log10, log1p, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh, erf,
    floor, ceil, trunc, round (ties to even), sigmoid, silu, gelu, gelu_tanh, hardswish,
    hardsigmoid, bitwise_not, and, giving bool, logical_not, isnan, isinf.
    """

    function: str
    input: Value
    output: Value

    _choices = one_of(
        function="abs neg sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p "
        "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil trunc round "
        "sigmoid silu gelu gelu_tanh hardswish hardsigmoid bitwise_not logical_not isnan isinf"
    )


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
    logical_or, logical_xor (bools).
    """

    function: str
    left: Value
    right: Value
    output: Value

    _choices = one_of(
        function="add sub mul div floor_divide trunc_divide remainder fmod pow maximum minimum "
        "atan2 copysign prelu bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
    )


class Compare(View):
    """A bool `output`. `function` is one of eq, ne, lt, le, gt, ge."""

    function: str
    left: Value
    right: Value
    output: Value

    _choices = one_of(function="eq ne lt le gt ge")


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
