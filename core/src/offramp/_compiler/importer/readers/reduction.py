"""Readers for reductions, scans and softmax."""

from offramp._compiler.importer.readers.table import axis_of, name_of, reads, same_dtype
from offramp._ir.graph import Node
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.movement import Reshape
from offramp._ir.views.reduction import ArgReduce, Cumsum, Reduce, Softmax, TopK


@reads("sum", "mean", "prod", "amax", "amin", "max.default", "min.default", "any", "all")
def reduce(node: Node, output: Value) -> View | None:
    x, dims = node.args["self"], node.args.get("dim")
    function = {"amax": "max", "amin": "min"}.get(name_of(node), name_of(node))
    logical = function in ("any", "all")
    if not same_dtype(x, output) or (logical and x.dtype != "bool"):
        return None
    # An empty list means every axis, except to `any` and `all`.
    if not x.rank or (logical and dims == ()):
        return Reshape(input=x, output=output)
    listed = (dims,) if isinstance(dims, int) else dims or range(x.rank)
    axes = tuple(sorted(axis_of(dim, x.rank) for dim in listed))
    return Reduce(
        function=function, input=x, axes=axes, keepdim=output.rank == x.rank, output=output
    )


@reads("argmax", "argmin")
def arg_reduce(node: Node, output: Value) -> View | None:
    x, dim = node.args["self"], node.args["dim"]
    if not x.rank or (dim is None and x.rank > 1):
        return None
    axis, keepdim = axis_of(dim or 0, x.rank), output.rank == x.rank
    return ArgReduce(function=name_of(node)[3:], input=x, axis=axis, keepdim=keepdim, output=output)


@reads("cumsum.default")
def cumsum(node: Node, output: Value) -> View | None:
    x = node.args["self"]
    if not same_dtype(x, output):
        return None
    if not x.rank:
        return Reshape(input=x, output=output)
    return Cumsum(input=x, axis=axis_of(node.args["dim"], x.rank), output=output)


@reads("topk.default")
def top_k(node: Node, output: Value) -> View | None:
    args, (values, indices) = node.args, node.outputs
    x = args["self"]
    if not x.rank or not isinstance(args["k"], int) or not args["sorted"]:
        return None
    return TopK(
        input=x,
        k=args["k"],
        axis=axis_of(args["dim"], x.rank),
        largest=args["largest"],
        output=values or Value(x.dtype, output.shape),
        indices_output=indices,
    )


@reads("softmax.int", "_softmax", "log_softmax.int", "_log_softmax")
def softmax(node: Node, output: Value) -> View | None:
    x = node.args["self"]
    if not x.rank or not same_dtype(x, output):
        return None
    axis = axis_of(node.args["dim"], x.rank)
    return Softmax(input=x, axis=axis, log="log" in node.op, output=output)
