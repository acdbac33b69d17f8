"""Gathers: embedding, index_select and gather."""

from offramp.sdk import Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors.tensor import SAFE_RANK, Tensor, require_float


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    # On any axis but the first of a matrix, the native op often picks the wrong entries.
    table = require_float(graph, node.input).around(node.axis)
    outer, size, inner = table.sizes
    count = int(node.indices.numel)
    indices = _indices(graph, node.indices, size, node.wraps, (count,))
    table = table.permute((1, 0, 2)) if outer > 1 else table
    rows = table.reshape((size, outer * inner)).take(indices, 0)
    if outer > 1:
        rows = rows.reshape((count, outer, inner)).permute((1, 0, 2))
    rows.copy_to(node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    x = require_float(graph, node.input)
    graph.require(0 < x.rank == node.indices.rank <= SAFE_RANK, "only operands of rank 1 to 4")
    indices = _indices(graph, node.indices, x.sizes[node.axis], False, node.indices.fixed_shape)
    used = {axis: range(size) for axis, size in enumerate(indices.sizes) if axis != node.axis}
    inputs = [x.strided_slice(used).value, indices.value]
    graph.add("GatherElements", inputs, [node.output], axis=node.axis)


def _indices(
    graph: Builder, indices: Value, size: int, wraps: bool, shape: tuple[int, ...]
) -> Tensor:
    """`indices` as QNN takes them: int32, and not negative."""
    if indices.is_constant:
        return Tensor(graph, graph.constant_indices(indices, size, wraps=wraps)).reshape(shape)
    # The NPU does not notice every index that is out of range: see `offramp_qnn.indices`.
    x, valid = Tensor(graph, indices), (-size if wraps else 0, size)
    if x.dtype == "int64":
        x = x.op("Cast", dtype="int32", _index_range=valid).op("Reshape", shape=shape)
    else:
        x = x.op("Reshape", shape=shape, dtype="int32", _index_range=valid)
    return (x + size).where(x < 0, x) if wraps else x
