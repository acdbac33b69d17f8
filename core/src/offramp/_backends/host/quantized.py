"""Quantize, dequantize and quantized embedding, built from the host's other ops."""

import numpy as np

from offramp.sdk import Builder, Quantization, Value, ops, pack_int4, register_node_visitor


def _how(value: Value, graph: Builder) -> Quantization:
    if value.quantization is None:
        graph.refuse("its operand is not quantized")
    return value.quantization


def _apply(function: str, x: Value, other: Value, graph: Builder) -> Value:
    return graph.emit("binary", [x, other], x.shape, function=function)


def _floats(integers: Value, graph: Builder) -> Value:
    result = graph.value(integers.shape)
    graph.add("cast", [integers], [result])
    return result


def _parameters(value: Value, graph: Builder) -> tuple[np.ndarray, np.ndarray]:
    how = _how(value, graph)
    counts = [*zip(how.scale.shape, how.zero_point.shape, value.shape, strict=True)]
    graph.require(all({a, b} <= {1, size} for a, b, size in counts), "block-wise scales")
    return how.scale, how.zero_point


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    how, limits = _how(node.output, graph), np.iinfo(node.output.dtype)
    scale, zero_point = _parameters(node.output, graph)
    x = _apply("mul", node.input, graph.constant(1 / scale), graph)
    x = graph.emit("unary", [x], x.shape, function="round")
    for function, operand in (
        ("add", zero_point),
        ("maximum", limits.min if how.minimum is None else how.minimum),
        ("minimum", limits.max if how.maximum is None else how.maximum),
    ):
        x = _apply(function, x, graph.constant(operand), graph)
    graph.add("cast", [x], [node.output])


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    scale, zero_point = map(graph.constant, _parameters(node.input, graph))
    centred = _apply("sub", _floats(node.input, graph), zero_point, graph)
    graph.add("binary", [centred, scale], [node.output], function="mul")


@register_node_visitor(quantized=True)
def look_up(node: ops.Gather, graph: Builder) -> None:
    """Dequantizes only the gathered rows."""
    table, how = node.input, _how(node.input, graph)
    graph.require(table.rank == 2 and node.axis == 0, "only the rows of a matrix")
    graph.require(table.is_constant and not node.output.quantization, "only a weight, to floats")
    count, width = map(int, table.shape)
    blocks = max(how.scale.shape[1], how.zero_point.shape[1])
    batch = node.indices.shape

    def rows(source: Value) -> Value:
        shape = (*batch, *source.shape[1:])
        return graph.emit("gather", [source, node.indices], shape, axis=0, wraps=node.wraps)

    def per_block(part: np.ndarray) -> Value:
        if part.size == 1:
            return graph.constant(part.item())
        return rows(graph.constant(np.broadcast_to(part, (count, blocks))[..., None]))

    if how.bits == 4 and width % 2 == 0:
        packed = rows(graph.derive(pack_int4, [table], (count, width // 2, 1), "uint8"))
        sixteen = graph.constant(16, "uint8")
        halves = [_apply(part, packed, sixteen, graph) for part in ("remainder", "floor_divide")]
        integers = graph.emit("concat", halves, (*batch, width // 2, 2), axis=len(batch) + 1)
        zero_point = how.zero_point + 8
    else:
        integers = rows(graph.derive(np.asarray, [table], table.shape, table.dtype))
        zero_point = how.zero_point
    x = graph.reshape(_floats(integers, graph), (*batch, blocks, width // blocks))
    x = _apply("sub", x, per_block(zero_point), graph) if zero_point.any() else x
    graph.add("reshape", [_apply("mul", x, per_block(how.scale), graph)], [node.output])
