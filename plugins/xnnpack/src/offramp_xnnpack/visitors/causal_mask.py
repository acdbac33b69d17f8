"""The causal mask of attention."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors.tensor import INF, Tensor


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """A minimum with +inf or -inf, which costs what adding the mask would.

    On x86, XNNPACK's minimum gives its second operand if the first is NaN. So a masked NaN becomes
    -inf, and any other becomes +inf, which the softmax turns back into NaN.
    """
    mask = Tensor.of(graph, node["mask"])
    if mask.is_constant or graph.for_pte:  # ExecuTorch has no copysign.
        ceiling = (mask + 1) * INF
    else:
        ceiling = mask.like(INF).binary("copysign", mask)
    Tensor.of(graph, node["scores"]).binary("minimum", ceiling).store(node.output)
