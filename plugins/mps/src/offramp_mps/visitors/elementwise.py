"""Unary and binary functions, activations, comparisons, `where` and casts."""

import functools
import math
import operator
from collections.abc import Callable

from offramp.sdk import Builder, broadcast_shapes, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import BINARY, UNARY

_MAX_UNROLLED_POWER = 8


def _expm1(x: Tensor) -> Tensor:
    # `x / log(u)` cancels the rounding of `u`, which would otherwise dominate for a small `x`.
    u = x.unary("exp")
    near_zero = ((u - 1) * (x / u.unary("log"))).masked_fill(u.eq(1), x)
    return (u - 1).masked_fill(abs(x) < 0.5, near_zero)


def _log1p(x: Tensor) -> Tensor:
    u = x + 1
    log = u.unary("log")
    near_zero = (log * (x / (u - 1))).masked_fill(u.eq(1), x)
    return log.masked_fill(abs(x) < 0.5, near_zero)


def _gelu_tanh(x: Tensor) -> Tensor:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.unary("tanh") + 1)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).maximum(0).minimum(6) / 6


_COMPOSED_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "silu": lambda x: x * x.unary("sigmoid"),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).unary("erf") + 1),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    x, function = Tensor.upcast(graph, node.input), node.function
    if x.dtype in UNARY.get(x.op_name(function), ()):
        result = x.unary(function)
    elif x.is_float and function in _COMPOSED_UNARY:
        result = _COMPOSED_UNARY[function](x)
    elif function == "logical_not" or (function, x.dtype) == ("bitwise_not", "bool"):
        result = x.to("bool").op("not")
    elif function == "bitwise_not":
        result = x.op("bitwiseNOT")
    elif function == "square":
        result = x.widen_integers() * x.widen_integers() if x.dtype == "bool" else x * x
    # The rest are integers and bools, for which MPSGraph lacks these kernels.
    elif function in ("floor", "ceil", "trunc", "round", "abs"):
        result = x
    elif function in ("isnan", "isinf"):
        result = Tensor.scalar(graph, False, "bool").expand(x.shape)
    elif function == "sign":
        result = x.to("bool")
    elif function == "neg":
        result = 0 - x
    else:
        graph.refuse(f"MPSGraph has no {function} of {node.input.dtype}")
    result.store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    # MPSGraph's `reLU` and `clamp` would turn NaN into a number, and a maximum may lose -0.0.
    x = Tensor.upcast(graph, node.input)
    x = x.widen_integers() if x.dtype == "bool" else x
    if node.minimum is not None:
        x = x.masked_fill(x < node.minimum, node.minimum)
    if node.maximum is not None:
        x = x.masked_fill(x > node.maximum, node.maximum)
    x.store(node.output)


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    # MPSGraph's own takes a maximum, which is wrong for a slope above 1.
    x = Tensor.floating(graph, node.input)
    (x * node.slope).masked_fill(x > 0, x).store(node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    x = Tensor.floating(graph, node.input)
    (_expm1(x) * node.alpha).masked_fill(x > 0, x).store(node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    Tensor(graph, node.input).store(node.output)


def _signs_differ(mod: Tensor, other: Tensor) -> Tensor:
    return mod.ne(0) & ((mod < 0) ^ (other < 0))


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    return a.op("modulo", b, shape=broadcast_shapes(a.shape, b.shape))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    # Apple does not say which operand's sign `modulo` takes. This is right for either.
    if a.is_float:
        mod = _modulo(abs(a), abs(b))
        return mod.masked_fill(a.op("signbit", dtype="bool"), -mod)
    mod = _modulo(a, b)
    return mod.masked_fill(_signs_differ(mod, a), mod - b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    mod = _fmod(a, b)
    return mod.masked_fill(_signs_differ(mod, b), mod + b)


def _trunc_divide(a: Tensor, b: Tensor) -> Tensor:
    # Apple does not say how integer division rounds, so divide only exact multiples.
    return (a / b).unary("trunc") if a.is_float else (a - _fmod(a, b)) / b


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # Not floor(a / b): that quotient may round up to a whole number, as 1 / 0.1 does.
    mod = _fmod(a, b)
    whole = (a - mod) / b
    whole = whole.masked_fill(_signs_differ(mod, b), whole - 1)
    if not a.is_float:
        return whole
    quotient = a / b
    whole = whole.unary("round").masked_fill(whole.eq(0), _copysign(whole, quotient))
    return whole.masked_fill(b.eq(0), quotient)


def _copysign(a: Tensor, b: Tensor) -> Tensor:
    magnitude = abs(a)
    return magnitude.masked_fill(b.op("signbit", dtype="bool"), -magnitude)


def _power(a: Tensor, b: Tensor) -> Tensor:
    if b.value.is_constant and b.value.numel == 1:
        exponent = b.value.data.item()
        if exponent in range(1, _MAX_UNROLLED_POWER + 1):
            return functools.reduce(operator.mul, [a] * int(exponent))
    a.graph.require(
        a.is_float, f"integer powers need a constant exponent of 1 to {_MAX_UNROLLED_POWER}"
    )
    return a**b


def _divisor(b: Tensor) -> Tensor:
    if b.is_float or (b.value.is_constant and b.value.data.all()):
        return b
    zero = b.eq(0)
    return b.masked_fill(zero, 1).checked(zero, "integer division by zero")


_COMPOSED_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "pow": _power,
    "copysign": _copysign,
    "prelu": lambda x, slope: (x * slope).masked_fill(x > 0, x),
    "fmod": lambda a, b: _fmod(a, _divisor(b)),
    "remainder": lambda a, b: _remainder(a, _divisor(b)),
    "trunc_divide": lambda a, b: _trunc_divide(a, _divisor(b)),
    "floor_divide": lambda a, b: _floor_divide(a, _divisor(b)),
}


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    a, b, function = (
        Tensor.upcast(graph, node.left),
        Tensor.upcast(graph, node.right),
        node.function,
    )
    if function != "pow" and a.dtype in BINARY.get(a.op_name(function), ()):
        result = a.binary(function, b)
    elif a.dtype != "bool" and function in _COMPOSED_BINARY:
        result = _COMPOSED_BINARY[function](a, b)
    else:
        graph.refuse(f"MPSGraph has no {function} of {node.left.dtype}")
    result.store(node.output)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    a, b = (Tensor.upcast(graph, value).widen_integers() for value in (node.left, node.right))
    a.binary(node.function, b).store(node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    condition = Tensor(graph, node.condition).to("bool")
    Tensor(graph, node.if_true).where(condition, Tensor(graph, node.if_false)).store(node.output)
