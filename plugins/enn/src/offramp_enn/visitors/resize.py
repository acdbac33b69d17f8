"""Bilinear and nearest resizing."""

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_enn.validation.shapes import dims


@register_node_visitor(quantized=True)
@register_node_visitor
def resize(node: ops.Resize, graph: Builder) -> None:
    """ENN samples at half-pixel centres, or aligns corners. The core rewrites what is refused."""
    graph.require(node.input.rank == 4, "ENN resizes only two spatial axes")
    factors = (np.array(dims(node.output)[2:]) / dims(node.input)[2:]).tolist()
    graph.require(
        node.mode == "linear" or all(factor.is_integer() for factor in factors),
        "nearest at a fractional scale: ENN's half-pixel centres pick other pixels than PyTorch",
    )
    graph.add(
        "RESIZE_BILINEAR" if node.mode == "linear" else "RESIZE_NEAREST_NEIGHBOR",
        [node.input],
        [node.output],
        align_corners=node.align_corners,
        half_pixel_centers=not node.align_corners,
        upsampling_factor=factors,
    )
