"""Fuses layers that models write as several ops, so that a backend can use its own kernel.

0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))   becomes   gelu(x, "tanh")
attention(q, repeat(k), repeat(v))   becomes   attention(q, k, v, enable_gqa=True)
x * rsqrt(mean(x ** 2) + eps)   becomes   rms_norm(x), and layer_norm(x) if x is centred first
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.readers import view_of
from offramp._compiler.passes.norms import NormFinder, as_layer
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Array, Value
from offramp._ir.views.base import View
from offramp._ir.views.movement import Expand, Reshape, Slice

_ARITHMETIC = {
    "aten.add.Tensor": operator.add,
    "aten.mul.Tensor": operator.mul,
    "aten.div.Tensor": operator.truediv,
    "aten.pow.Tensor_Scalar": operator.pow,
}
_MAX_DEPTH = 6
# Two short formulas that agree at all these points are the same one, however they are bracketed.
_X = np.array([-97.1, -7.3, -2.1, -0.6, 0.013, 0.37, 1.3, 3.9, 41.7])
_TANH = np.cos(_X)
_INSIDE_TANH = math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)


def fuse_norms(graph: Graph, excluded: Excluded) -> None:
    finder_for = functools.cache(lambda graph: NormFinder(graph, excluded))

    def fuse(graph: Graph, node: Node) -> list[Node] | None:
        if excluded(node):
            return None
        finder = finder_for(graph)
        found = finder.normalization(node)
        layer = as_layer(found, node.results()[0], graph) if found else None
        if layer:
            op, args = layer
            defaults = frozenset(name for name, item in args.items() if item is None)
            node = dataclasses.replace(node, op=op, args=args, defaults=defaults)
        finder.add(node)
        return [node] if layer else None

    graph.rewrite(fuse)


def fuse_gelu(graph: Graph, excluded: Excluded) -> None:
    graph.rewrite(lambda graph, node: _Matcher(graph, excluded).gelu(node))


def fuse_grouped_attention(graph: Graph, excluded: Excluded) -> None:
    graph.rewrite(lambda graph, node: _Matcher(graph, excluded).grouped_attention(node))


class _Matcher:
    """Matches patterns backwards from a node, through producers that are not excluded."""

    def __init__(self, graph: Graph, excluded: Excluded) -> None:
        self._graph, self._excluded = graph, excluded

    def _producer(self, value: Value) -> Node | None:
        node = self._graph.producers.get(value)
        return None if node is None or self._excluded(node) else node

    def _terms(self, value: Value, depth: int = _MAX_DEPTH) -> Iterator[Value]:
        """The value and, recursively, the operands of the arithmetic that produced it."""
        yield value
        node = self._producer(value)
        if depth and node is not None and node.op in _ARITHMETIC:
            for operand in node.operands():
                yield from self._terms(operand, depth - 1)

    def _evaluate(self, item: Any, given: Mapping[Value, Array], depth: int = _MAX_DEPTH) -> Any:
        """The item at the sample points, or NaN unless it is arithmetic on the given values."""
        if not isinstance(item, Value):
            return np.float64(item if isinstance(item, int | float) else math.nan)
        if item in given:
            return given[item]
        node = self._producer(item)
        if (
            not depth
            or node is None
            or node.op not in _ARITHMETIC
            or node.args.get("alpha", 1) != 1
        ):
            return np.float64(math.nan)
        left, right, *_ = node.args.values()
        return _ARITHMETIC[node.op](*(self._evaluate(x, given, depth - 1) for x in (left, right)))

    def _equals(self, value: Value, given: Mapping[Value, Array], wanted: Array) -> bool:
        with np.errstate(all="ignore"):
            return np.allclose(self._evaluate(value, given), wanted, rtol=1e-7, atol=0)

    def gelu(self, node: Node) -> list[Node] | None:
        if node.op != "aten.mul.Tensor" or node.results()[0].dtype != "float32":
            return None
        (output,) = node.results()
        for tanh in self._terms(output, 3):
            producer = self._producer(tanh)
            if not producer or producer.op != "aten.tanh.default":
                continue
            inside = producer.args["self"]
            for x in self._terms(inside):
                if (
                    x.dtype == output.dtype
                    and self._equals(inside, {x: _X}, _INSIDE_TANH)
                    and self._equals(output, {x: _X, tanh: _TANH}, 0.5 * _X * (1 + _TANH))
                ):
                    args = {"self": x, "approximate": "tanh"}
                    return [Node("aten.gelu.default", args, node.outputs, node.origin)]
        return None

    def _view(self, value: Value) -> View | None:
        """The view of the value's producer, skipping slices that keep everything."""
        producer = self._producer(value)
        view = view_of(producer) if producer else None
        if isinstance(view, Slice) and view.input.shape == value.shape:
            return self._view(view.input)
        return view

    def _unrepeated(self, repeated: Value) -> Value | None:
        """The (batch, heads, length, features) tensor whose heads this one repeats."""
        merge = self._view(repeated)
        expand = self._view(merge.input) if isinstance(merge, Reshape) else None
        if not isinstance(expand, Expand) or expand.output.rank != 5:
            return None
        batch, heads, copies, *rest = expand.output.shape
        source = self._view(expand.input)
        fits = (
            isinstance(copies, int)
            and repeated.shape == (batch, heads * copies, *rest)
            and expand.input.shape == (batch, heads, 1, *rest)
        )
        if fits and isinstance(source, Reshape) and source.input.shape == (batch, heads, *rest):
            return source.input
        return None

    def grouped_attention(self, node: Node) -> list[Node] | None:
        if node.op != "aten.scaled_dot_product_attention.default" or node.ordered:
            return None
        if self._excluded(node):
            return None
        args = node.args
        key, value = self._unrepeated(args["key"]), self._unrepeated(args["value"])
        if key is None or value is None or key.shape[:2] != value.shape[:2]:
            return None
        if args["query"].shape[:-2] != args["key"].shape[:-2]:
            return None
        args = {**args, "key": key, "value": value, "enable_gqa": True}
        return [dataclasses.replace(node, args=args, defaults=node.defaults - {"enable_gqa"})]
