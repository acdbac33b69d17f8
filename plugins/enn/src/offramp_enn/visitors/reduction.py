"""Reductions, softmax and top-k."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_enn.visitors.tensor import Tensor

_REDUCTIONS = {"mean": "REDUCEMEAN", "sum": "REDUCESUM"}


@register_node_visitor(quantized=True)
@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    function, x, keep = node.function, node.input, node.keepdim
    if function in _REDUCTIONS:
        graph.add(_REDUCTIONS[function], [x], [node.output], axis=node.axes, keep_dims=keep)
        return
    graph.require(function in ("max", "min"), f"ENN has no {function} reduction")
    graph.require(not x.quantization, f"ENN has no integer {function} reduction")
    # min(x) is -max(-x).
    source = Tensor(graph, x) if function == "max" else -Tensor(graph, x)
    result = source.op("ReduceMax", shape=node.output.shape, axes=node.axes, keep_dims=keep)
    (result if function == "max" else -result).store(node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    graph.add("LOGSOFTMAX" if node.log else "SOFTMAX", [node.input], [node.output], axis=node.axis)


@register_node_visitor(target="prims.offramp_attention_softmax.default")
def attention_softmax(node: ops.Call, graph: Builder) -> None:
    """A row that is all -inf must give zeros. The NPU is never given -inf, but the simulator is."""
    graph.add("SOFTMAX", [node["self"]], [node.output], axis=node.output.rank - 1, attention=True)


@register_node_visitor
def top_k(node: ops.TopK, graph: Builder) -> None:
    """ENN finds the largest on the last axis."""
    graph.require(node.largest, "largest=False: TopK of the negatives would rank NaN first")
    order = list(range(node.input.rank))
    last = order[-1]
    order[node.axis], order[last] = last, node.axis
    graph.require(
        node.indices_output is None or node.axis == last,
        f"dim={node.axis}: TopK gives indices only on the last axis",
    )
    x = Tensor(graph, node.input).permute(order)
    values = graph.value(x.resized(last, node.k), x.dtype)
    indices = node.indices_output or graph.value(values.shape, "int64")
    graph.add("TopK", [x.value], [values, indices], k_dims=node.k)
    Tensor(graph, values).permute(order).store(node.output)
