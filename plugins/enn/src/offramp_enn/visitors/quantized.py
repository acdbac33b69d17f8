"""Quantize, dequantize, and the nodes whose int8 form differs from their float form."""

import numpy as np

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_enn.validation.dtypes import qparams
from offramp_enn.visitors.tensor import Tensor

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@register_node_visitor(quantized=True)
def quantize(node: ops.Quantize, graph: Builder) -> None:
    scales, zero_points = qparams(node.output)
    graph.add("QUANTIZE", [node.input], [node.output], scales=scales, zero_points=zero_points)


@register_node_visitor(quantized=True)
def dequantize(node: ops.Dequantize, graph: Builder) -> None:
    scales, zero_points = qparams(node.input)
    graph.add("DEQUANTIZE", [node.input], [node.output], scales=scales, zero_points=zero_points)


@register_node_visitor(quantized=True)
def clamp(node: ops.Clamp, graph: Builder) -> None:
    """Integers are finite, so float32's limit can stand for a missing bound."""
    if (node.minimum, node.maximum) == (0, None):
        graph.add("RELU", [node.input], [node.output])
        return
    high = _FLOAT32_MAX if node.maximum is None else float(node.maximum)
    low = -_FLOAT32_MAX if node.minimum is None else float(node.minimum)
    graph.add("CLIP", [node.input], [node.output], minimum=min(low, high), maximum=high)


@register_node_visitor(quantized=True)
def concatenate(node: ops.Concat, graph: Builder) -> None:
    graph.require(sum(x.is_constant for x in node.inputs) <= 1, "CONCAT takes at most one constant")
    Tensor(graph, node.inputs[0]).write(node)
