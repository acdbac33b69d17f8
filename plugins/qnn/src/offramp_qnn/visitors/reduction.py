"""Reductions, running sums and softmax."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import SAFE_RANK, require_float

# A logit this far below its row's peak adds nothing to the sum.
_NEGLIGIBLE = -24
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "any": "ReduceMax",
    "all": "ReduceMin",
}


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function in _REDUCTIONS, f"{node.function}: QNN has no such reduction")
    type, x, axes, keepdim = _REDUCTIONS[node.function], node.input, node.axes, node.keepdim
    if type not in ("ReduceMax", "ReduceMin"):
        # A sum of int32 is rounded to 24 bits.
        require_float(graph, x)
    if x.dtype == "bool":
        x = emit.cast(graph, x, "int32")
    emit.require_number(graph, x)
    if x.rank <= SAFE_RANK:
        x = graph.emit(type, [x], node.output.shape, axes=axes, keep_dims=keepdim)
    else:
        for axis in reversed(axes):
            flat = emit.around(graph, x, axis)
            outer, _, inner = flat.fixed_shape
            flat = graph.emit(type, [flat], (outer, 1, inner), axes=(1,), keep_dims=True)
            x = graph.reshape(flat, (*x.fixed_shape[:axis], inner))
    if node.output.dtype == "bool":
        x = emit.elementwise(graph, "NotEqual", x, 0)
    emit.copy(graph, x, node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    require_float(graph, node.input)
    x = emit.around(graph, node.input, node.axis)
    sums = graph.emit("CumulativeSum", [x], x.shape, axis=1, exclusive=False, reverse=False)
    emit.copy(graph, sums, node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    require_float(graph, node.input)
    x, axis = node.input, node.axis
    if node.log and x.shape[axis] == 1:
        # The native op is wrong over a single element.
        emit.elementwise(graph, "Multiply", x, 0, output=node.output)
        return
    if x.rank > SAFE_RANK:
        x, axis = emit.around(graph, x, axis), 1
    # The native ops take only the last axis.
    swap, last = list(range(x.rank)), x.rank - 1
    swap[axis], swap[last] = last, axis
    x = graph.permute(x, swap)
    # They also lose digits when the logits are far from zero.
    peak = graph.emit("ReduceMax", [x], (*x.shape[:-1], 1), axes=(last,), keep_dims=True)
    x = emit.elementwise(graph, "Subtract", x, peak)
    if node.log:
        # A masked logit spoils its whole row. So take from the native op only the peak's result,
        # which is minus the logarithm of the sum.
        logs = graph.emit("LogSoftmax", [emit.clamp(graph, x, _NEGLIGIBLE, 0)], x.shape, axis=last)
        offset = graph.emit("ReduceMax", [logs], peak.shape, axes=(last,), keep_dims=True)
        result = emit.elementwise(graph, "Add", x, offset)
    else:
        result = graph.emit("Softmax", [x], x.shape, axis=last)
    emit.copy(graph, graph.permute(result, swap), node.output)
