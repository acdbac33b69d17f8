"""Convolutions, in PyTorch's own layouts. The core rewrites 1-D ones as 2-D."""

from collections.abc import Iterable

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_mps.visitors.matmul import matmul_operand
from offramp_mps.visitors.tensor import Tensor, pad


def flat_padding(padding: Iterable[tuple[int, int]]) -> list[int]:
    return [edge for pair in padding for edge in pair]


def _add_bias_and_store(result: Tensor, node: ops.Conv | ops.ConvTranspose) -> None:
    if node.bias is not None:
        bias = Tensor(result.graph, node.bias)
        result = result + bias.reshape((1, *bias.shape, *[1] * (result.rank - 2))).to(result.dtype)
    result.store(node.output)


@register_node_visitor
def conv(node: ops.Conv, graph: Builder) -> None:
    graph.require(node.input.rank > 3, "MPSGraph convolves two or three spatial axes")
    x, weight = matmul_operand(graph, node.input), matmul_operand(graph, node.weight)
    kind, extra = "convolution", {"groups": node.groups}
    # With several filters for each channel it stays a grouped convolution.
    if node.groups > 1 and x.rank == 4 and weight.shape[:2] == (node.groups, 1):
        kind, extra = "depthwiseConvolution", {}
        weight = weight.reshape((1, node.groups, *weight.shape[2:]))
    result = x.op(
        kind,
        weight,
        shape=node.output.shape,
        dtype=x.dtype,
        strides=node.stride,
        dilations=node.dilation,
        padding=flat_padding(node.padding),
        **extra,
    )
    _add_bias_and_store(result, node)


@register_node_visitor
def conv_transpose(node: ops.ConvTranspose, graph: Builder) -> None:
    """The gradient of the convolution that maps the output's shape to the input's."""
    graph.require(node.input.rank > 3, "MPSGraph convolves two or three spatial axes")
    operand = matmul_operand if node.input.rank == 4 else Tensor.floating
    padding, zeros = [], []
    for (before, after), extra, stride in zip(
        node.padding, node.output_padding, node.stride, strict=True
    ):
        # The output shape implies an output padding below the stride. A larger one needs zeros.
        surplus = extra if extra >= stride else 0
        padding.append((before, max(after - surplus, 0)))
        zeros.append(max(surplus - after, 0))
    shape = node.output.shape
    result = operand(graph, node.input).op(
        "convolutionDataGradient",
        operand(graph, node.weight),
        shape=(*shape[:2], *(size - count for size, count in zip(shape[2:], zeros, strict=True))),
        strides=node.stride,
        dilations=node.dilation,
        padding=flat_padding(padding),
        groups=node.groups,
    )
    _add_bias_and_store(pad(result, [(0, count) for count in zeros]), node)
