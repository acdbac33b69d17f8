"""Reductions, running sums and softmax."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors.emit import require_float

_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function in _REDUCTIONS, f"{node.function}: QNN has no such reduction")
    require_float(graph, node.input)
    type = _REDUCTIONS[node.function]
    graph.add(type, [node.input], [node.output], axes=node.axes, keep_dims=node.keepdim)


@register_node_visitor
def arg_reduce(node: ops.ArgReduce, graph: Builder) -> None:
    graph.refuse("values that round to the same fp16 number could give another position")


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.add(
        "CumulativeSum", [node.input], [node.output], axis=node.axis, exclusive=False, reverse=False
    )


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    require_float(graph, node.input)
    type, last = "LogSoftmax" if node.log else "Softmax", node.input.rank - 1
    if node.axis == last:
        graph.add(type, [node.input], [node.output], axis=last)
        return
    swap = [*range(last + 1)]
    swap[node.axis], swap[last] = last, node.axis
    x = graph.permute(node.input, swap)
    graph.add("Transpose", [graph.emit(type, [x], x.shape, axis=last)], [node.output], perm=swap)
