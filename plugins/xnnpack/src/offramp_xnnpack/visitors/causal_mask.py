"""The causal mask of attention, which must hide a NaN in a later key."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import INF, Tensor


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """The adapter adds the mask, and runs the call again if that lets a NaN through.

    ExecuTorch cannot, so it takes a minimum with +inf or -inf. On x86, XNNPACK's gives its second
    operand if the first is NaN. A masked NaN becomes -inf, and any other becomes +inf, which the
    softmax turns back into NaN.
    """
    scores, mask = Tensor.of(graph, node["scores"]), Tensor.of(graph, node["mask"])
    if graph.for_pte:
        scores.binary("minimum", (mask + 1) * INF).store(node.output)
    else:
        scores.binary("causal_mask", mask).store(node.output)
