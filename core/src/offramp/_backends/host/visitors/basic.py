"""Visitors for shape ops, lookups and arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp._backends.host import arithmetic
from offramp.sdk import Builder, Dim, Sym, Value, ops, register_node_visitor


def _kind(value: Value) -> str:
    return np.dtype(value.dtype).kind


def _require(table: arithmetic.Table, function: str, operand: Value, graph: Builder) -> None:
    graph.require(
        (function, _kind(operand)) in table, f"no NumPy form of {function} on {operand.dtype}"
    )


def scalar(number: float | Dim, dtype: str, graph: Builder) -> Value:
    if isinstance(number, Sym):
        result = graph.value((), dtype)
        graph.add("size", [], [result], value=number)
        return result
    with np.errstate(all="ignore"):
        return Value.of(arithmetic.cast(np.asarray(number), np.dtype(dtype)))


def _indexed(indices: Sequence[Value | None], graph: Builder) -> dict[int, Value]:
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    graph.require(by_axis, "no axis is indexed")
    graph.require(all(_kind(i) == "i" for i in by_axis.values()), "indices must be signed integers")
    return by_axis


@register_node_visitor(target="python.value")
def python_value(node: Any, graph: Builder) -> None:
    graph.add("size", [], [node.output], value=node["value"])


@register_node_visitor(target="aten._assert_async.msg")
def check(node: Any, graph: Builder) -> None:
    graph.emit("check", [node["self"]], node["self"].shape, message=node["assert_msg"])


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    graph.add("reshape", [node.input], [node.output])


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    graph.add("permute", [node.input], [node.output], axes=node.axes)


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    graph.add("expand", [node.input], [node.output])


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    graph.add(
        "slice", [node.input], [node.output], axis=node.axis, start=node.start, step=node.step
    )


@register_node_visitor
def select(node: ops.Select, graph: Builder) -> None:
    shape = [1 if axis == node.axis else size for axis, size in enumerate(node.input.shape)]
    entry = graph.emit("slice", [node.input], shape, axis=node.axis, start=node.index, step=1)
    graph.add("reshape", [entry], [node.output])


@register_node_visitor
def split(node: ops.Split, graph: Builder) -> None:
    start: Dim = 0
    for piece in node.outputs:
        graph.add("slice", [node.input], [piece], axis=node.axis, start=start, step=1)
        start += piece.shape[node.axis]


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    graph.add("concat", node.inputs, [node.output], axis=node.axis)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    fill = scalar(node.value, node.output.dtype, graph)
    before = [size for size, _ in node.padding]
    graph.add("pad", [node.input, fill], [node.output], before=before, mode=node.mode)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    graph.add("flip", [node.input], [node.output], axes=node.axes)


@register_node_visitor
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    batch, _, height, width = node.input.shape
    shape = (batch, node.output.shape[1], node.factor, node.factor, height, width)
    blocks = graph.permute(graph.reshape(node.input, shape), (0, 1, 4, 2, 5, 3))
    graph.add("reshape", [blocks], [node.output])


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    operands = [node.input, *_indexed([node.indices], graph).values()]
    graph.add("gather", operands, [node.output], axis=node.axis, wraps=node.wraps)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    graph.add("gather_elements", [node.input, node.indices], [node.output], axis=node.axis)


@register_node_visitor
def index(node: ops.Index, graph: Builder) -> None:
    indices = _indexed(node.indices, graph)
    graph.add("index", [node.input, *indices.values()], [node.output], axes=list(indices))


@register_node_visitor
def index_put(node: ops.IndexPut, graph: Builder) -> None:
    indices = _indexed(node.indices, graph)
    operands = [node.input, node.values, *indices.values()]
    how = {"axes": list(indices), "accumulate": node.accumulate, "wraps": node.wraps}
    graph.add("index_put", operands, [node.output], **how)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    where = {"axis": node.axis, "start": node.start, "step": node.step}
    graph.add("slice_scatter", [node.input, node.source], [node.output], **where)


@register_node_visitor
def full(node: ops.Full, graph: Builder) -> None:
    graph.add("expand", [scalar(node.value, node.output.dtype, graph)], [node.output])


@register_node_visitor
def arange(node: ops.Arange, graph: Builder) -> None:
    graph.add("arange", [], [node.output], start=node.start, step=node.step)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    graph.add("cast", [node.input], [node.output])


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    graph.add("where", [node.condition, node.if_true, node.if_false], [node.output])


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    result, dtype = node.input, node.input.dtype
    graph.require(_kind(result) in "iuf", f"no clamp on {dtype}")
    for function, limit in (("maximum", node.minimum), ("minimum", node.maximum)):
        if limit is not None:
            bound = scalar(limit, dtype, graph)
            if _kind(result) != "f" and bound.is_constant:
                graph.require(bound.data.item() == limit, f"{dtype} cannot hold the limit {limit}")
            # Of two equal operands NumPy gives the second, which keeps a -0.0.
            result = graph.emit("binary", [bound, result], result.shape, function=function)
    graph.add("reshape", [result], [node.output])


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    _require(arithmetic.UNARY, node.function, node.input, graph)
    graph.add("unary", [node.input], [node.output], function=node.function)


@register_node_visitor
def binary(node: ops.Binary | ops.Compare, graph: Builder) -> None:
    _require(arithmetic.BINARY, node.function, node.left, graph)
    graph.add("binary", [node.left, node.right], [node.output], function=node.function)


@register_node_visitor
def reduce(node: ops.Reduce | ops.ArgReduce, graph: Builder) -> None:
    plain = isinstance(node, ops.Reduce)
    function = node.function if plain else f"arg{node.function}"
    _require(arithmetic.REDUCE, function, node.input, graph)
    axis = node.axes if isinstance(node, ops.Reduce) else node.axis
    _ = node.keepdim  # The output's shape tells it.
    graph.add("reduce", [node.input], [node.output], function=function, axis=axis)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    graph.require(_kind(node.input) in "iuf", f"no running sum on {node.input.dtype}")
    graph.add("cumsum", [node.input], [node.output], axis=node.axis)
