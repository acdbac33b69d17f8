"""Operations that move elements without arithmetic."""

import numpy as np

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_enn import installation
from offramp_enn.shapes import dims
from offramp_enn.visitors.common import assign, concat, resized, scalar, take

# Past this, repeating an axis by CONCAT would list too many operands.
_MOST_REPEATS = 16


@register_node_visitor(quantized=True)
@register_node_visitor
def reshape(node: ops.Reshape, graph: Builder) -> None:
    assign(graph, node.input, node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def permute(node: ops.Permute, graph: Builder) -> None:
    graph.add("TRANSPOSE", [node.input], [node.output], perm=node.axes or (0,))


@register_node_visitor
def expand(node: ops.Expand, graph: Builder) -> None:
    x = graph.reshape(node.input, (1,) * (node.output.rank - node.input.rank) + node.input.shape)
    for axis, size in enumerate(node.output.fixed_shape):
        if x.shape[axis] == size:
            continue
        if x.is_constant or size > _MOST_REPEATS:
            x = take(graph, x, axis, np.zeros(size))
        else:
            x = concat(graph, [x] * size, axis)
    assign(graph, x, node.output)


def _bounds(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> dict[str, list[Dim]]:
    begin: list[Dim] = [0] * x.rank
    strides: list[Dim] = [1] * x.rank
    begin[axis], strides[axis] = start, step if count != 1 else 1
    end = list(resized(x, axis, start + (count - 1) * step + 1))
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
        assign(graph, node.input, node.outputs[0])
    else:
        graph.add("SPLIT", [node.input], node.outputs, axis=node.axis, point=sizes)


@register_node_visitor
def concatenate(node: ops.Concat, graph: Builder) -> None:
    assign(graph, concat(graph, node.inputs, node.axis), node.output)


@register_node_visitor
def slice_scatter(node: ops.SliceScatter, graph: Builder) -> None:
    """Gathers from the input and the source laid end to end."""
    size, count = dims(node.input)[node.axis], dims(node.source)[node.axis]
    positions = np.arange(size)
    positions[int(node.start) :: node.step][:count] = size + np.arange(count)
    both = concat(graph, [node.input, node.source], node.axis)
    assign(graph, take(graph, both, node.axis, positions), node.output)


@register_node_visitor(quantized=True)
@register_node_visitor
def pad(node: ops.Pad, graph: Builder) -> None:
    """PAD adds only zeros. Other values are joined on, and other modes are gathered."""
    x, mode, fill = node.input, node.mode, node.value
    padding = [(int(before), int(after)) for before, after in node.padding]
    if mode == "constant" and fill == 0 and x.rank:
        befores, afters = zip(*padding, strict=True)
        parameters = {"padding": "EXPLICIT", "padding_type": "CONSTANT"}
        graph.add("PAD", [x], [node.output], explicit_padding=befores + afters, **parameters)
        return
    for axis, ends in enumerate(padding):
        if not any(ends):
            continue
        if mode == "constant":
            border = scalar(graph, fill, x.dtype)
            before, after = (
                [_filled(graph, border, resized(x, axis, n))] if n else [] for n in ends
            )
            x = concat(graph, [*before, x, *after], axis)
        elif mode == "reflect":
            x = take(graph, x, axis, np.pad(np.arange(dims(x)[axis]), ends, "reflect"))
        else:
            x = take(graph, x, axis, np.pad(np.arange(dims(x)[axis]), ends, "edge"))
    assign(graph, x, node.output)


def _filled(graph: Builder, scalar: Value, shape: tuple[Dim, ...]) -> Value:
    sizes = tuple(map(int, shape))
    return graph.derive(lambda value: np.full(sizes, value), [scalar], sizes, scalar.dtype)


@register_node_visitor
def flip(node: ops.Flip, graph: Builder) -> None:
    x = node.input
    for axis in node.axes if x.rank else ():
        x = take(graph, x, axis, np.arange(dims(x)[axis])[::-1])
    assign(graph, x, node.output)


@register_node_visitor
def pixel_shuffle(node: ops.PixelShuffle, graph: Builder) -> None:
    graph.add("DEPTH_TO_SPACE", [node.input], [node.output], block_size=node.factor, mode="CRD")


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
    shape = resized(x, node.axis, *dims(indices))
    assign(graph, graph.emit("GATHER", [x, indices], shape, axis=node.axis), node.output)


@register_node_visitor(target="prims.offramp_causal_mask.default")
def causal_mask(node: ops.Call, graph: Builder) -> None:
    """Overwrites the masked scores, so that a NaN in a later key reaches no earlier query."""
    graph.require(installation.missing(), "the NPU is never given NaN, so adding the mask will do")
    scores, mask = node["scores"], node["mask"]
    cells = int(mask.numel)
    flat = graph.reshape(scores, (scores.numel // cells, cells))
    never = graph.constant(np.full((flat.fixed_shape[0], 1), -np.inf), scores.dtype)
    picks = np.where(mask.data.ravel() < 0, cells, np.arange(cells))
    assign(graph, take(graph, concat(graph, [flat, never], 1), 1, picks), node.output)
