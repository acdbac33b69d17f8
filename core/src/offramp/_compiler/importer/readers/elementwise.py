"""Readers for arithmetic, activations, comparisons and casts."""

from typing import Any

from offramp._compiler.importer.readers.table import (
    as_operand,
    loses_range,
    mixed_dtypes,
    name_of,
    needs_cast,
    promoted,
    reads,
)
from offramp._ir.graph import Node
from offramp._ir.values import Value, is_float
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Compare, Elu, LeakyRelu, Unary, Where

UNARY = (
    *("abs", "neg", "sign", "reciprocal", "square", "sqrt", "rsqrt", "exp", "exp2", "expm1"),
    *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh"),
    *("cosh", "tanh", "asinh", "acosh", "atanh", "erf", "floor", "ceil", "trunc", "round.default"),
    *("sigmoid", "silu", "hardswish", "hardsigmoid", "bitwise_not"),
)
# The function of each op.
BINARY = {
    **{name: name for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "fmod")},
    **{name: name for name in ("pow", "maximum", "minimum", "atan2", "copysign")},
    **{f"{k}_{op}": f"{k}_{op}" for k in ("bitwise", "logical") for op in ("and", "or", "xor")},
    **{f"__{op}__": f"bitwise_{op}" for op in ("and", "or", "xor")},
    "rsub": "sub",
    "_prelu_kernel": "prelu",
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_BOOLS = {
    **{f"{k}_{op}": f"logical_{op}" for k in ("bitwise", "logical") for op in ("and", "or", "xor")},
    **dict.fromkeys(("mul", "minimum"), "logical_and"),
    **dict.fromkeys(("add", "maximum"), "logical_or"),
}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
# Multiplying is faster and more exact than an engine's general power.
PRODUCT_POWERS = (1, 3, 4, -2)
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float)


@reads(*UNARY)
def unary(node: Node, output: Value) -> View | str:
    x, function = node.args["self"], name_of(node)
    if function == "bitwise_not" and x.dtype == "bool":
        function = "logical_not"
    return mixed_dtypes(x, output) or Unary(function=function, input=x, output=output)


@reads("logical_not", "isnan", "isinf")
def predicate(node: Node, output: Value) -> View | str:
    x = node.args["self"]
    if not (x.dtype == "bool" if name_of(node) == "logical_not" else is_float(x.dtype)):
        return f"its input is {x.dtype}"
    return Unary(function=name_of(node), input=x, output=output)


@reads("gelu")
def gelu(node: Node, output: Value) -> View:
    function = "gelu_tanh" if node.args["approximate"] == "tanh" else "gelu"
    return Unary(function=function, input=node.args["self"], output=output)


@reads("relu", "relu6", "hardtanh", "clamp.default", "clip.default")
@reads("clamp_min.default", "clamp_max.default")
def clamp(node: Node, output: Value) -> View | str:
    args = node.args
    low, high = {"relu": (0, None), "relu6": (0, 6)}.get(name_of(node)) or (
        args.get("min", args.get("min_val")),
        args.get("max", args.get("max_val")),
    )
    limits = [limit for limit in (low, high) if limit is not None]
    if mixed := mixed_dtypes(args["self"], output):
        return mixed
    if not all(_is_number(x) and x == x for x in limits):
        return f"the limits {low} and {high} are not both fixed numbers"
    number = float if is_float(output.dtype) else int
    low, high = (None if limit is None else number(limit) for limit in (low, high))
    if low is not None and high is not None:
        low = min(low, high)  # PyTorch applies the maximum last.
    return Clamp(input=args["self"], output=output, minimum=low, maximum=high)


@reads("leaky_relu")
def leaky_relu(node: Node, output: Value) -> View | str:
    slope = node.args["negative_slope"]
    if not _is_number(slope):
        return f"negative_slope={slope} is not a fixed number"
    return LeakyRelu(input=node.args["self"], output=output, slope=float(slope))


@reads("elu")
def elu(node: Node, output: Value) -> View | str:
    args = node.args
    if (args["scale"], args["input_scale"]) != (1, 1) or not _is_number(args["alpha"]):
        return "scale and input_scale must be 1, and alpha a fixed number"
    return Elu(input=args["self"], output=output, alpha=float(args["alpha"]))


@reads(*BINARY)
def binary(node: Node, output: Value) -> View | str:
    first, second, *_ = node.args.values()
    function = BINARY[name_of(node)]
    if name_of(node) == "rsub":
        first, second = second, first
    if function == "div":
        function = _DIVISIONS[node.args.get("rounding_mode")]
    if output.dtype == "bool":
        if function not in _ON_BOOLS:
            return "its operands are bool"
        function = _ON_BOOLS[function]
    if loses_range(first, output.dtype) or loses_range(second, output.dtype):
        return "a scalar operand is outside the range of float16"
    left, right = as_operand(first, output.dtype), as_operand(second, output.dtype)
    if left is None or right is None:
        return needs_cast(node, output)
    if node.args.get("alpha", 1) != 1:
        return f"alpha={node.args['alpha']} is not 1"
    if function == "pow" and is_float(output.dtype) and _is_number(second):
        if second in _POWERS:
            return Unary(function=_POWERS[second], input=left, output=output)
        if second in PRODUCT_POWERS:
            return f"the power {second} is computed by multiplying"
    return Binary(function=function, left=left, right=right, output=output)


@reads(*COMPARISONS)
def compare(node: Node, output: Value) -> View | str:
    operands = node.args["self"], node.args["other"]
    left, right = (as_operand(operand, promoted(*operands)) for operand in operands)
    if left is None or right is None:
        return needs_cast(node, output)
    return Compare(function=name_of(node), left=left, right=right, output=output)


@reads("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "masked_fill")
def where(node: Node, output: Value) -> View | str:
    names = ("mask", "value", "self") if "mask" in node.args else ("condition", "self", "other")
    condition, *sides = (node.args[name] for name in names)
    if_true, if_false = (as_operand(side, output.dtype) for side in sides)
    if if_true is None or if_false is None or condition.dtype != "bool":
        return needs_cast(node, output) or f"its condition is {condition.dtype}, not bool"
    return Where(condition=condition, if_true=if_true, if_false=if_false, output=output)


@reads("_to_copy")
def cast(node: Node, output: Value) -> View:
    return Cast(input=node.args["self"], output=output)
