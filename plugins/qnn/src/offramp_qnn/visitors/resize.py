"""Image resizing. The core decomposes what is refused here into matmuls."""

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_qnn.visitors.tensor import require_float


@register_node_visitor(channels_last=True)
def resize(node: ops.Resize, graph: Builder) -> None:
    require_float(graph, node.input)
    graph.require(node.input.rank == 4, "only 2-D resizing")
    sizes = list(zip(node.input.fixed_shape[1:3], node.output.fixed_shape[1:3], strict=True))
    if node.mode == "nearest":
        graph.require(
            all(after % before == 0 for before, after in sizes),
            "nearest by a fractional factor: QNN rounds positions in another way",
        )
        type, centers = "ResizeNearestNeighbor", False
    else:
        type, centers = "ResizeBilinear", not node.align_corners
    params = {"align_corners": node.align_corners, "half_pixel_centers": centers}
    graph.add(type, [node.input], [node.output], **params)
