"""Converts the quantize and dequantize nodes of torchao to Offramp's own.

They come from its PT2E flow, or from the tensor subclasses that `quantize_` leaves in a model.
Those with no equivalent stay as they are, and run in PyTorch.
"""

from typing import Any

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.passes.int8_matmul import restore_int8_linear
from offramp._compiler.passes.quantized_layers import (
    FLOATS,
    Replacement,
    attach_to_weight,
    numbers,
    uncast,
)
from offramp._ir.graph import Graph, Node
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import (
    DEQUANTIZE,
    dequantize_node,
    dynamic_node,
    quantize_node,
    within,
)
from offramp._ir.values import Array, Value

_NAMESPACES = ("quantized_decomposed", "torchao")
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")


def _kind(node: Node | None) -> str:
    """The first word of a PT2E op ("quantize", "dequantize", "choose"), or the empty string."""
    if node is None or not node.op.startswith(_NAMESPACES):
        return ""
    return node.op.split(".")[1].partition("_")[0]


def _parameter(node: Node, name: str, default: Any = None) -> Any:
    found = node.args.get(name, node.args.get(f"{name}s"))
    return default if found is None else found


def _broadcastable(node: Node, given: Any, dtype: type) -> Array | None:
    """A scale or a zero point, at the rank of the node's input."""
    if isinstance(given, Value) and not given.is_constant:
        return None
    array = np.asarray(numbers(given) if isinstance(given, Value) else given)
    if not np.array_equal(array, array.astype(dtype)) and dtype is np.int32:
        return None
    x = node.args["input"]
    shape = [1] * x.rank
    if array.size > 1:
        if "axis" in node.args:
            shape[node.args["axis"]] = -1
        elif x.is_dynamic:
            return None
        elif "block_size" in node.args:
            shape = [
                size // block for size, block in zip(x.shape, node.args["block_size"], strict=True)
            ]
        else:
            shape = [*x.shape[:-1], -1]
    return array.astype(dtype).reshape(shape)


def _static(node: Node, integers: Value) -> Quantization | None:
    scale = _broadcastable(node, _parameter(node, "scale"), np.float32)
    zero_point = _broadcastable(node, _parameter(node, "zero_point", 0), np.int32)
    if scale is None or zero_point is None or integers.dtype not in _INTEGERS:
        return None
    limits = np.iinfo(integers.dtype)
    low, high = _parameter(node, "quant_min", limits.min), _parameter(node, "quant_max", limits.max)
    if isinstance(low, Value) or isinstance(high, Value):
        return None
    if (zero_point == zero_point.flat[0]).all():
        zero_point = np.full((1,) * scale.ndim, zero_point.flat[0], np.int32)
    four_bits = integers.is_constant and integers.dtype == "int8" and low >= -8 and high <= 7
    four_bits = four_bits and low <= integers.data.min() and integers.data.max() <= high
    qparams = Quantization(scale=scale, zero_point=zero_point, bits=4 if four_bits else limits.bits)
    return within(qparams, integers.dtype, low, high) if _kind(node) == "quantize" else qparams


def _adopted(node: Node, graph: Graph, producers: dict[Value, Node]) -> list[Node] | None:
    """Offramp's nodes compute in float32, so those of a half-precision model get casts."""
    x, result, new = node.args["input"], node.results()[0], Replacement(node.origin)
    if _kind(node) == "quantize":
        result.quantization = _static(node, result) if x.dtype in FLOATS else None
        if result.quantization is None:
            return None
        quantize = quantize_node(new.widened(x), result, node.origin)
        return [*new.nodes, quantize]
    if result.dtype not in FLOATS:
        return None
    qparams = _static(node, x)
    if qparams is None:
        real = _dynamic_input(node, graph, producers)
        if real is None:
            return None
        return new.finish(dynamic_node(new.widened(real), result, 1, node.origin), result)
    if x.is_constant:
        integers = x
        x = Value(x.dtype, x.shape, lambda: integers.data, quantization=qparams)
    elif x.quantization is None and x not in producers:
        x.quantization = qparams
    elif x.quantization is None or not (
        np.array_equal(x.quantization.scale, qparams.scale)
        and np.array_equal(x.quantization.zero_point, qparams.zero_point)
    ):
        return None
    return new.finish(dequantize_node(x, result, node.origin), result)


def _dynamic_input(node: Node, graph: Graph, producers: dict[Value, Node]) -> Value | None:
    """The `x` of choose_qparams(x) -> quantize(x) -> dequantize, to 8 or 7 bits."""
    scale, quantize = _parameter(node, "scale"), producers.get(node.args["input"])
    if (
        quantize is None
        or _kind(quantize) != "quantize"
        or _parameter(quantize, "scale") is not scale
    ):
        return None
    chooser = producers.get(scale)
    x: Value = quantize.args["input"]
    if chooser is None or _kind(chooser) != "choose":
        return None
    limits = _parameter(quantize, "quant_max", 127), _parameter(quantize, "quant_min", -128)
    if (
        uncast(next(chooser.values()), graph) is not uncast(x, graph)
        or x.dtype not in FLOATS
        or node.args["input"].dtype not in ("int8", "uint8")
        or limits[0] - limits[1] < 127
    ):
        return None
    return x


def adopt_pt2e(graph: Graph, excluded: Excluded) -> None:
    def adopt(graph: Graph, node: Node) -> list[Node] | None:
        is_candidate = _kind(node) in ("quantize", "dequantize") and "input" in node.args
        return _adopted(node, graph, producers) if is_candidate else None

    graph.rewrite(restore_int8_linear)
    # The dynamic pattern is matched on PT2E's own nodes, not on their replacements.
    producers = {value: node for node in graph.walk() for value in node.results()}
    graph.rewrite(adopt)
    if any(node.op == DEQUANTIZE for node in graph.walk()):
        graph.rewrite(attach_to_weight)
