"""Activations, arithmetic, comparisons and selection."""

import math

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors import functions
from offramp_xnnpack.visitors.tensor import Tensor, clamp_limits


@register_node_visitor
def unary(node: ops.Unary, graph: Builder) -> None:
    graph.require(node.function in functions.UNARY, f"XNNPACK has no {node.function}")
    graph.require(
        not (graph.for_pte and node.function in ("log", "log2", "log10")),
        "ExecuTorch's XNNPACK delegate gives -inf for the logarithm of a denormal number",
    )
    functions.UNARY[node.function](Tensor.of(graph, node.input)).store(node.output)


@register_node_visitor
def clamp(node: ops.Clamp, graph: Builder) -> None:
    low, high = clamp_limits(node)
    x = Tensor.of(graph, node.input)
    if math.isnan(low) or math.isnan(high):
        (x + math.nan).store(node.output)
    else:
        x.clamp(min(low, high), high).store(node.output)


@register_node_visitor
def leaky_relu(node: ops.LeakyRelu, graph: Builder) -> None:
    graph.require(math.isfinite(node.slope), f"slope={node.slope}: it must be finite")
    Tensor.of(graph, node.input).op("leaky_relu", negative_slope=node.slope).store(node.output)


@register_node_visitor
def elu(node: ops.Elu, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    if 1e-30 < node.alpha < 1e30:
        x.op("elu", alpha=node.alpha).store(node.output)
    else:  # XNNPACK's takes only a positive alpha.
        # Subtracting +0.0 keeps the sign of a zero.
        tail = x.clamp(maximum=0).op("elu", alpha=1.0) * -node.alpha + 0
        (x.clamp(minimum=0) - tail).store(node.output)


@register_node_visitor
def binary(node: ops.Binary, graph: Builder) -> None:
    table = functions.LOGICAL if node.output.dtype == "bool" else functions.BINARY
    graph.require(node.function in table, f"XNNPACK has no {node.function} on {node.output.dtype}")
    left, right = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    table[node.function](left, right).store(node.output)


@register_node_visitor
def compare(node: ops.Compare, graph: Builder) -> None:
    left, right = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    functions.COMPARE[node.function](left, right).store(node.output)


@register_node_visitor
def where(node: ops.Where, graph: Builder) -> None:
    operands = node.condition, node.if_true, node.if_false
    functions.select(*(Tensor.of(graph, value) for value in operands)).store(node.output)


@register_node_visitor
def cast(node: ops.Cast, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    (functions.truth(x) if node.output.dtype == "bool" else x).store(node.output)
