"""Operations that move elements without arithmetic."""

import numpy as np

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_enn import installation
from offramp_enn.validation.shapes import dims
from offramp_enn.visitors.tensor import Tensor, concat

# Past this, repeating an axis by CONCAT would list too many operands.
_MAX_REPEATS = 16


@register_node_visitor(quantized=True)
@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    Tensor(graph, node.input).write(node)


@register_node_visitor(quantized=True)
@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    graph.add("TRANSPOSE", [node.input], [node.output], perm=node.axes or (0,))


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    x = Tensor(graph, node.input).with_rank(node.output.rank)
    for axis, size in enumerate(node.output.fixed_shape):
        if x.shape[axis] == size:
            continue
        if x.is_constant or size > _MAX_REPEATS:
            x = x.take(np.zeros(size), axis)
        else:
            x = concat([x] * size, axis)
    x.store(node.output)


def _bounds(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> dict[str, list[Dim]]:
    begin: list[Dim] = [0] * x.rank
    strides: list[Dim] = [1] * x.rank
    begin[axis], strides[axis] = start, step if count != 1 else 1
    end = [*x.shape[:axis], start + (count - 1) * step + 1, *x.shape[axis + 1 :]]
    return {"begin": begin, "end": end, "strides": strides}


@register_node_visitor(quantized=True)
@register_node_visitor
def strided_slice(node: ops.Slice, graph: Builder) -> None:
    bounds = _bounds(node.input, node.axis, node.start, node.output.shape[node.axis], node.step)
    graph.add("STRIDEDSLICE", [node.input], [node.output], **bounds)


@register_node_visitor(quantized=True)
@register_node_visitor
def select(node: ops.Select, graph: Builder) -> None:
    bounds = _bounds(node.input, node.axis, node.index, 1)
    graph.add("STRIDEDSLICE", [node.input], [node.output], **bounds, shrink_axis_mask=2**node.axis)


@register_node_visitor(quantized=True)
@register_node_visitor
def split(node: ops.Split, graph: Builder) -> None:
    sizes = [piece.shape[node.axis] for piece in node.outputs]
    if len(sizes) == 1:
        Tensor(graph, node.input).store(node.outputs[0])
    else:
        graph.add("SPLIT", [node.input], node.outputs, axis=node.axis, point=sizes)


@register_node_visitor
def concatenate(node: ops.Concat, graph: Builder) -> None:
    concat([Tensor(graph, x) for x in node.inputs], node.axis).store(node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    """Gathers from the input and the source laid end to end."""
    size, count = dims(node.input)[node.axis], dims(node.source)[node.axis]
    positions = np.arange(size)
    positions[int(node.start) :: node.step][:count] = size + np.arange(count)
    both = concat([Tensor(graph, node.input), Tensor(graph, node.source)], node.axis)
    both.take(positions, node.axis).store(node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    """Reflection and replication are gathered: no test of Samsung's gives `Pad` those modes."""
    x, mode, fill = Tensor(graph, node.input), node.mode, float(node.value)
    padding = [(int(before), int(after)) for before, after in node.padding]
    if mode == "constant" and x.rank:
        befores, afters = zip(*padding, strict=True)
        if fill == 0:
            zeros = {"padding": "EXPLICIT", "padding_type": "CONSTANT"}
            graph.add("PAD", [x.value], [node.output], explicit_padding=befores + afters, **zeros)
        else:
            filled = {"mode": mode, "constant_value": fill}
            graph.add("Pad", [x.value], [node.output], pads=befores + afters, **filled)
        return
    for axis, ends in enumerate(padding):
        if any(ends):
            positions = np.arange(int(x.shape[axis]))
            x = x.take(np.pad(positions, ends, "reflect" if mode == "reflect" else "edge"), axis)
    x.store(node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    if node.input.rank and node.axes:
        graph.add("ReverseV2", [node.input, graph.constant(node.axes, "int32")], [node.output])
    else:
        Tensor(graph, node.input).store(node.output)


@register_node_visitor
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    graph.add("DEPTH_TO_SPACE", [node.input], [node.output], block_size=node.factor, mode="CRD")


@register_node_visitor(target="aten.pixel_unshuffle.default")
def pixel_unshuffle(node: ops.Call, graph: Builder) -> None:
    x, factor = node["self"], node["downscale_factor"]
    graph.require(x.rank == 4, "SPACE_TO_DEPTH takes NCHW")
    graph.add("SPACE_TO_DEPTH", [x], [node.output], block_size=factor, mode="CRD")


@register_node_visitor
def gather(node: ops.Gather, graph: Builder) -> None:
    """Indices that arrive at run time are checked by `IndexGuard`."""
    x, indices, size = node.input, node.indices, dims(node.input)[node.axis]
    if indices.is_constant:
        indices = graph.constant_indices(indices, size, wraps=node.wraps)
    else:
        graph.require(
            not node.wraps,
            "an index may be negative, and what GATHER does then is not known: "
            "index_select and embedding run on ENN",
        )
    shape = (*x.shape[: node.axis], *dims(indices), *x.shape[node.axis + 1 :])
    Tensor(graph, graph.emit("GATHER", [x, indices], shape, axis=node.axis)).store(node.output)


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """Overwrites the masked scores, so that a NaN in a later key reaches no earlier query."""
    graph.require(installation.missing(), "the NPU is never given NaN, so adding the mask will do")
    scores, mask = node["scores"], node["mask"]
    size = int(mask.numel)
    flat = Tensor(graph, scores).reshape((scores.numel // size, size))
    positions = np.where(mask.data.ravel() < 0, size, np.arange(size))
    column = Tensor(graph, graph.constant(np.full((int(flat.shape[0]), 1), -np.inf), flat.dtype))
    concat([flat, column], 1).take(positions, 1).store(node.output)
