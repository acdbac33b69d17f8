"""Shapes, slices and indexing."""

from offramp.sdk import Builder, Dim, Sym, broadcast_shapes, ops, register_node_visitor
from offramp_openvino.visitors.tensor import Tensor

# Select moves int32 as float32.
_LARGEST_EXACT = 2**24


@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    Tensor.of(graph, node.input).reshaped(node.output.shape).store(node.output)


@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    x.op("Transpose", x.ints(node.axes), shape=node.output.shape).store(node.output)


def _broadcast(x: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    return x if x.shape == shape else x.op("Broadcast", x.ints(shape), shape=shape, mode="numpy")


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    _broadcast(Tensor.of(graph, node.input), node.output.shape).store(node.output)


@register_node_visitor
def full(node: ops.Full, graph: Builder) -> None:
    x = Tensor.of(graph, node.output)
    if isinstance(node.value, Sym):
        fill = x.ints([node.value]).op("Convert", dtype="float32", destination_type="f32")
    else:
        fill = x.like(node.value)
    _broadcast(fill.reshape(()), x.shape).store(node.output)


@register_node_visitor
def slice_(node: ops.Slice, graph: Builder) -> None:
    x, shape = Tensor.of(graph, node.input), node.output.shape
    bounds = node.start, node.start + shape[node.axis] * node.step, node.step, node.axis
    x.op("Slice", *(x.ints([n]) for n in bounds), shape=shape).store(node.output)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    bounds = [x.ints([n] * len(node.axes)) for n in (-1, -(2**31), -1)]
    x.op("Slice", *bounds, x.ints(node.axes)).store(node.output)


@register_node_visitor
def concat(node: ops.Concat, graph: Builder) -> None:
    first, *others = (Tensor.of(graph, x) for x in node.inputs)
    first.op("Concat", *others, shape=node.output.shape, axis=node.axis).store(node.output)


@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    x, mode = Tensor.of(graph, node.input), node.mode.replace("replicate", "edge")
    operands = [x.ints(side) for side in zip(*node.padding, strict=True)]
    operands += [x.like(node.value)] * (mode == "constant")
    x.op("Pad", *operands, shape=node.output.shape, pad_mode=mode).store(node.output)


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    indices = x.indices(node.indices, node.axis, node.wraps)
    x.op("Gather", indices, x.ints([node.axis]), shape=node.output.shape).store(node.output)


@register_node_visitor
def gather_elements(node: ops.GatherElements, graph: Builder) -> None:
    x = Tensor.of(graph, node.input).to("float32")
    graph.require(x.rank, "rank 0: GatherElements needs an axis")
    indices = x.indices(node.indices, node.axis, False)
    for axis, size in enumerate(indices.shape):
        x = x if axis == node.axis else x.slice(axis, 0, size)
    x.op("GatherElements", indices, shape=indices.shape, axis=node.axis).store(node.output)


def _from_start(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Indices of which none is negative."""
    if indices.is_constant:
        return indices
    size = int(x.shape[axis])
    x.graph.require(size <= _LARGEST_EXACT, f"size {size}: negative indices would be inexact")
    is_negative = indices.op("Less", indices.like(0), dtype="bool")
    return is_negative.op("Select", indices.op("Add", indices.like(size)), indices, dtype="int32")


@register_node_visitor
def index(node: ops.Index, graph: Builder) -> None:
    x, given = Tensor.of(graph, node.input), [v for v in node.indices if v is not None]
    graph.require(len(given) == len(node.indices), "indices: only for the leading axes")
    shape = broadcast_shapes(*(value.shape for value in given))
    first, *others = (
        _broadcast(_from_start(x, x.indices(value, axis, True), axis), shape).reshaped((*shape, 1))
        for axis, value in enumerate(given)
    )
    positions = first.op("Concat", *others, shape=(*shape, len(given)), axis=-1)
    x.op("GatherND", positions, shape=node.output.shape).store(node.output)


def _scatter(x: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor:
    values = values.reshape(values.shape[max(0, values.rank - (x.rank - 1 + indices.rank)) :])
    values = _broadcast(values, x.resized(axis, *indices.shape))
    return x.op("ScatterUpdate", indices, values, x.ints([axis]))


@register_node_visitor
def index_put(node: ops.IndexPut, graph: Builder) -> None:
    x, given = Tensor.of(graph, node.input), [p for p in enumerate(node.indices) if p[1]]
    graph.require(len(given) == 1, "indices: only for one axis")
    axis, value = given[0]
    assert value is not None
    indices = x.indices(value, axis, node.wraps)
    indices = _from_start(x, indices, axis) if node.wraps else indices
    _scatter(x, axis, indices, Tensor.of(graph, node.values)).store(node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    x, source = Tensor.of(graph, node.input), Tensor.of(graph, node.source)
    count = source.shape[node.axis]
    limits = node.start, node.start + count * node.step, node.step
    start, stop, step = (x.ints([n]).reshaped(()) for n in limits)
    indices = start.op("Range", stop, step, shape=(count,), dtype="int32", output_type="i32")
    _scatter(x, node.axis, indices, source).store(node.output)
