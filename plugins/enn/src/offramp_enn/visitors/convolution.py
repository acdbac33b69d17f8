"""Convolutions and transposed convolutions."""

from typing import Any

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_enn.validation.shapes import dims
from offramp_enn.visitors.tensor import Tensor, concat, weights, window


def _geometry(graph: Builder, node: ops.Conv | ops.ConvTranspose) -> dict[str, Any]:
    kernel = node.weight.shape[2:]
    parameters = window(
        graph, node.padding, kernel=kernel, stride=node.stride, dilation=node.dilation
    )
    return {**parameters, "padding_type": "CONSTANT"}


def _channels(x: Value, output: Value, groups: int) -> dict[str, Any]:
    return {"in_channels": x.shape[1], "out_channels": output.shape[1], "groups": groups}


def _is_depthwise(node: ops.Conv | ops.ConvTranspose) -> bool:
    return node.input.shape[1] == node.output.shape[1] == node.groups


@register_node_visitor(quantized=True)
@register_node_visitor
def conv(node: ops.Conv, graph: Builder) -> None:
    graph.add(
        "DWCONV2D" if _is_depthwise(node) else "CONV2D",
        [node.input, *weights(graph, weight=node.weight, bias=node.bias)],
        [node.output],
        **_geometry(graph, node),
        **_channels(node.input, node.output, node.groups),
    )


@register_node_visitor(quantized=True)
@register_node_visitor
def conv_transpose(node: ops.ConvTranspose, graph: Builder) -> None:
    graph.require(
        not any(node.output_padding) and all(before == after for before, after in node.padding),
        "output_padding, or uneven padding: DECONV2D has no parameter for it",
    )
    geometry = _geometry(graph, node)
    operands = weights(graph, weight=node.weight, bias=node.bias)

    def deconv(type: str, groups: int, x: Value, weight: Value, *bias: Value) -> Tensor:
        result = node.output.like(Tensor(graph, node.output).resized(1, weight.shape[1] * groups))
        inputs = [x, graph.permute(weight, (1, 0, 2, 3)), *bias]
        graph.add(type, inputs, [result], **geometry, **_channels(x, result, groups))
        return Tensor(graph, result)

    if node.groups == 1:
        result = deconv("DECONV2D", 1, node.input, *operands)
    elif _is_depthwise(node) and np.isfinite(node.weight.data).all():
        # `legalize` rewrites this with zeros between the elements, and 0 * inf would be NaN.
        result = deconv("DWDECONV2D", node.groups, node.input, *operands)
    else:
        graph.require(not node.input.quantization, "groups: DECONV2D takes integers in one group")
        shape = Tensor(graph, node.input).resized(1, node.input.shape[1] // node.groups)
        pieces = tuple(graph.value(shape, node.input.dtype) for _ in range(node.groups))
        graph.visit(ops.Split(input=node.input, axis=1, outputs=pieces))
        results = [
            deconv("DECONV2D", 1, piece, *(_group(graph, x, i, node.groups) for x in operands))
            for i, piece in enumerate(pieces)
        ]
        result = concat(results, 1)
    result.store(node.output)


def _group(graph: Builder, constant: Value, index: int, groups: int) -> Value:
    size = dims(constant)[0] // groups
    rows = slice(index * size, (index + 1) * size)
    return graph.derive(lambda x: x[rows], [constant], (size, *constant.shape[1:]), constant.dtype)
