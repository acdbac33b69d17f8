"""Matrix products."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import Tensor


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    x, weight = Tensor.of(graph, node.input), Tensor.of(graph, node.weight)
    bias = None if node.bias is None else Tensor.of(graph, node.bias)
    if bias is not None and bias.is_constant and weight.is_constant:
        x.op("fully_connected", [weight, bias], node.output.shape).store(node.output)
    else:
        product = x.op("fully_connected", [weight], node.output.shape)
        (product if bias is None else product + bias).store(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    left, right = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    left.op(
        "batch_matrix_multiply", [right], node.output.shape, transpose_b=node.transpose_right
    ).store(node.output)
