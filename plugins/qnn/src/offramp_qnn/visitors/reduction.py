"""Reductions, cumsum and softmax."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors.tensor import SAFE_RANK, Tensor, require_float, require_number

# A logit this far below its row's maximum adds nothing to the sum.
_NEGLIGIBLE = -24
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "max", "min": "min", "any": "max", "all": "min"}


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    graph.require(node.function in _REDUCTIONS, f"{node.function}: QNN has no such reduction")
    function, axes, keepdim = _REDUCTIONS[node.function], node.axes, node.keepdim
    # A sum of int32 is rounded to 24 bits.
    x = (Tensor if function in ("max", "min") else require_float)(graph, node.input)
    x = x.to("int32") if x.dtype == "bool" else require_number(graph, node.input)
    if x.rank <= SAFE_RANK:
        x = x.op(f"Reduce{function.title()}", shape=node.output.shape, axes=axes, keep_dims=keepdim)
    else:
        for axis in reversed(axes):
            flat = x.around(axis).reduce(function, [1])
            x = flat.reshape((*x.shape[:axis], flat.shape[2]))
    (x.ne(0) if node.output.dtype == "bool" else x).copy_to(node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    x = require_float(graph, node.input).around(node.axis)
    x.op("CumulativeSum", axis=1, exclusive=False, reverse=False).copy_to(node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    x, axis = require_float(graph, node.input), node.axis
    if node.log and x.shape[axis] == 1:
        # The native op is wrong over a single element.
        (x * 0).store(node.output)
        return
    if x.rank > SAFE_RANK:
        x, axis = x.around(axis), 1
    # The native ops take only the last axis.
    swap, last = list(range(x.rank)), x.rank - 1
    swap[axis], swap[last] = last, axis
    x = x.permute(swap)
    # They also lose digits when the logits are far from zero.
    x = x - x.reduce("max", [last])
    if node.log:
        # A masked logit spoils its whole row. So take from the native op only the row's maximum,
        # which is minus the logarithm of the sum.
        result = x + x.clamp(_NEGLIGIBLE, 0).op("LogSoftmax", axis=last).reduce("max", [last])
    else:
        result = x.op("Softmax", axis=last)
    result.permute(swap).copy_to(node.output)
