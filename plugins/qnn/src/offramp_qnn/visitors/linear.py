"""Matrix products."""

import math

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import require_float


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    require_float(graph, node.input)
    *batch, features = node.input.fixed_shape
    rows = graph.reshape(node.input, (math.prod(batch), features))
    operands = [rows, node.weight, *([node.bias] if node.bias else [])]
    shape = (rows.shape[0], node.weight.shape[0])
    if all(operand.is_constant for operand in operands[1:]):
        product = graph.emit("FullyConnected", operands, shape)
    else:
        product = graph.emit("MatMul", operands[:2], shape, transpose_in1=True)
        if node.bias:
            product = emit.elementwise(graph, "Add", product, node.bias)
    if node.output.rank > emit.SAFE_RANK:
        # Straight to a rank-5 result, the product gives garbage or crashes the library.
        product = emit.unfused(graph, graph.reshape(product, node.output.shape))
    emit.copy(graph, product, node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    require_float(graph, node.left)
    sides = [
        graph.reshape(side, (1,) * (node.output.rank - side.rank) + side.shape)
        for side in (node.left, node.right)
    ]
    shape = node.output.fixed_shape
    if len(shape) > emit.SAFE_RANK:
        sides = [emit.merge_leading(graph, side, shape) for side in sides]
        shape = (shape[0] * shape[1], *shape[2:])
    product = graph.emit("MatMul", sides, shape, transpose_in1=node.transpose_right)
    emit.copy(graph, product, node.output)
