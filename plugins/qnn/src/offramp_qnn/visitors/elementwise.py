"""Arithmetic, activations and logic."""

import math

import numpy as np

from offramp.sdk import FLOAT16_MAX, Builder, ops, register_node_visitor
from offramp_qnn.visitors import exact
from offramp_qnn.visitors.functions import FUNCTIONS, divide, exp, log
from offramp_qnn.visitors.tensor import (
    SMALLEST,
    Tensor,
    require_float,
    require_in_range,
    require_number,
)

# Fused into a matmul or a convolution, these have 3 to 10 times the error.
_INACCURATE_WHEN_FUSED = ("gelu", "tanh")
_DISCONTINUOUS = "rounding the operands to fp16 could move the result by a whole step"
_STEEP = "rounding the operand to fp16 changes the result too much where the slope is steep"
_REFUSED = {
    **dict.fromkeys(
        ("floor", "ceil", "round", "trunc", "sign", "copysign", "atan2"), _DISCONTINUOUS
    ),
    **dict.fromkeys(("floor_divide", "trunc_divide", "remainder", "fmod"), _DISCONTINUOUS),
    "logical_not": "rounding to fp16 could make a small number zero",
    **dict.fromkeys(("tan", "asin", "acos", "acosh", "atanh"), _STEEP),
    **dict.fromkeys(("isnan", "isinf"), "the NPU holds neither NaN nor infinity"),
}


def _refuse(graph: Builder, function: str) -> None:
    graph.refuse(f"{function}: {_REFUSED.get(function, 'QNN has no such op')}")


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    if build := exact.FUNCTIONS.get((node.input.dtype, node.function)):
        build(Tensor(graph, node.input)).copy_to(node.output)
        return
    x = require_float(graph, node.input)
    if node.function not in FUNCTIONS:
        _refuse(graph, node.function)
    x = x.unfused() if node.function in _INACCURATE_WHEN_FUSED else x
    FUNCTIONS[node.function](x).store(node.output)


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    function, output = node.function, node.output
    left, right = Tensor(graph, node.left), Tensor(graph, node.right)
    if build := exact.FUNCTIONS.get((left.dtype, function)):
        build(left, right).copy_to(output)
        return
    require_float(graph, output)
    require_in_range(graph, node.left, node.right)
    if function in ("add", "maximum"):
        left, right = _kept_positive(left), _kept_positive(right)
    if function in ("add", "sub", "mul", "maximum", "minimum"):
        left.binary(function, right).store(output)
    elif function == "div" and right.is_constant:
        sizes = np.abs(node.right.data)
        graph.require(
            np.all((sizes <= FLOAT16_MAX) & (sizes >= 1 / FLOAT16_MAX)),
            "a constant divisor, or its reciprocal, is beyond fp16's range",
        )
        (left / right).store(output)
    elif function == "div":
        divide(left, right).store(output)
    elif function == "pow":
        _power(left, right).copy_to(output)
    elif function == "prelu":
        _prelu(left, right).store(output)
    else:
        _refuse(graph, function)


def _scalar(x: Tensor) -> float | None:
    return float(x.value.data.item()) if x.is_constant and x.value.numel == 1 else None


def _kept_positive(x: Tensor) -> Tensor:
    """An eps that guards a division must not round to 0."""
    return x.scalar(x.graph, SMALLEST, x.dtype) if 0 < (_scalar(x) or 0) < SMALLEST else x


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """The native op gives 0 for `0 ** 0`, and garbage where the result underflows."""
    number, power = _scalar(base), _scalar(exponent)
    if number is not None and 0 < number < math.inf:
        return exp(exponent * math.log(number))
    if power is None or not 0 < abs(power) < FLOAT16_MAX:
        base.graph.refuse(
            "pow: needs one positive constant as the base or one as a non-zero exponent"
        )
    if power in (0.5, -0.5):
        return FUNCTIONS["sqrt" if power > 0 else "rsqrt"](base)
    if power.is_integer():
        return _integer_power(base if power > 0 else divide(1, base), int(abs(power)))
    result = exp(log(base) * power)
    return (result * base.unary("sign") if power > 0 else result).masked_fill(base < 0, math.inf)


def _integer_power(base: Tensor, power: int) -> Tensor:
    if power == 1:
        return base
    result = _integer_power(base * base, power // 2)
    return result * base if power % 2 else result


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    if _scalar(slope) is not None and slope.rank <= x.rank:
        return x.activation("Prelu", slope.reshape((1,)))
    return x.activation("Relu") + x.minimum(0) * slope


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    x = require_float(graph, node.input)
    _prelu(x, x.like(node.slope)).store(node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    require_float(graph, node.input).activation("Elu", alpha=float(node.alpha)).store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    if node.input.dtype == "int32":
        x = Tensor(graph, node.input)
        for function, limit in (("maximum", node.minimum), ("minimum", node.maximum)):
            if limit is not None:
                graph.require(-(2**31) <= limit < 2**31, "a limit is beyond int32's range")
                x = x.binary(function, limit)
        x.copy_to(node.output)
        return
    x = require_float(graph, node.input)
    low = -FLOAT16_MAX if node.minimum is None else max(node.minimum, -FLOAT16_MAX)
    low = SMALLEST if 0 < low < SMALLEST else low
    high = FLOAT16_MAX if node.maximum is None else min(node.maximum, FLOAT16_MAX)
    graph.require(
        low <= FLOAT16_MAX and high >= -FLOAT16_MAX, "a limit is NaN or beyond fp16's range"
    )
    if (low, high) == (0, FLOAT16_MAX):
        x.activation("Relu").store(node.output)
    else:
        x = x.clamp(low, high) if low < high else x.maximum(low).minimum(high)
        x.store(node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    require_number(graph, node.output)
    require_in_range(graph, node.if_true, node.if_false)
    mask, x, y = (Tensor(graph, value) for value in (node.condition, node.if_true, node.if_false))
    x.where(mask, y).store(node.output)
