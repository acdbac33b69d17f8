"""Turns the integer arithmetic of torchao's `Int8Tensor` back into a linear layer.

With `W` the integers and `w` their scales, that class exports one of these:

    (x @ W.float().t()) * w
    (_int_mm(quantize(x), W.t()).float() * scale - zero_point * scale * W.sum(1)) * w

Both become `linear(dequantized input, dequantize(W, w))`.
"""

from typing import Any

import numpy as np

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.readers import view_of
from offramp._compiler.passes.quantized_layers import (
    CAST,
    FLOATS,
    Replacement,
    linear_node,
    numbers,
    uncast,
)
from offramp._ir.graph import Graph, Named, Node
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import dequantize_node
from offramp._ir.values import Array, Value
from offramp._ir.views.layers import Linear

_ADD, _SUB, _MUL = (f"aten.{name}.Tensor" for name in ("add", "sub", "mul"))
_RESHAPE = "aten.reshape.default"
# Quantized weights use their range, which is 7 bits with `reduce_range`. A float matrix of small
# whole numbers, such as a permutation, is not one of them.
_MIN_PEAK = 63


def restore_int8_linear(graph: Graph, node: Node) -> list[Node] | None:
    """A rule for `Graph.rewrite`, which matches backwards from the product with `w`."""
    if node.op != _MUL:
        return None
    product, scale, (result,) = node.args["self"], node.args["other"], node.results()
    if not (isinstance(product, Value) and _is_constant(scale)) or result.dtype not in FLOATS:
        return None
    if product.shape != result.shape or scale.dtype not in FLOATS:
        return None
    if scale.rank and scale.numel != scale.shape[-1]:
        return None
    new, matcher = Replacement(node.origin), _Matcher(graph)
    found = matcher.weight_only(product, new) or matcher.on_integers(product, new)
    if found is None:
        return None
    x, integers = found
    qparams = Quantization(
        scale=numbers(scale).astype(np.float32).reshape(-1, 1),
        zero_point=np.zeros((1, 1), np.int32),
    )
    stored = Value("int8", integers.shape, integers, quantization=qparams)
    weight = Value("float32", stored.shape)
    new.nodes.append(dequantize_node(stored, weight, new.origin()))
    layer = linear_node(x, weight, None, node.origin)
    if layer.results()[0].shape == result.shape:
        return new.finish(layer, result)
    new.nodes.append(layer)
    rows = Value("float32", result.shape)
    new.call(aten.reshape.default, rows, layer.results()[0], (-1, stored.shape[0]))
    return new.finish(new.nodes.pop(), result)


def _is_constant(item: object) -> bool:
    return isinstance(item, Value) and item.is_constant


def _equals(item: Value, expected: Array) -> bool:
    """Whether it is a constant row with these numbers, up to the rounding of its dtype."""
    if not _is_constant(item) or item.shape not in (expected.shape, (1, *expected.shape)):
        return False
    tolerance = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}.get(item.dtype, 0)
    return np.allclose(numbers(item), expected, rtol=tolerance, atol=0)


def _as_int8(floats: Array) -> Array | None:
    with np.errstate(invalid="ignore"):
        integers = floats.astype(np.int8, order="C")
    return integers if np.array_equal(integers, floats) else None


