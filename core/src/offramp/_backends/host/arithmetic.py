"""PyTorch's elementwise functions and reductions in NumPy, corner cases included.

Each table maps a view's `function` to its implementation for each kind of dtype (NumPy's letters:
bool, signed, unsigned, float, complex). What a table lacks is refused.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from offramp._ir.half import narrow, widen
from offramp.sdk import Array, InputError

Function: TypeAlias = Callable[..., Any]
Table: TypeAlias = dict[tuple[str, str], Function]


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    """A converted copy, by way of the types that PyTorch's conversion goes through."""
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        x = x.real
    if dtype == np.float16:
        x = x.astype(np.float32, copy=False)
    elif x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = x.astype(np.int64 if dtype == np.uint8 else np.int32)
    return x.astype(dtype)


def _rounded_once(function: Function) -> Function:
    """`function` computed in float64.

    NumPy's float32 routines are a few units off in the last place, which is enough to move a
    relative position into the next bucket once it is truncated.
    """

    def compute(*operands: Array) -> Any:
        return function(*(x.astype(np.float64) for x in operands)).astype(operands[0].dtype)

    return compute


def _dividing(function: Function) -> Function:
    def compute(left: Array, right: Array) -> Any:
        result = function(left, right)
        if result.size and not right.all():
            raise InputError("integer division by zero")
        return result

    return compute


def _sign(x: Array) -> Any:
    # NaN gives 0.
    return (x > 0).astype(x.dtype) - (x < 0)


def _float_remainder(left: Array, right: Array) -> Array:
    # NumPy's own gives a zero the divisor's sign.
    rest = np.fmod(left, right)
    return np.where((rest != 0) & ((rest < 0) != (right < 0)), rest + right, rest)


def _integer_power(base: Array, exponent: Array) -> Array:
    # Under a negative exponent all but 1 and -1 truncate to zero.
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _sum(x: Array, axis: tuple[int, ...]) -> Any:
    return np.add.reduce(x, axis, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)


def _mean(x: Array, axis: tuple[int, ...]) -> Any:
    total = np.add.reduce(x, axis, np.float64)
    return (total / (x.size // max(total.size, 1))).astype(x.dtype)


def _table(*groups: tuple[str, dict[str, Function]]) -> Table:
    return {
        (name, kind): function
        for kinds, functions in groups
        for name, function in functions.items()
        for kind in kinds
    }


_TRANSCENDENTAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}

UNARY = _table(
    ("biufc", {"logical_not": np.logical_not, "isnan": np.isnan, "isinf": np.isinf}),
    ("biu", {"bitwise_not": np.invert}),
    ("biu", dict.fromkeys(("floor", "ceil", "trunc", "round"), np.copy)),
    ("iuf", {"abs": np.abs, "neg": np.negative, "sign": _sign, "square": np.square}),
    ("f", {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}),
    ("u", {"from_bfloat16": lambda bits: widen(bits, "bfloat16")}),
    ("f", {"to_bfloat16": lambda x: narrow(x, "bfloat16")}),
    ("f", {"reciprocal": np.reciprocal, "sqrt": np.sqrt}),
    ("f", {name: _rounded_once(function) for name, function in _TRANSCENDENTAL.items()}),
)

BINARY = _table(
    ("biufc", {"eq": np.equal, "ne": np.not_equal}),
    ("biuf", {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}),
    ("biuf", {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}),
    ("iuf", {"sub": np.subtract}),
    ("b", {f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor")}),
    ("biu", {f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")}),
    (
        "iu",
        {
            "floor_divide": _dividing(np.floor_divide),
            "trunc_divide": _dividing(lambda a, b: (a - np.fmod(a, b)) // b),
            "remainder": _dividing(np.remainder),
            "fmod": _dividing(np.fmod),
            "pow": _integer_power,
        },
    ),
    (
        "f",
        {
            "div": np.divide,
            "floor_divide": np.floor_divide,
            "trunc_divide": lambda a, b: np.trunc(a / b),
            "remainder": _float_remainder,
            "fmod": np.fmod,
            # `np.power` takes a square root for a lone exponent of 0.5, which is wrong at -inf.
            "pow": _rounded_once(np.float_power),
            "atan2": _rounded_once(np.atan2),
            "copysign": np.copysign,
            "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
        },
    ),
)

# Each takes an array and the axes to drop. A float product is left to PyTorch, since its order of
# multiplication decides whether it overflows.
REDUCE = _table(
    ("b", {"any": np.logical_or.reduce, "all": np.logical_and.reduce}),
    ("biuf", {"sum": _sum, "max": np.maximum.reduce, "min": np.minimum.reduce}),
    ("biuf", {"argmax": np.argmax, "argmin": np.argmin}),
    ("biu", {"prod": lambda x, axis: np.multiply.reduce(x, axis, x.dtype)}),
    ("f", {"mean": _mean}),
)
