"""The ways into and out of int8, and the nodes that differ there from their float form."""

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_enn.dtypes import scaling
from offramp_enn.visitors.common import concat_parameters

_LARGEST = float(np.finfo(np.float32).max)


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    scales, zero_points = scaling(node.output)
    graph.add("QUANTIZE", [node.input], [node.output], scales=scales, zero_points=zero_points)


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    scales, zero_points = scaling(node.input)
    graph.add("DEQUANTIZE", [node.input], [node.output], scales=scales, zero_points=zero_points)


@register_node_visitor(quantized=True)
def clamp(node: ops.Clamp, graph: Builder) -> None:
    """Integers are finite, so float32's limit can stand for a missing bound."""
    if (node.minimum, node.maximum) == (0, None):
        graph.add("RELU", [node.input], [node.output])
        return
    high = _LARGEST if node.maximum is None else float(node.maximum)
    low = -_LARGEST if node.minimum is None else float(node.minimum)
    graph.add("CLIP", [node.input], [node.output], minimum=min(low, high), maximum=high)


@register_node_visitor(quantized=True)
def concatenate(node: ops.Concat, graph: Builder) -> None:
    graph.require(sum(x.is_constant for x in node.inputs) <= 1, "CONCAT takes at most one constant")
    graph.add("CONCAT", node.inputs, [node.output], **concat_parameters(node.inputs, node.axis))
