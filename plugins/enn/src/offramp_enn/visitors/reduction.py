"""Reductions, softmax and top-k."""

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_enn.visitors.common import assign, combine, resized, window

_REDUCTIONS = {"mean": "REDUCEMEAN", "sum": "REDUCESUM"}


@register_node_visitor(quantized=True)
@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    function, x, keep = node.function, node.input, node.keepdim
    if function in _REDUCTIONS:
        graph.add(_REDUCTIONS[function], [x], [node.output], axis=node.axes, keep_dims=keep)
        return
    graph.require(function in ("max", "min"), f"ENN has no {function} reduction")
    # An extreme is a max pool with one window.
    kept = [axis for axis in range(x.rank) if axis not in node.axes]
    rows, length = node.output.numel, x.numel // node.output.numel
    x = graph.reshape(graph.permute(x, [*kept, *node.axes]), (1, 1, rows, length))
    sizes = window(graph, [(0, 0)] * 2, kernel=(1, length), stride=(1, 1), dilation=(1, 1))
    largest = function == "max"
    result = graph.emit("MAXPOOL2D", [_signed(graph, x, largest)], (1, 1, rows, 1), **sizes)
    assign(graph, _signed(graph, result, largest), node.output)


def _signed(graph: Builder, x: Value, positive: bool) -> Value:
    return x if positive else combine(graph, "ELTMUL", x, -1)


@register_node_visitor(quantized=True)
@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    graph.add("LOGSOFTMAX" if node.log else "SOFTMAX", [node.input], [node.output], axis=node.axis)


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
    x = graph.permute(node.input, order)
    values = graph.value(resized(x, last, node.k), x.dtype)
    indices = node.indices_output or graph.value(values.shape, "int64")
    graph.add("TopK", [x], [values, indices], k_dims=node.k)
    assign(graph, graph.permute(values, order), node.output)
