"""Visitors for ops that sort, count, scatter and choose elements by their values."""

from collections.abc import Callable
from typing import Any

from offramp._backends.host.visitors.basic import scalar
from offramp._ir.data_sizes import data_symbols
from offramp.sdk import Builder, Value, ops, register_node_visitor


def _visits(*names: str) -> Callable[[Any], Any]:
    return register_node_visitor(target=tuple(f"aten.{name}" for name in names))


def _axis(dim: int, x: Value, graph: Builder) -> int:
    graph.require(x.rank, "its input is 0-d")
    graph.require(not x.dtype.startswith("complex"), "its input is complex")
    return dim % x.rank


def _ordered(node: Any, kernel: str, axis: int, graph: Builder, **attributes: Any) -> None:
    """Compute the indices with `kernel`, and gather the values."""
    x, results = node["self"], [None, *node.outputs]
    values: Any = results[-2]
    indices = results[-1] or graph.value(values.shape, "int64")
    graph.add(kernel, [x], [indices], axis=axis, **attributes)
    if values:
        graph.add("gather_elements", [x, indices], [values], axis=axis)


@_visits("sort.default", "sort.stable", "argsort.default", "argsort.stable")
def sort(node: Any, graph: Builder) -> None:
    args = node.arguments
    axis = _axis(args["dim"], args["self"], graph)
    stable = bool(args.get("stable"))
    _ordered(node, "sort_order", axis, graph, descending=args["descending"], stable=stable)


@_visits("topk.default")
def top_k(node: Any, graph: Builder) -> None:
    args = node.arguments
    axis = _axis(args["dim"], args["self"], graph)
    if node.outputs[1] is None and args["sorted"]:
        graph.add("top_values", [args["self"]], [node.output], axis=axis, largest=args["largest"])
    else:
        _ordered(node, "top_indices", axis, graph, largest=args["largest"], ordered=args["sorted"])


@_visits("nonzero.default", "argwhere.default")
def nonzero(node: Any, graph: Builder) -> None:
    graph.add("nonzero", [node["self"]], [node.output])


@_visits("where.default", "nonzero_numpy.default")
def nonzero_by_axis(node: Any, graph: Builder) -> None:
    for axis, result in enumerate(node.outputs):
        if result:
            graph.add("nonzero_axis", list(node.arguments.values()), [result], axis=axis)


def _with_masks(node: Any, graph: Builder) -> dict[int, Value]:
    indices = {axis: index for axis, index in enumerate(node["indices"]) if index is not None}
    dtypes = {index.dtype for index in indices.values()}
    graph.require("bool" in dtypes and "uint8" not in dtypes, "it has no bool mask")
    return indices


@_visits("index.Tensor")
def mask_index(node: Any, graph: Builder) -> None:
    indices = _with_masks(node, graph)
    graph.add("mask_index", [node["self"], *indices.values()], [node.output], axes=list(indices))


@_visits("index_put.default")
def mask_put(node: Any, graph: Builder) -> None:
    indices, x, values = _with_masks(node, graph), node["self"], node["values"]
    graph.require(values.dtype == x.dtype, "its values have another dtype")
    how = {"axes": list(indices), "accumulate": node["accumulate"]}
    graph.add("mask_put", [x, values, *indices.values()], [node.output], **how)


@_visits("masked_select.default", "masked_scatter.default")
def masked(node: Any, graph: Builder) -> None:
    graph.add(node.op.split(".")[1], list(node.arguments.values()), [node.output])


@_visits("_unique.default", "_unique2.default", "unique_consecutive.default")
def unique(node: Any, graph: Builder) -> None:
    args, consecutive = node.arguments, "consecutive" in node.op
    graph.require(args.get("dim") is None, "dim is given")
    wanted = True, args["return_inverse"], args.get("return_counts")
    for part, result in enumerate(node.outputs):
        if result:
            graph.require(wanted[part], "it reads a result that it did not ask for")
            graph.add("unique", [args["self"]], [result], consecutive=consecutive, part=part)


@_visits("repeat_interleave.Tensor", "repeat_interleave.self_Tensor")
def repeat_interleave(node: Any, graph: Builder) -> None:
    args = node.arguments
    counts, x = args["repeats"], args.get("self")
    if x is None:
        x = graph.value(counts.shape, node.output.dtype)
        graph.add("arange", [], [x], start=0, step=1)
    graph.add("repeat", [x, counts], [node.output], axis=args.get("dim"))


@_visits("tensor_split.tensor_indices_or_sections")
def split_at(node: Any, graph: Builder) -> None:
    x, cuts = node["self"], node["tensor_indices_or_sections"]
    graph.require(cuts.rank == 1, "the number of sections is a tensor")
    axis = _axis(node["dim"], x, graph)
    for position, result in enumerate(node.outputs):
        if result:
            graph.add("piece", [x, cuts], [result], axis=axis, position=position)


@_visits("bincount.default")
def bincount(node: Any, graph: Builder) -> None:
    operands = list(filter(None, (node["self"], node["weights"])))
    graph.add("bincount", operands, [node.output], minlength=node["minlength"])


@_visits("one_hot.default")
def one_hot(node: Any, graph: Builder) -> None:
    graph.add("one_hot", [node["self"]], [node.output], classes=node["num_classes"])


@_visits("histc.default")
def histc(node: Any, graph: Builder) -> None:
    args = node.arguments
    graph.require(args["self"].dtype in ("float32", "float64"), "it counts only wide floats")
    graph.add("histc", [args["self"]], [node.output], low=args["min"], high=args["max"])


@_visits("searchsorted.Tensor", "bucketize.Tensor")
def searchsorted(node: Any, graph: Builder) -> None:
    args = node.arguments
    edges, x = args.get("sorted_sequence") or args["boundaries"], args["self"]
    if sorter := args.get("sorter"):
        edges = graph.emit("gather_elements", [edges, sorter], edges.shape, axis=edges.rank - 1)
    # As PyTorch promotes them: an integer beside a float becomes that float.
    floats = [each.dtype for each in (edges, x) if each.dtype.startswith("float")]
    graph.require(x.rank or x.dtype == edges.dtype, "its 0-d input has another dtype")
    operands = [edges, x]
    if len(floats) == 1:
        operands = [graph.value(each.shape, floats[0]) for each in operands]
        for source, cast in zip((edges, x), operands, strict=True):
            graph.add("cast", [source], [cast])
    right = args["right"] or args.get("side") == "right"
    graph.add("searchsorted", operands, [node.output], right=right)


@_visits(
    *(f"scatter.{overload}" for overload in ("src", "value", "reduce", "value_reduce")),
    *("scatter_add.default", "scatter_reduce.two"),
)
def scatter(node: Any, graph: Builder) -> None:
    args = node.arguments
    x, index = args["self"], args["index"]
    reduce = args.get("reduce", "sum" if "scatter_add" in node.op else "")
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    source = args["src"] if "src" in args else scalar(args["value"], x.dtype, graph)
    graph.require(index.rank == x.rank, "its index is 0-d")
    graph.require(not (reduce and x.dtype == "float16"), "NumPy would accumulate in float16")
    how = {"reduce": reduce, "keep": bool(reduce) and args.get("include_self", True)}
    axis = _axis(args["dim"], x, graph)
    graph.add("scatter", [x, index, source], [node.output], axis=axis, **how)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    """Only a sum over rows that the data chooses. There may be none, so no engine takes it."""
    graph.require(data_symbols(node.left.shape[-1:]), "PyTorch's kernel is faster than NumPy")
    graph.add("matmul", [node.left, node.right], [node.output])
