"""Functions of one element, and activations."""

import math
from collections.abc import Callable

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_mps.visitors.tensor import Tensor
from offramp_mps.vocabulary import UNARY

_RENAMED = {
    "abs": "absolute",
    "neg": "negative",
    "sqrt": "squareRoot",
    "rsqrt": "reverseSquareRoot",
    "exp": "exponent",
    "exp2": "exponentBase2",
    "log": "logarithm",
    "log2": "logarithmBase2",
    "log10": "logarithmBase10",
    "trunc": "truncate",
    "round": "rint",  # MPSGraph's own `round` sends ties away from zero.
    "isnan": "isNaN",
    "isinf": "isInfinite",
}


def _expm1(x: Tensor) -> Tensor:
    # `x / log(u)` cancels the rounding of `u`, which would otherwise swamp a small `x`.
    u = x.op("exponent")
    near_zero = ((u - 1) * (x / u.op("logarithm"))).unless(u.equals(1), x)
    return (u - 1).unless(x.op("absolute") < 0.5, near_zero)


def _log1p(x: Tensor) -> Tensor:
    u = x + 1
    plain = u.op("logarithm")
    near_zero = (plain * (x / (u - 1))).unless(u.equals(1), x)
    return plain.unless(x.op("absolute") < 0.5, near_zero)


def _gelu_tanh(x: Tensor) -> Tensor:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.op("tanh") + 1)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).maximum(0).minimum(6) / 6


_OF_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "silu": lambda x: x * x.op("sigmoid"),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).op("erf") + 1),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    x, function = Tensor.wide(graph, node.input), node.function
    name = _RENAMED.get(function, function)
    if x.dtype in UNARY.get(name, ()):
        result = x.op(name)
    elif x.is_float and function in _OF_FLOATS:
        result = _OF_FLOATS[function](x)
    elif function == "logical_not" or (function, x.dtype) == ("bitwise_not", "bool"):
        result = x.to("bool").op("not")
    elif function == "bitwise_not":
        result = x.op("bitwiseNOT")
    elif function == "square":
        result = x.reducible() * x.reducible() if x.dtype == "bool" else x * x
    # The rest are integers and bools, for which MPSGraph lacks these kernels.
    elif function in ("floor", "ceil", "trunc", "round", "abs"):
        result = x
    elif function in ("isnan", "isinf"):
        result = Tensor.scalar(graph, False, "bool").expand(x.shape)
    elif function == "sign":
        result = x.to("bool")
    elif function == "neg":
        result = x.like(0) - x
    else:
        graph.refuse(f"MPSGraph has no {function} of {node.input.dtype}")
    result.store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    # MPSGraph's `reLU` and `clamp` would turn NaN into a number, and a maximum may lose -0.0.
    x = Tensor.wide(graph, node.input)
    x = x.reducible() if x.dtype == "bool" else x
    if node.minimum is not None:
        x = x.unless(x < node.minimum, node.minimum)
    if node.maximum is not None:
        x = x.unless(x > node.maximum, node.maximum)
    x.store(node.output)


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    # MPSGraph's own takes a maximum, which is wrong for a slope above 1.
    x = Tensor.real(graph, node.input)
    (x * node.slope).unless(x > 0, x).store(node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    x = Tensor.real(graph, node.input)
    (_expm1(x) * node.alpha).unless(x > 0, x).store(node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    Tensor(graph, node.input).store(node.output)
