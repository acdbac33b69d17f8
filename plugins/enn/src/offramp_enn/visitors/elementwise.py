"""Arithmetic, activations and casts."""

import math
from collections.abc import Callable

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_enn import installation
from offramp_enn.dtypes import FLOATS, LARGEST
from offramp_enn.visitors.common import aligned, assign, combine

# A constant this large stands for infinity, as in an attention mask.
_MASK_MAGNITUDE = 1e9
_UNARY = {
    "gelu": "GELU",
    "hardswish": "HARDSWISH",
    "hardsigmoid": "HardSigmoid",
    "sigmoid": "SIGMOID",
    "tanh": "TANH",
    "sqrt": "SQRT",
    "rsqrt": "RSQRT",
    "log": "LOG",
    "sin": "Sin",
    "cos": "Cos",
}
_BINARY = {
    "add": "ELTSUM",
    "sub": "SUB",
    "mul": "ELTMUL",
    "div": "ELTDIV",
    "maximum": "MAXIMUM",
    "minimum": "MIN",
    "pow": "POW",
}


def _apply(graph: Builder, type: str, x: Value) -> Value:
    return graph.emit(type, [x], x.shape)


def _times(graph: Builder, x: Value, factor: Value | float) -> Value:
    return combine(graph, "ELTMUL", x, factor)


def _exp(graph: Builder, x: Value) -> Value:
    return combine(graph, "POW", math.e, x)


def _expm1(graph: Builder, x: Value) -> Value:
    """`tanh(x / 2) * (exp(x) + 1)`, which keeps the digits that `exp(x) - 1` loses near zero."""
    half = _apply(graph, "TANH", _times(graph, x, 0.5))
    return _times(graph, half, combine(graph, "ELTSUM", _exp(graph, x), 1))


def _cosh(graph: Builder, x: Value) -> Value:
    """Halved in the exponent, so that it overflows only where the result does."""
    rising = _exp(graph, combine(graph, "SUB", x, math.log(2)))
    falling = _exp(graph, combine(graph, "SUB", -math.log(2), x))
    return combine(graph, "ELTSUM", rising, falling)


def _gelu_tanh(graph: Builder, x: Value) -> Value:
    """ENN's GELU has no `approximate`. Uses `1 + tanh(u) = 2 * sigmoid(2 * u)`."""
    scale = math.sqrt(8 / math.pi)
    factor = combine(graph, "ELTSUM", _times(graph, _times(graph, x, x), 0.044715 * scale), scale)
    return _times(graph, x, _apply(graph, "SIGMOID", _times(graph, x, factor)))


# The functions that ENN lacks, in terms of those that it has.
_COMPOSED: dict[str, Callable[[Builder, Value], Value]] = {
    "neg": lambda g, x: _times(g, x, -1),
    # Adding zero turns -0.0 into 0.0.
    "abs": lambda g, x: combine(g, "ELTSUM", combine(g, "MAXIMUM", x, _times(g, x, -1)), 0),
    "square": lambda g, x: _times(g, x, x),
    "reciprocal": lambda g, x: combine(g, "ELTDIV", 1, x),
    "exp": _exp,
    "exp2": lambda g, x: combine(g, "POW", 2, x),
    "expm1": _expm1,
    "log2": lambda g, x: _times(g, _apply(g, "LOG", x), 1 / math.log(2)),
    "log10": lambda g, x: _times(g, _apply(g, "LOG", x), 1 / math.log(10)),
    "tan": lambda g, x: combine(g, "ELTDIV", _apply(g, "Sin", x), _apply(g, "Cos", x)),
    "cosh": _cosh,
    "sinh": lambda g, x: _times(g, _apply(g, "TANH", x), _cosh(g, x)),
    "silu": lambda g, x: _times(g, x, _apply(g, "SIGMOID", x)),
    "gelu_tanh": _gelu_tanh,
}


@register_node_visitor(quantized=True)
@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    if node.function in _UNARY:
        graph.add(_UNARY[node.function], [node.input], [node.output])
    else:
        graph.require(node.function in _COMPOSED, f"ENN has no {node.function}")
        assign(graph, _COMPOSED[node.function](graph, node.input), node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    if node.function == "prelu":
        assign(graph, _prelu(graph, node.left, node.right), node.output)
    else:
        graph.require(node.function in _BINARY, f"ENN has no {node.function}")
        _require_in_range(graph, node.left, node.right)
        operands = aligned(graph, [node.left, node.right], node.output.rank)
        graph.add(_BINARY[node.function], operands, [node.output])


def _require_in_range(graph: Builder, *operands: Value) -> None:
    """Refuse constants that half precision cannot hold, apart from masks."""
    if graph.options.simulate_fp16 or not installation.missing():
        for value in operands:
            if value.is_constant and value.dtype == "float32":
                sizes = np.abs(value.data)
                graph.require(
                    not np.any((sizes > LARGEST) & (sizes < _MASK_MAGNITUDE)),
                    f"a constant is too large: half precision ends at {LARGEST:g}",
                )


def _prelu(graph: Builder, x: Value, slope: Value) -> Value:
    per_channel = x.rank == 4 and slope.shape in [(x.shape[1], 1, 1), (1, x.shape[1], 1, 1)]
    if slope.is_constant and (slope.numel == 1 or per_channel):
        return graph.emit("PRELU", [x, graph.reshape(slope, [slope.numel])], x.shape)
    # ENN has no select, and 0 * inf is NaN. But `y ** 0` is 1 for every y, even NaN.
    if not (slope.is_constant and np.isfinite(slope.data).all()):
        wide, wide_slope = (_cast(graph, operand, "float32") for operand in (x, slope))
        not_positive = combine(graph, "POW", 0, _apply(graph, "RELU", wide))
        slope = _cast(graph, combine(graph, "POW", wide_slope, not_positive), x.dtype)
    below = _times(graph, combine(graph, "MIN", x, 0), slope)
    return combine(graph, "ELTSUM", _apply(graph, "RELU", x), below)


def _cast(graph: Builder, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    result = graph.value(x.shape, dtype)
    graph.add("CAST", [x], [result], out_dtype=dtype.upper())
    return result


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    graph.add("PRELU", [node.input, graph.constant([node.slope], node.input.dtype)], [node.output])


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    alpha: Value | float = node.alpha
    negative = combine(graph, "MIN", node.input, 0)
    if not math.isfinite(node.alpha):
        # As for PReLU, the factor is 1 where the input is not negative.
        is_zero = combine(graph, "POW", 0, _times(graph, negative, -1))
        alpha = combine(graph, "POW", alpha, combine(graph, "SUB", 1, is_zero))
    below = _times(graph, _expm1(graph, negative), alpha)
    graph.add("ELTSUM", [_apply(graph, "RELU", node.input), below], [node.output])


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    x, low, high = node.input, node.minimum, node.maximum
    graph.require(x.dtype in FLOATS, f"{x.dtype}: ENN does not compute in exact integers")
    if low is not None and high is not None and low <= high:
        x = graph.emit("CLIP", [x], x.shape, minimum=float(low), maximum=float(high))
    else:
        # CLIP needs both bounds, and a made-up one would turn an infinity into a number.
        if low is not None:
            x = combine(graph, "MAXIMUM", x, low) if low else _apply(graph, "RELU", x)
        if high is not None:
            x = combine(graph, "MIN", x, high)
    assign(graph, x, node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    dtype = node.output.dtype
    graph.require(dtype in FLOATS, f"to {dtype}: how CAST rounds to an integer is not known")
    graph.add("CAST", [node.input], [node.output], out_dtype=dtype.upper())
