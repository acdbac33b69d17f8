"""Max and average pooling."""

import numpy as np

from offramp.sdk import Array, Builder, ops, register_node_visitor
from offramp_enn.validation.shapes import dims
from offramp_enn.visitors.tensor import Tensor, window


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
        divisors = np.outer(_window_sizes(node, 0), _window_sizes(node, 1))
    else:
        divisors = None
    # With nothing padded the flag changes nothing, and is True as in PyTorch.
    whole = divisors is not None or not any(parameters["explicit_padding"])
    parameters["count_include_pad"] = whole
    area = node.kernel[0] * node.kernel[1]
    if divisors is None or np.all(divisors == area):
        graph.add("AVGPOOL2D", [node.input], [node.output], **parameters)
    else:
        mean = Tensor(graph, node.input).op("AVGPOOL2D", shape=node.output.shape, **parameters)
        (mean * Tensor(graph, graph.constant(area / divisors, mean.dtype))).store(node.output)


def _window_sizes(node: ops.AvgPool, axis: int) -> Array:
    """How many elements of each window on a spatial axis lie within the padded input."""
    starts = np.arange(dims(node.output)[2 + axis]) * node.stride[axis]
    padded = dims(node.input)[2 + axis] + 2 * node.padding[axis]
    return np.minimum(node.kernel[axis], padded - starts)
