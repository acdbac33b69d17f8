"""Elementwise functions. Where one is composed, a comment says what OpenVINO's own gets wrong."""

import math
from collections.abc import Callable

from offramp.sdk import Builder, broadcast_shapes, ops, register_node_visitor
from offramp_openvino.visitors.tensor import Tensor

_NATIVE = {
    name: name.title()
    for name in "abs acos acosh asin asinh atan atanh cos cosh floor log sigmoid sin sinh".split()  # noqa: SIM905
} | {"ceil": "Ceiling", "hardsigmoid": "HSigmoid", "hardswish": "HSwish", "silu": "Swish"}
_NATIVE |= {"sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh"}
_ARITHMETIC = {"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Divide", "pow": "Power"}
_ARITHMETIC |= {"maximum": "Maximum", "minimum": "Minimum"}
_LOGICAL = {"logical_and": "LogicalAnd", "logical_or": "LogicalOr", "logical_xor": "LogicalXor"}
_COMPARE = {"eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual"}


def _exp(x: Tensor) -> Tensor:
    # Exp overflows early, from 88.4, and flushes denormal results.
    root = (x * 0.5).op("Exp")
    return root * root


def _log1p(x: Tensor) -> Tensor:
    ratio = x.clamp(-0.5, 1) / (x.clamp(-0.5, 1) + 2)
    return (ratio.op("Atanh") * 2).where(abs(x) < 0.5, (x + 1).op("Log"))


def _erf(x: Tensor) -> Tensor:
    # Erf loses its relative accuracy near 0.
    series = x * (1 - x * x * (1 / 3 - x * x * 0.1)) * (2 / math.sqrt(math.pi))
    return series.where(abs(x) < 0.1, x.op("Erf"))


def _is_negative(x: Tensor) -> Tensor:
    """Also true of -0.0."""
    return (x < 0) | (1 / x < 0)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    tie = y.like(0).where(y.eq(0), math.pi / 4)  # For 0 / 0 and inf / inf.
    angle = tie.where(abs(y).eq(abs(x)), abs(y / x).op("Atan"))
    return (math.pi - angle).where(_is_negative(x), angle).binary("copysign", y)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "erf": _erf,
    "exp": _exp,
    "exp2": lambda x: 2**x,
    "expm1": lambda x: (x * 0.5).op("Tanh") * (_exp(x) + 1),
    "gelu": lambda x: x.op("Gelu", approximation_mode="ERF"),
    "gelu_tanh": lambda x: x.op("Gelu", approximation_mode="TANH"),
    "isinf": lambda x: abs(x).eq(math.inf),  # On AVX2, IsInf and IsNaN overwrite their operand.
    "isnan": lambda x: x.ne(x),
    "log10": lambda x: x.op("Log") / math.log(10),
    "log1p": _log1p,
    "log2": lambda x: x.op("Log") / math.log(2),
    "logical_not": lambda x: x.to("bool").op("LogicalNot"),
    "neg": lambda x: x / -1,  # Negative, and a product with -1, give +0.0 for +0.0.
    "reciprocal": lambda x: 1 / x,
    "round": lambda x: x.op("Round", mode="half_to_even"),
    "rsqrt": lambda x: 1 / x.op("Sqrt"),
    "sign": lambda x: x.op("Sign").masked_fill(x.unary("isnan"), 0),
    "square": lambda x: x * x,
    "trunc": lambda x: x.op("Ceiling").where(x < 0, x.op("Floor")),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "atan2": _atan2,
    "copysign": lambda a, b: (-abs(a)).where(_is_negative(b), abs(a)),
    "prelu": lambda a, b: a.where(a > 0, a * b),
    "trunc_divide": lambda a, b: (a / b).unary("trunc"),
}


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    x, function = Tensor.of(graph, node.input), node.function
    graph.require(x.is_float or function == "logical_not", f"{function} takes no bools")
    graph.require(function != "bitwise_not", "OpenVINO takes no integers")
    (x.op(_NATIVE[function]) if function in _NATIVE else _UNARY[function](x)).store(node.output)


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    a, b, function = Tensor.of(graph, node.left), Tensor.of(graph, node.right), node.function
    table = _ARITHMETIC if a.is_float else _LOGICAL
    if function == "pow" and b.is_constant and not b.rank and b.value.data == 2:
        (a * a).store(node.output)
    elif function in table:
        a.op(table[function], b, shape=broadcast_shapes(a.shape, b.shape)).store(node.output)
    else:
        # Mod and FloorMod subtract a rounded product, and are far off for large quotients.
        graph.require(a.is_float and function in _BINARY, f"OpenVINO has no exact {function}")
        _BINARY[function](a, b).store(node.output)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    a, b = (Tensor.of(graph, x).to("float32") for x in (node.left, node.right))
    if node.function in ("gt", "ge"):  # Greater and GreaterEqual are true of NaN.
        a, b = b, a
    type = _COMPARE[node.function.replace("g", "l")]
    a.op(type, b, shape=broadcast_shapes(a.shape, b.shape), dtype="bool").store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    x = Tensor.of(graph, node.input).to("float32")
    low = -math.inf if node.minimum is None else float(node.minimum)
    high = math.inf if node.maximum is None else float(node.maximum)
    if (low, high) == (0, math.inf):
        x.op("Relu").store(node.output)
    elif -math.inf < low <= high < math.inf:
        x.op("Clamp", min=low, max=high).store(node.output)
    else:
        x = x if low == -math.inf else x.maximum(low)
        (x if high == math.inf else x.minimum(high)).store(node.output)


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    y = x.with_rank(1).op("PRelu", x.like(node.slope).with_rank(1))
    (y if node.slope else x.where(x > 0, x * 0)).store(node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    Tensor.of(graph, node.input).op("Elu", alpha=float(node.alpha)).store(node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    test, a, b = (Tensor.of(graph, x) for x in (node.condition, node.if_true, node.if_false))
    shape = broadcast_shapes(test.shape, a.shape, b.shape)
    test.op("Select", a, b, shape=shape, dtype=a.dtype).store(node.output)


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    scores, mask = Tensor.of(graph, node["scores"]), Tensor.of(graph, node["mask"])
    scores.masked_fill(mask < 0, -math.inf).store(node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    x, dtype = Tensor.of(graph, node.input), node.output.dtype
    graph.require(
        dtype in ("float32", "bool"), f"dtype {dtype}: OpenVINO gives only floats or bools"
    )
    # Convert gives False for NaN.
    y = x.op("Convert", dtype="float32", destination_type="f32") if x.dtype == "bool" else x
    (y.ne(0) if dtype == "bool" else y).store(node.output)