class _Matcher:
    """Each match gives the layer's float32 input, and its weight's integers."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def weight_only(self, product: Value, new: Replacement) -> tuple[Value, Array] | None:
        """The importer has folded the cast of `W`, so its integers are read from the floats."""
        node = self._graph.producers.get(uncast(product, self._graph))
        view = node and view_of(node)
        if not isinstance(view, Linear) or view.bias or view.output.dtype not in FLOATS:
            return None
        if not view.weight.is_constant or not view.weight.numel:
            return None
        floats = numbers(view.weight)
        integers = None if _as_int8(floats[0]) is None else _as_int8(floats)
        if integers is None or -_MIN_PEAK < integers.min() <= integers.max() < _MIN_PEAK:
            return None
        return new.widened(view.input), integers

    def on_integers(self, product: Value, new: Replacement) -> tuple[Value, Array] | None:
        scaled, correction = self._operands(product, _SUB) or (product, None)
        if not (factors := self._operands(scaled, _MUL)):
            return None
        sums, scale = factors
        cast = self._graph.producers.get(uncast(sums, self._graph))
        found = self._integer_matmul(cast.args["self"]) if cast and cast.op == CAST else None
        if found is None:
            return None
        rows, integers = found
        quantize = self._graph.producers.get(self._source(rows, (_RESHAPE,)))
        if not quantize or quantize.op != "torchao.quantize_affine.default":
            return None
        (quantized,) = quantize.results()
        if quantized.shape[-1:] != rows.shape[-1:] or not self._is(scale, quantize.args["scale"]):
            return None
        if not self._corrects(correction, quantize, integers.sum(1)):
            return None
        kept = ("block_size", "scale", "zero_point")
        args = {
            "input": quantized,
            **{name: quantize.args[name] for name in kept},
            "input_dtype": quantize.args["output_dtype"],
            **{name: quantize.args[name] for name in ("quant_min", "quant_max")},
            "output_dtype": Named("dtype", "float32"),
        }
        x = Value("float32", quantized.shape)
        new.nodes.append(Node("torchao.dequantize_affine.default", args, (x,), new.origin()))
        return x, integers

    def _integer_matmul(self, sums: Value) -> tuple[Value, Array] | None:
        """With VNNI, torchao shifts the input to uint8 and subtracts what that adds to the sums."""
        shifted, excess = self._operands(sums, _SUB) or (sums, None)
        rows, weight = self._operands(shifted, "aten._int_mm.default") or (None, None)
        if rows is None or weight is None or not weight.is_constant or weight.dtype != "int8":
            return None
        integers = weight.data.T
        if excess is not None:
            signed, shift = self._operands(self._source(rows, (CAST,)), _ADD) or (None, None)
            if signed is None or rows.dtype != "uint8" or shift != 128:
                return None
            if not _equals(excess, 128 * integers.sum(1)):
                return None
            rows = self._source(signed, (CAST,))
        return (rows, integers) if rows.dtype == "int8" else None

    def _corrects(self, correction: Value | None, quantize: Node, row_sums: Array) -> bool:
        """Whether what is subtracted is `zero_point * scale * W.sum(1)`."""
        scale, zero_point = quantize.args["scale"], quantize.args["zero_point"]
        if correction is None:
            if zero_point is None or zero_point.is_constant:
                return zero_point is None or not zero_point.data.any()
            chooser = self._graph.producers.get(zero_point)
            return chooser is not None and chooser.args.get("mapping_type") == "SYMMETRIC"
        if _is_constant(correction):
            if not all(_is_constant(part) and part.numel == 1 for part in (scale, zero_point)):
                return False
            return _equals(correction, zero_point.data.item() * numbers(scale).item() * row_sums)
        offset, sums = self._operands(correction, _MUL) or (None, None)
        factors = self._operands(offset, _MUL)
        if not factors or sums is None or not _equals(sums, row_sums):
            return False
        return self._is(factors[0], zero_point) and self._is(factors[1], scale)

    def _is(self, column: Value, parameter: Value) -> bool:
        """Whether it is a scale or a zero point of the input, with one entry for each row."""
        if not isinstance(column, Value) or column.shape[1:] != (1,):
            return False
        if column.is_constant and _is_constant(parameter):
            return np.array_equal(numbers(column).ravel(), numbers(parameter).ravel())
        return self._source(column, (CAST, _RESHAPE)) is parameter

    def _operands(self, value: Any, op: str) -> tuple[Any, Any] | None:
        """The two operands of the node that computes `value`, if it is this op."""
        node = self._graph.producers.get(uncast(value, self._graph))
        if node is None or node.op != op or node.args.get("alpha", 1) != 1:
            return None
        left, right, *_ = node.args.values()
        return left, right

    def _source(self, value: Value, skipped: tuple[str, ...]) -> Value:
        while (node := self._graph.producers.get(value)) and node.op in skipped:
            value = node.args["self"]
        return value
