"""Puts quantization nodes around a graph's layers, as a scheme prescribes."""

import dataclasses
from collections.abc import Collection, Mapping

from offramp._compiler.quantize.layers import Views, Weight, derived, is_static, with_parameters
from offramp._compiler.quantize.ranges import per_tensor
from offramp._compiler.quantize.weights import corrected_bias, integers_of
from offramp._ir.graph import Graph, Node, Origin, replace_values
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import dequantize_node, dynamic_node, quantize_node
from offramp._ir.values import Value
from offramp._ir.views.elementwise import Binary, Clamp
from offramp._ir.views.layers import Conv, Linear, MaxPool
from offramp._ir.views.movement import Gather, Pad, Permute, Reshape
from offramp._plugin.backend import Scheme

# These pass integers on unchanged, so their results share their input's scale.
_SCALE_PRESERVING = (MaxPool, Pad, Permute, Reshape)


class Rewriter:
    """Makes quantized versions of one float graph. `layers` are its nodes that have weights."""

    def __init__(
        self, graph: Graph, scheme: Scheme, views: Views, layers: Mapping[Node, Weight]
    ) -> None:
        self.graph, self.scheme, self._views = graph, scheme, views
        self.is_static = is_static(scheme)
        self.layers = {node: layers[node] for node in graph.nodes if node in layers}
        self._biases: dict[Node, Value] = {}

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

    def activations(self, layers: Collection[Node]) -> list[Value]:
        """Every value whose range a static scheme needs, for these layers or fewer."""
        nodes = self.integer_nodes(layers)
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
                first = derived(origin, f"quantize{len(rounded)}")
                if self.is_static:
                    integers = Value(dtype, value.shape, quantization=ranges[value])
                    second = derived(origin, f"dequantize{len(rounded)}")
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
                if node in self.layers:
                    node = self._with_integer_weight(node, nodes)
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

    def _with_integer_weight(self, node: Node, nodes: list[Node]) -> Node:
        view, weight = self._views[node], self.layers[node]
        integers, real = integers_of(weight, self.scheme), Value("float32", weight.value.shape)
        nodes.append(dequantize_node(integers, real, derived(node.origin, "weight")))
        bias = view.bias if isinstance(view, Conv | Linear) else None
        if weight.input_mean is not None and not isinstance(view, Gather):
            if node not in self._biases:
                self._biases[node] = corrected_bias(weight, bias)
            bias = self._biases[node]
        return with_parameters(node, view, real, bias)
