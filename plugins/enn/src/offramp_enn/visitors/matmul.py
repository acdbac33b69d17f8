"""Linear layers and matmuls."""

import math

import numpy as np

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_enn.validation.shapes import dims
from offramp_enn.visitors.tensor import Tensor, weights


@register_node_visitor(quantized=True)
@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    operands = weights(graph, weight=node.weight, bias=node.bias)
    outputs, inputs = node.weight.shape
    x = Tensor(graph, node.input).with_rank(2)
    result = node.output.like(x.resized(-1, outputs))
    graph.add("FC", [x.value, *operands], [result], in_channels=inputs, out_channels=outputs)
    Tensor(graph, result).store(node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    """BATCH_MATMUL is known to take rank 3, without broadcasting."""
    batch = dims(node.output)[:-2]

    def stacked(x: Value) -> Value:
        if math.prod(x.shape[:-2]) != math.prod(batch):
            shape = (*batch, *dims(x)[-2:])
            if x.is_constant:
                x = graph.derive(lambda data: np.broadcast_to(data, shape), [x], shape, x.dtype)
            x = Tensor(graph, x).expand(shape).value
        return graph.reshape(x, (math.prod(batch), *x.shape[-2:]))

    if math.prod(node.right.shape[:-2]) == 1:
        left = graph.reshape(node.left, (1, math.prod(node.left.shape[:-1]), node.left.shape[-1]))
        right = graph.reshape(node.right, (1, *node.right.shape[-2:]))
    else:
        left, right = stacked(node.left), stacked(node.right)
    result = node.output.like((*left.shape[:2], right.shape[2]))
    graph.add("BATCH_MATMUL", [left, right], [result])
    Tensor(graph, result).store(node.output)
