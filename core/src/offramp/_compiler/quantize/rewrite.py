"""Puts quantization nodes around a graph's layers, as a scheme prescribes."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.readers import view_of
from offramp._compiler.quantize.ranges import per_tensor
from offramp._compiler.quantize.weights import quantize_weight
from offramp._ir.graph import Graph, Node, Origin, replace_values
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import dequantize_node, dynamic_node, quantize_node
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Clamp
from offramp._ir.views.layers import Conv, Linear, MaxPool
from offramp._ir.views.movement import Gather, Pad, Permute, Reshape
from offramp._plugin.backend import Scheme

# These pass integers on unchanged, so their results share their input's scale.
_SCALE_PRESERVING = (MaxPool, Pad, Permute, Reshape)


class Rewriter:
    """Makes quantized versions of one float graph. `layers` are the nodes that have weights."""

    def __init__(self, graph: Graph, scheme: Scheme, excluded: Excluded) -> None:
        self.graph, self.scheme, self.excluded = graph, scheme, excluded
        self.is_static = scheme.activations not in (None, "dynamic")
        self._views = {node: None if excluded(node) else view_of(node) for node in graph.nodes}
        self.layers = [node for node, view in self._views.items() if self._weight(view)]
        views = self._views.values()
        # An embedding that is tied to the output layer keeps 8 bits, because it multiplies the
        # largest activations. In 4 bits, it alone makes GPT-2's perplexity eight times as high.
        tied = {view.input for view in views if isinstance(view, Gather)}
        tied &= {view.weight for view in views if isinstance(view, Linear)}
        self._quantized = functools.cache(
            lambda w: quantize_weight(w, 8 if w in tied else scheme.weight_bits, scheme.block)
        )

    def _weight(self, view: View | None) -> Value | None:
        if isinstance(view, Gather) and view.axis == 0 and view.input.rank == 2:
            weight = view.input
        elif isinstance(view, Linear) or (
            isinstance(view, Conv) and view.input.rank < 5 and (self.is_static or view.groups == 1)
        ):
            weight = view.weight
            if view.input.is_constant or not (view.bias is None or view.bias.is_constant):
                return None
        else:
            return None
        usable = weight.is_constant and weight.dtype == "float32" and weight.numel != 0
        return weight if usable and np.isfinite(weight.data.sum()) else None

    def _end(self, node: Node) -> Value:
        """The value at which a layer's result is quantized: after its activation, if a clamp."""
        result = node.results()[0]
        user = self.graph.only_user(result)
        return user.results()[0] if user and isinstance(self._views[user], Clamp) else result

    def _runs_on_integers(self, node: Node) -> bool:
        view = self._views[node]
        if isinstance(view, Binary):
            return view.function == "add" and not (view.left.is_constant or view.right.is_constant)
        if isinstance(view, Pad):
            return view.mode == "constant" and view.value == 0
        return isinstance(view, _SCALE_PRESERVING) and len(node.results()) == 1

    def integer_nodes(self, layers: Collection[Node]) -> list[Node]:
        """The layers, and the additions and shape ops between them that can stay quantized."""
        if not self.is_static:
            return [node for node in self.layers if node in layers]
        made: set[Value] = set()
        candidates = []
        for node in self.graph.nodes:
            view = self._views[node]
            if node in layers or (
                self._runs_on_integers(node) and made.issuperset(node.operands())
            ):
                candidates.append(node)
                if not isinstance(view, Gather):
                    made.add(self._end(node))
        wanted: set[Value] = set()
        kept = []
        for node in reversed(candidates):
            if node in layers or self._end(node) in wanted:
                kept.append(node)
                wanted.update(node.operands())
        return kept[::-1]

    def activations(self) -> list[Value]:
        """Every value whose range a static scheme may need."""
        nodes = self.integer_nodes(set(self.layers))
        nodes = [node for node in nodes if not isinstance(self._views[node], Gather)]
        return list(dict.fromkeys(v for node in nodes for v in (*node.operands(), self._end(node))))

    def rewrite(self, layers: Collection[Node], ranges: Mapping[Value, Quantization]) -> Graph:
        """A new graph in which these layers are quantized. Untouched nodes are the same objects."""
        chosen = set(self.integer_nodes(layers))
        ranges, dtype = dict(ranges), str(self.scheme.activations)
        nodes: list[Node] = []
        # `replacements` apply to all users of a value, `rounded` only to the chosen nodes.
        replacements: dict[Value, Value] = {}
        rounded: dict[tuple[Value, int], Value] = {}
        ends: dict[Value, Node] = {}

        def fake_quantize(value: Value, origin: Origin, axes: int = 0) -> Value:
            if (value, axes) not in rounded:
                result = rounded[value, axes] = Value("float32", value.shape)
                first = _derived(origin, f"quantize{len(rounded)}")
                if self.is_static:
                    integers = Value(dtype, value.shape, quantization=ranges[value])
                    second = _derived(origin, f"dequantize{len(rounded)}")
                    nodes.append(quantize_node(value, integers, first))
                    nodes.append(dequantize_node(integers, result, second))
                else:
                    nodes.append(dynamic_node(value, result, axes, first))
            return rounded[value, axes]

        for original in self.graph.nodes:
            node, view = original, self._views[original]
            given = {value: replacements[value] for value in node.values() if value in replacements}
            if original in chosen:
                if self.scheme.activations and not isinstance(view, Gather):
                    per_call = view.input.rank - 1 if isinstance(view, Conv) else 1
                    axes = 0 if self.is_static else per_call
                    given = {v: fake_quantize(v, node.origin, axes) for v in node.operands()}
                    if self.is_static:
                        ends[self._end(node)] = original
                if isinstance(view, Conv | Linear | Gather):
                    node = self._with_integer_weight(node, view, ranges, nodes)
            if given:
                node = dataclasses.replace(node, args=replace_values(node.args, given))
            nodes.append(node)
            for value in ends.keys() & node.results():
                if isinstance(self._views[ends[value]], _SCALE_PRESERVING):
                    source = ranges[ends[value].operands()[0]]
                    qparams = source.scale.item(), source.zero_point.item()
                    ranges[value] = per_tensor(*qparams, dtype, value.rank)
                replacements[value] = fake_quantize(value, node.origin)
        return Graph(self.graph.inputs, nodes, [replacements.get(v, v) for v in self.graph.outputs])

    def _integer_weight(self, view: Conv | Linear, ranges: Mapping[Value, Quantization]) -> Value:
        """Engines hold a bias in 32 bits at the input's scale times the weight's.

        A channel that training has switched off has a bias but almost no weights, so its scale is
        raised until the bias fits, with room to spare for the sum.
        """
        integers = self._quantized(view.weight)
        if not self.is_static or view.bias is None or integers.quantization is None:
            return integers
        min_scale = np.abs(view.bias.data) / (ranges[view.input].scale.item() * 2**29)
        if np.all(min_scale <= integers.quantization.scale.T):
            return integers
        return quantize_weight(view.weight, 8, None, min_scale)

    def _with_integer_weight(
        self,
        node: Node,
        view: Conv | Linear | Gather,
        ranges: Mapping[Value, Quantization],
        nodes: list[Node],
    ) -> Node:
        if isinstance(view, Gather):
            weight, integers = view.input, self._quantized(view.input)
        else:
            weight, integers = view.weight, self._integer_weight(view, ranges)
        real = Value("float32", weight.shape)
        nodes.append(dequantize_node(integers, real, _derived(node.origin, "weight")))
        if isinstance(view, Linear):
            args = {"input": view.input, "weight": real, "bias": view.bias}
            return dataclasses.replace(
                node, op="aten.linear.default", args=args, defaults=frozenset()
            )
        return dataclasses.replace(node, args=replace_values(node.args, {weight: real}))


def _derived(origin: Origin, suffix: str) -> Origin:
    return dataclasses.replace(origin, name=f"{origin.name}.{suffix}", op="")
