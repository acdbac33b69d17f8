"""Quantized linear layers that no single kernel takes, as a sum of layers that one does.

XNNPACK has no zero points for weights, and takes blocks only of 4 bits and with a dynamically
quantized input. Splitting keeps such a weight's integers in the file, where floats would be 4 to 8
times as large. Visitors are tried in the order of their modules, so `quantized_matmul` goes first.
"""

from dataclasses import replace

import numpy as np

from offramp.sdk import Builder, Quantization, Value, ops, register_node_visitor
from offramp_xnnpack.visitors import quantized_matmul
from offramp_xnnpack.visitors.tensor import Tensor

# With smaller blocks, the additions and the scales cost about as much as a float weight.
_MIN_BLOCK = 16


@register_node_visitor(quantized=True)
def linear(node: ops.Linear, graph: Builder) -> None:
    weight, qparams = node.weight, node.weight.quantization
    if qparams is None or node.output.quantization or weight.dtype != "int8":
        return quantized_matmul.linear(node, graph)  # For its reason to refuse.
    blocks = qparams.scale.shape[1]
    if not qparams.zero_point.any() and blocks == 1:
        return quantized_matmul.linear(node, graph)
    x, dynamic = Tensor.of(graph, node.input).converted(None), node.quantize_input
    bias = None if node.bias is None else Tensor.of(graph, node.bias)
    size = int(weight.shape[1]) // blocks
    if qparams.zero_point.any():
        # x @ (scale * (w - zero)).T is x @ (scale * w).T - (block sums of x) @ (scale * zero).T
        graph.require(qparams.zero_point.shape[1] in (1, blocks), "zero points must match scales")
        offsets = -qparams.scale * qparams.zero_point
        offsets = offsets.repeat(int(weight.shape[0]) // len(offsets), 0)
        sums = x.reshape((*x.shape[:-1], blocks, size)).reduce("sum", [x.rank])
        symmetric = replace(qparams, zero_point=np.zeros((1, 1), np.int32))
        total = _product(x, _columns(weight, slice(None), symmetric, graph), dynamic)
        total += _product(sums.reshape((*x.shape[:-1], blocks)), graph.constant(offsets), False)
    else:
        graph.require(size >= _MIN_BLOCK, f"a block must have at least {_MIN_BLOCK} weights")
        for block in range(blocks):
            own = replace(qparams, scale=qparams.scale[:, block : block + 1])
            part = _columns(weight, slice(block * size, (block + 1) * size), own, graph)
            product = _product(x.slice(x.rank - 1, block * size, size), part, dynamic)
            total = total + product if block else product
    return (total if bias is None else total + bias).store(node.output)


def _columns(weight: Value, columns: slice, qparams: Quantization, graph: Builder) -> Value:
    shape = weight.shape[0], len(range(int(weight.shape[1]))[columns])
    return graph.derive(lambda w: w[:, columns], [weight], shape, "int8", quantization=qparams)


def _product(x: Tensor, weight: Value, dynamic: bool) -> Tensor:
    output = Value("float32", (*x.shape[:-1], weight.shape[0]))
    x.graph.visit(
        ops.Linear(input=x.value, weight=weight, bias=None, output=output, quantize_input=dynamic)
    )
    return Tensor(x.graph, output)
