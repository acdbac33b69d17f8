"""Arithmetic, activations and logic."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.options import LARGEST
from offramp_qnn.visitors import emit, exact
from offramp_qnn.visitors.emit import SMALLEST, elementwise, require_float, require_in_range
from offramp_qnn.visitors.functions import FUNCTIONS, divide, exp, log, undefined_where

_ARITHMETIC = {
    "add": "Add",
    "sub": "Subtract",
    "mul": "Multiply",
    "maximum": "Maximum",
    "minimum": "Minimum",
}
# Fused into a matrix product or a convolution, these have 3 to 10 times the error.
_COARSE_WHEN_FUSED = ("gelu", "tanh")
_JUMPS = "rounding the operands to fp16 could move the result by a whole step"
_POLES = "rounding the operand to fp16 changes the result too much where the slope is steep"
_REFUSED = {
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "sign", "copysign", "atan2"), _JUMPS),
    **dict.fromkeys(("floor_divide", "trunc_divide", "remainder", "fmod"), _JUMPS),
    "logical_not": "rounding to fp16 could make a small number zero",
    **dict.fromkeys(("tan", "asin", "acos", "acosh", "atanh"), _POLES),
    **dict.fromkeys(("isnan", "isinf"), "the NPU holds neither NaN nor infinity"),
}


def _refuse(graph: Builder, function: str) -> None:
    graph.refuse(f"{function}: {_REFUSED.get(function, 'QNN has no such op')}")


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    if build := exact.FUNCTIONS.get((node.input.dtype, node.function)):
        emit.copy(graph, build(graph, node.input), node.output)
        return
    require_float(graph, node.input)
    if node.function not in FUNCTIONS:
        _refuse(graph, node.function)
    x = emit.unfused(graph, node.input) if node.function in _COARSE_WHEN_FUSED else node.input
    FUNCTIONS[node.function](graph, x, node.output)


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    function, left, right, output = node.function, node.left, node.right, node.output
    if build := exact.FUNCTIONS.get((left.dtype, function)):
        emit.copy(graph, build(graph, left, right), output)
        return
    require_float(graph, output)
    require_in_range(graph, left, right)
    if function in ("add", "maximum"):
        left, right = (_kept_positive(graph, side) for side in (left, right))
    if function in _ARITHMETIC:
        elementwise(graph, _ARITHMETIC[function], left, right, output=output)
    elif function == "div" and right.is_constant:
        sizes = np.abs(right.data)
        graph.require(
            np.all((sizes <= LARGEST) & (sizes >= 1 / LARGEST)),
            "a constant divisor, or its reciprocal, is beyond fp16's range",
        )
        elementwise(graph, "Divide", left, right, output=output)
    elif function == "div":
        divide(graph, left, right, output)
    elif function == "pow":
        _power(graph, left, right, output)
    elif function == "prelu":
        _prelu(graph, left, right, output)
    else:
        _refuse(graph, function)


def _scalar(value: Value) -> float | None:
    return float(value.data.item()) if value.is_constant and value.numel == 1 else None


def _kept_positive(graph: Builder, value: Value) -> Value:
    """An eps that guards a division must not round to 0."""
    return graph.constant(SMALLEST, value.dtype) if 0 < (_scalar(value) or 0) < SMALLEST else value


def _power(graph: Builder, base: Value, exponent: Value, output: Value) -> None:
    """The native op gives 0 for `0 ** 0`, and garbage where the result underflows."""
    number, power = _scalar(base), _scalar(exponent)
    if number is not None and 0 < number < math.inf:
        result = exp(graph, elementwise(graph, "Multiply", exponent, math.log(number)))
    elif power is None or not 0 < abs(power) < LARGEST:
        graph.refuse("pow: needs one positive constant as the base or one as a non-zero exponent")
    elif power in (0.5, -0.5):
        result = FUNCTIONS["sqrt" if power > 0 else "rsqrt"](graph, base, base.like(base.shape))
    elif power.is_integer():
        result = _whole_power(graph, base if power > 0 else divide(graph, 1, base), int(abs(power)))
    else:
        result = exp(graph, elementwise(graph, "Multiply", log(graph, base), power))
        if power > 0:
            result = elementwise(graph, "Multiply", result, elementwise(graph, "Sign", base))
        result = undefined_where(graph, "Less", base, result)
    emit.copy(graph, result, output)


def _whole_power(graph: Builder, base: Value, power: int) -> Value:
    if power == 1:
        return base
    result = _whole_power(graph, elementwise(graph, "Multiply", base, base), power // 2)
    return elementwise(graph, "Multiply", result, base) if power % 2 else result


def _prelu(graph: Builder, x: Value, slope: Value, output: Value) -> None:
    if _scalar(slope) is not None and x.shape == output.shape:
        emit.pointwise(graph, "Prelu", [x, graph.reshape(slope, (1,))], output)
        return
    below = elementwise(graph, "Multiply", elementwise(graph, "Minimum", x, 0), slope)
    elementwise(graph, "Add", emit.pointwise(graph, "Relu", [x]), below, output=output)


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    require_float(graph, node.input)
    _prelu(graph, node.input, graph.constant(node.slope), node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    require_float(graph, node.input)
    emit.pointwise(graph, "Elu", [node.input], node.output, alpha=float(node.alpha))


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    if node.input.dtype == "int32":
        x = node.input
        for name, limit in (("Maximum", node.minimum), ("Minimum", node.maximum)):
            if limit is not None:
                graph.require(-(2**31) <= limit < 2**31, "a limit is beyond int32's range")
                x = elementwise(graph, name, x, limit)
        emit.copy(graph, x, node.output)
        return
    require_float(graph, node.input)
    low = -LARGEST if node.minimum is None else max(node.minimum, -LARGEST)
    low = SMALLEST if 0 < low < SMALLEST else low
    high = LARGEST if node.maximum is None else min(node.maximum, LARGEST)
    graph.require(low <= LARGEST and high >= -LARGEST, "a limit is NaN or beyond fp16's range")
    if (low, high) == (0, LARGEST):
        emit.pointwise(graph, "Relu", [node.input], node.output)
    elif low < high:
        emit.clamp(graph, node.input, low, high, node.output)
    else:
        raised = elementwise(graph, "Maximum", node.input, low)
        elementwise(graph, "Minimum", raised, high, output=node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    emit.require_number(graph, node.output)
    require_in_range(graph, node.if_true, node.if_false)
    elementwise(graph, "Select", node.condition, node.if_true, node.if_false, output=node.output)
