"""Linear layers, matmuls and attention's causal mask."""

import math

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import INF, Tensor

_LOWEST = float(np.finfo(np.float32).min)
# Up to this many scores for each head, four more passes over them cost a layer under 5%.
_FEW_SCORES = 64 * 64


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    x, weight = Tensor.of(graph, node.input), Tensor.of(graph, node.weight)
    bias = None if node.bias is None else Tensor.of(graph, node.bias)
    if bias is not None and bias.is_constant and weight.is_constant:
        x.op("fully_connected", weight, bias, shape=node.output.shape).store(node.output)
    else:
        product = x.op("fully_connected", weight, shape=node.output.shape)
        (product if bias is None else product + bias).store(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    left, right = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    left.op(
        "batch_matrix_multiply", right, shape=node.output.shape, transpose_b=node.transpose_right
    ).store(node.output)


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """It must hide a NaN in a later key. The adapter adds it, and reruns the call if NaN appears.

    ExecuTorch cannot, so it takes a minimum with +inf or -inf. On x86, XNNPACK's gives its second
    operand if the first is NaN. A masked NaN becomes -inf, and any other becomes +inf, which the
    softmax turns back into NaN.
    """
    scores, mask = Tensor.of(graph, node["scores"]), Tensor.of(graph, node["mask"])
    if graph.for_pte:
        scores.binary("minimum", (mask + 1) * INF).store(node.output)
    else:
        scores.binary("causal_mask", mask).store(node.output)


@register_node_visitor(target="prims.offramp_attention_softmax.default")
def attention_softmax(node: ops.Call, graph: Builder) -> None:
    """A row of -inf must give zeros. XNNPACK gives NaN, and the adapter then reruns the call.

    ExecuTorch cannot. There, if the scores are few, such a row is made finite and then zeroed.
    """
    scores = Tensor.of(graph, node["self"])
    if not graph.for_pte:
        scores.op("softmax", attention=True).store(node.output)
        return
    count = math.prod(scores.shape[-2:])
    graph.require(isinstance(count, int) and count <= _FEW_SCORES, "a plain softmax is faster")
    largest = scores.reduce("max", [scores.rank - 1])
    # Positive if the largest score is finite, even the lowest float, and else -inf.
    is_alive = (largest * 0.5 - _LOWEST * 0.75).clamp(0, 1)
    # After the subtraction, a masked score cannot tie with a score that is the lowest float.
    finite = (scores - largest.clamp(_LOWEST)).clamp(_LOWEST)
    (finite.op("softmax") * is_alive).store(node.output)
