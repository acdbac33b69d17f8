"""Linear and matmul."""

import math

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors.tensor import SAFE_RANK, Tensor, require_float


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    *batch, features = node.input.fixed_shape
    rows = require_float(graph, node.input).reshape((math.prod(batch), features))
    weight, *bias = (Tensor(graph, value) for value in (node.weight, node.bias) if value)
    shape = (rows.shape[0], weight.shape[0])
    if all(operand.is_constant for operand in (weight, *bias)):
        result = rows.op("FullyConnected", weight, *bias, shape=shape)
    else:
        result = sum(bias, rows.op("MatMul", weight, shape=shape, transpose_in1=True))
    if node.output.rank > SAFE_RANK:
        # Fused with a reshape to rank 5, the matmul gives garbage or crashes the library.
        result = result.reshape(node.output.shape).unfused()
    result.copy_to(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    shape = node.output.fixed_shape
    left, right = (require_float(graph, x).with_rank(len(shape)) for x in (node.left, node.right))
    if len(shape) > SAFE_RANK:
        left, right = left.merge_leading(shape), right.merge_leading(shape)
        shape = (shape[0] * shape[1], *shape[2:])
    left.op("MatMul", right, shape=shape, transpose_in1=node.transpose_right).copy_to(node.output)
