"""Readers for reductions, scans and softmax."""

from offramp._compiler.importer.readers.table import (
    axis_of,
    dynamic_argument,
    mixed_dtypes,
    name_of,
    reads,
)
from offramp._ir.graph import Node
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.movement import Reshape
from offramp._ir.views.reduction import ArgReduce, Cumsum, Reduce, Softmax, TopK


@reads("sum", "mean", "prod", "amax", "amin", "max.default", "min.default", "any", "all")
def reduce(node: Node, output: Value) -> View | str:
    x, dims = node.args["self"], node.args.get("dim")
    function = {"amax": "max", "amin": "min"}.get(name_of(node), name_of(node))
    logical = function in ("any", "all")
    if logical and x.dtype != "bool":
        return f"its input is {x.dtype}, not bool"
    if mixed := mixed_dtypes(x, output):
        return mixed
    # An empty list means every axis, except to `any` and `all`.
    if not x.rank or (logical and dims == ()):
        return Reshape(input=x, output=output)
    listed = (dims,) if isinstance(dims, int) else dims or range(x.rank)
    axes = tuple(sorted(axis_of(dim, x.rank) for dim in listed))
    return Reduce(
        function=function, input=x, axes=axes, keepdim=output.rank == x.rank, output=output
    )


@reads("argmax", "argmin")
def arg_reduce(node: Node, output: Value) -> View | str:
    x, dim = node.args["self"], node.args["dim"]
    if not x.rank or (dim is None and x.rank > 1):
        return "dim=None flattens its input" if x.rank else "its input is 0-d"
    axis, keepdim = axis_of(dim or 0, x.rank), output.rank == x.rank
    return ArgReduce(function=name_of(node)[3:], input=x, axis=axis, keepdim=keepdim, output=output)


@reads("cumsum.default")
def cumsum(node: Node, output: Value) -> View | str:
    x = node.args["self"]
    if not x.rank:
        return mixed_dtypes(x, output) or Reshape(input=x, output=output)
    axis = axis_of(node.args["dim"], x.rank)
    return mixed_dtypes(x, output) or Cumsum(input=x, axis=axis, output=output)


@reads("topk.default")
def top_k(node: Node, output: Value) -> View | str:
    args, (values, indices) = node.args, node.outputs
    x = args["self"]
    if not x.rank or not args["sorted"]:
        return "sorted=False leaves the order to PyTorch" if x.rank else "its input is 0-d"
    return dynamic_argument(node, "k") or TopK(
        input=x,
        k=args["k"],
        axis=axis_of(args["dim"], x.rank),
        largest=args["largest"],
        output=values or Value(x.dtype, output.shape),
        indices_output=indices,
    )


@reads("softmax.int", "_softmax", "log_softmax.int", "_log_softmax")
def softmax(node: Node, output: Value) -> View | str:
    x = node.args["self"]
    if not x.rank:
        return "its input is 0-d"
    axis = axis_of(node.args["dim"], x.rank)
    return mixed_dtypes(x, output) or Softmax(
        input=x, axis=axis, log="log" in node.op, output=output
    )
