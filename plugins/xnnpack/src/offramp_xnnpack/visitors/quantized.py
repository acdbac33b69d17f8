"""Operators on 8-bit activations."""

from offramp.sdk import Builder, Quantization, Value, ops, register_node_visitor
from offramp_xnnpack.visitors import movement, pooling, resize
from offramp_xnnpack.visitors.quantization import as_int8, unlimited
from offramp_xnnpack.visitors.tensor import Tensor, clamp_limits

_TABLES = {
    "gelu": "gelu",
    "gelu_tanh": "approxgelu",
    "hardswish": "hardswish",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}


def _qparams(value: Value, graph: Builder) -> Quantization:
    """An activation's int8 qparams, without its limits."""
    return unlimited(as_int8(value, graph))


def _integers(value: Value, graph: Builder) -> Tensor:
    _qparams(value, graph)
    return Tensor.of(graph, value)


def _store(result: Tensor, output: Value) -> None:
    """For a kernel that writes its result at the output's scale."""
    result.with_qparams(_qparams(output, result.graph)).store(output)


@register_node_visitor(quantized=True)
def convert(node: ops.Quantize | ops.Dequantize, graph: Builder) -> None:
    Tensor.of(graph, node.input).store(node.output)


@register_node_visitor(quantized=True)
def move(node: ops.Reshape | ops.Permute | ops.Slice, graph: Builder) -> None:
    _qparams(node.output, graph)
    if isinstance(node, ops.Permute):
        movement.permute(node, graph)
    elif isinstance(node, ops.Slice):
        movement.slice_(node, graph)
    else:
        movement.reshape(node, graph)


@register_node_visitor(quantized=True)
def pad(node: ops.Pad, graph: Builder) -> None:
    x = _integers(node.input, graph).converted(_qparams(node.output, graph))
    x.pad(dict(enumerate(node.padding)), float(node.value)).store(node.output)


@register_node_visitor(quantized=True)
def concat(node: ops.Concat, graph: Builder) -> None:
    qparams = _qparams(node.output, graph)
    parts = [_integers(value, graph).converted(qparams) for value in node.inputs]
    _store(Tensor.concat(parts, node.axis), node.output)


@register_node_visitor(quantized=True)
def clamp(node: ops.Clamp, graph: Builder) -> None:
    low, high = clamp_limits(node)
    graph.require(low <= high, "minimum: it must not be above the maximum")
    x = _integers(node.input, graph).converted(_qparams(node.output, graph))
    _store(x.clamp(low, high), node.output)


@register_node_visitor(quantized=True)
def unary(node: ops.Unary, graph: Builder) -> None:
    """XNNPACK makes a lookup table of the 256 results."""
    graph.require(node.function in _TABLES, f"XNNPACK has no {node.function} on integers")
    _store(_integers(node.input, graph).op(_TABLES[node.function]), node.output)


@register_node_visitor(quantized=True)
def binary(node: ops.Binary, graph: Builder) -> None:
    name = {"add": "add", "sub": "subtract", "mul": "multiply"}.get(node.function)
    if name is None:
        graph.refuse(f"XNNPACK has no {node.function} on integers")
    a, b, c = (_qparams(x, graph).scale.item() for x in (node.left, node.right, node.output))
    ratios, minimum = ([a * b / c], 2**-16) if name == "multiply" else ([a / c, b / c], 2**-10)
    graph.require(
        all(minimum <= ratio < 256 for ratio in ratios),
        "the scales of the operands and the result are too far apart for fixed point",
    )
    left, right = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    _store(left.op(name, right, shape=node.output.shape), node.output)


@register_node_visitor(quantized=True)
def reduce(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function in ("mean", "sum"), f"XNNPACK has no {node.function} of integers")
    _ = node.keepdim  # `store` reshapes to the output.
    _store(_integers(node.input, graph).reduce(node.function, node.axes), node.output)


@register_node_visitor(quantized=True, channels_last=True)
def average(node: ops.AdaptiveAvgPool, graph: Builder) -> None:
    whole = all(size == 1 for size in node.output.shape[1:-1])
    graph.require(whole, "XNNPACK averages integers only over the whole image")
    _store(_integers(node.input, graph).reduce("mean", range(1, node.input.rank - 1)), node.output)


@register_node_visitor(quantized=True, channels_last=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    axes = pooling.axes_of(node, graph, node.dilation)
    pooling.pool(_integers(node.input, graph), "max_pooling_2d", axes).store(node.output)


@register_node_visitor(quantized=True, channels_last=True)
def bilinear(node: ops.Resize, graph: Builder) -> None:
    same = _qparams(node.input, graph).is_same_as(_qparams(node.output, graph))
    graph.require(
        node.mode == "linear" and same, "XNNPACK resizes integers bilinearly, at one scale"
    )
    resize.resize(node, graph)
