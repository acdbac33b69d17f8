"""Pooling and resizing."""

import numpy as np

from offramp.sdk import Array, Builder, ops, register_node_visitor
from offramp_enn.shapes import dims
from offramp_enn.visitors.common import assign, combine, window


@register_node_visitor(quantized=True)
@register_node_visitor
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    sizes = {"kernel": node.kernel, "stride": node.stride, "dilation": node.dilation}
    parameters = window(graph, node.explicit_padding, **sizes)
    graph.add("MAXPOOL2D", [node.input], [node.output], **parameters)


@register_node_visitor(quantized=True)
@register_node_visitor
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    parameters = window(graph, node.explicit_padding, kernel=node.kernel, stride=node.stride)
    if node.divisor is not None:
        divisors: Array | None = np.array(node.divisor)
    elif node.count_include_pad:
        divisors = np.outer(_cells(node, 0), _cells(node, 1))
    else:
        divisors = None
    # With nothing padded the flag changes nothing, and is True as in PyTorch.
    whole = divisors is not None or not any(parameters["explicit_padding"])
    parameters["count_include_pad"] = whole
    area = node.kernel[0] * node.kernel[1]
    if divisors is None or np.all(divisors == area):
        graph.add("AVGPOOL2D", [node.input], [node.output], **parameters)
    else:
        mean = graph.emit("AVGPOOL2D", [node.input], node.output.shape, **parameters)
        correction = graph.constant(area / divisors, mean.dtype)
        assign(graph, combine(graph, "ELTMUL", mean, correction), node.output)


def _cells(node: ops.AvgPool, axis: int) -> Array:
    """How many cells of each window on a spatial axis lie within the padded input."""
    starts = np.arange(dims(node.output)[2 + axis]) * node.stride[axis]
    padded = dims(node.input)[2 + axis] + 2 * node.padding[axis]
    return np.minimum(node.kernel[axis], padded - starts)


@register_node_visitor(quantized=True)
@register_node_visitor
def resize(node: ops.Resize, graph: Builder) -> None:
    """ENN is known only to sample at half-pixel centres. The core rewrites what is refused here."""
    graph.require(node.input.rank == 4, "ENN resizes only two spatial axes")
    graph.require(not node.align_corners, "align_corners=True: ENN samples at half-pixel centres")
    factors = (np.array(dims(node.output)[2:]) / dims(node.input)[2:]).tolist()
    graph.require(
        node.mode == "linear" or all(factor.is_integer() for factor in factors),
        "nearest at a fractional scale: ENN's half-pixel centres pick other pixels than PyTorch",
    )
    graph.add(
        "RESIZE_BILINEAR" if node.mode == "linear" else "RESIZE_NEAREST_NEIGHBOR",
        [node.input],
        [node.output],
        align_corners=False,
        half_pixel_centers=True,
        upsampling_factor=factors,
    )
