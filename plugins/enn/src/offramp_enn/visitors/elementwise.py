"""Arithmetic, activations and casts."""

import math

import numpy as np

from offramp.sdk import FLOAT16_MAX, Builder, Value, ops, register_node_visitor
from offramp_enn import installation
from offramp_enn.validation.dtypes import FLOATS
from offramp_enn.visitors.functions import COMPOSED, expm1
from offramp_enn.visitors.tensor import BINARY, Tensor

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
    "exp": "Exp",
    "neg": "Neg",
    "silu": "Silu",
}


@register_node_visitor(quantized=True)
@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    if node.function in _UNARY:
        graph.add(_UNARY[node.function], [node.input], [node.output])
    else:
        graph.require(node.function in COMPOSED, f"ENN has no {node.function}")
        graph.require(not node.input.quantization, f"ENN has no integer {node.function}")
        COMPOSED[node.function](Tensor(graph, node.input)).store(node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    left = Tensor(graph, node.left)
    if node.function == "prelu":
        _prelu(left, Tensor(graph, node.right)).store(node.output)
    else:
        graph.require(node.function in BINARY, f"ENN has no {node.function}")
        _require_in_range(graph, node.left, node.right)
        left.write(node)


def _require_in_range(graph: Builder, *operands: Value) -> None:
    """Refuse constants that half precision cannot hold, apart from masks."""
    if graph.options.simulate_fp16 or not installation.missing():
        for value in operands:
            if value.is_constant and value.dtype == "float32":
                sizes = np.abs(value.data)
                graph.require(
                    not np.any((sizes > FLOAT16_MAX) & (sizes < _MASK_MAGNITUDE)),
                    f"a constant is too large: half precision ends at {FLOAT16_MAX:g}",
                )


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    count = math.prod(slope.shape)
    per_channel = x.rank == 4 and slope.shape in [(x.shape[1], 1, 1), (1, x.shape[1], 1, 1)]
    if slope.is_constant and (count == 1 or per_channel):
        return x.op("PRELU", slope.reshape([count]))
    # ENN has no select, and 0 * inf is NaN. But `y ** 0` is 1 for every y, even NaN.
    if not (slope.is_constant and np.isfinite(slope.value.data).all()):
        not_positive = 0 ** x.to("float32").op("RELU")
        slope = (slope.to("float32") ** not_positive).to(x.dtype)
    return x.op("RELU") + x.minimum(0) * slope


@register_node_visitor(quantized=True)
@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    graph.add("LeakyRelu", [node.input], [node.output], alpha=float(node.slope))


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    x = Tensor(graph, node.input)
    negative, alpha = x.minimum(0), x.like(node.alpha)
    if not math.isfinite(node.alpha):
        # As for PReLU, the factor is 1 where the input is not negative.
        alpha = alpha ** (1 - 0 ** (-negative))
    (x.op("RELU") + expm1(negative) * alpha).store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    x, low, high = Tensor(graph, node.input), node.minimum, node.maximum
    graph.require(x.dtype in FLOATS, f"{x.dtype}: ENN does not compute in exact integers")
    if low is not None and high is not None and low <= high:
        x = x.op("CLIP", minimum=float(low), maximum=float(high))
    else:
        # CLIP needs both bounds, and a made-up one would turn an infinity into a number.
        if low is not None:
            x = x.maximum(low) if low else x.op("RELU")
        if high is not None:
            x = x.minimum(high)
    x.store(node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    dtype = node.output.dtype
    graph.require(dtype in FLOATS, f"to {dtype}: how CAST rounds to an integer is not known")
    graph.add("CAST", [node.input], [node.output], out_dtype=dtype.upper())
