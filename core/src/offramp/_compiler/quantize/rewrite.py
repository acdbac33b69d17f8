"""Puts quantization nodes around a graph's layers, as a scheme prescribes."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from offramp._compiler.exclusions import Excluded
from offramp._compiler.passes.clamps import fold_clamps
from offramp._compiler.quantize import integer_ops
from offramp._compiler.quantize.equalize import scales_of, unscale
from offramp._compiler.quantize.layers import Views, Weight, derived, is_static, with_parameters
from offramp._compiler.quantize.ranges import per_tensor
from offramp._compiler.quantize.weights import corrected_bias, integers_of
from offramp._errors import Refused
from offramp._ir.graph import Graph, Node, Origin, replace_values
from offramp._ir.quantization import Quantization
from offramp._ir.quantized_nodes import DEQUANTIZE, dequantize_node, dynamic_node, quantize_node
from offramp._ir.values import Value
from offramp._ir.views.elementwise import Binary, Clamp
from offramp._ir.views.layers import Conv, Linear
from offramp._ir.views.movement import Gather
from offramp._plugin.backend import Scheme


class Rewriter:
    """Makes quantized versions of one float graph. `layers` are its nodes that have weights.

    `float_ops` names other nodes, which are never quantized.
    """

    def __init__(
        self, graph: Graph, scheme: Scheme, views: Views, layers: Mapping[Node, Weight]
    ) -> None:
        self.graph, self.scheme, self._views = graph, scheme, views
        self.is_static = is_static(scheme)
        self.layers = {node: layers[node] for node in graph.nodes if node in layers}
        self.float_ops: Collection[str] = ()
        self._biases: dict[Node, Value] = {}

    def end(self, node: Node) -> Value:
        """The value at which an op's result is quantized: after its activation, if a clamp."""
        result, view, scheme = node.results()[0], self._views[node], self.scheme
        keeps_scale = scheme.integer_only and integer_ops.keeps_scale(view, scheme)
        if keeps_scale or integer_ops.fixed_range(view, scheme):
            return result
        user = self.graph.only_user(result)
        return user.results()[0] if user and isinstance(self._views[user], Clamp) else result

    def _runs_on_integers(self, node: Node) -> bool:
        is_kept = node.origin.name in self.float_ops
        return not is_kept and integer_ops.runs_on_integers(node, self._views[node], self.scheme)

    def _every_op(self, layers: Collection[Node], ranged: Collection[Value] | None) -> list[Node]:
        """An op is quantized if the last layer before it is. Those before any go with the first."""
        is_quantized = next(iter(self.layers), None) in layers
        nodes, ends = [], set[Value]()

        def is_ready(node: Node) -> bool:
            has_ranges = ranged is None or all(v in ranged for v in self._values([node]))
            # A clamp whose result is an earlier op's end is part of that op.
            return has_ranges and node.results()[0] not in ends

        for node in self.graph.nodes:
            if node in self.layers:
                is_quantized = node in layers
            elif not (is_quantized and self._runs_on_integers(node) and is_ready(node)):
                continue
            if is_quantized:
                nodes.append(node)
                if not isinstance(self._views[node], Gather):
                    ends.add(self.end(node))
        return nodes

    def integer_nodes(
        self, layers: Collection[Node], ranged: Collection[Value] | None = None
    ) -> list[Node]:
        """The layers, and the other ops that are quantized with them.

        `ranged` are the values that calibration found a range for, once it has run.
        """
        if not self.is_static:
            return [node for node in self.layers if node in layers]
        if self.scheme.integer_only:
            return self._every_op(layers, ranged)
        made: set[Value] = set()
        candidates = []
        for node in self.graph.nodes:
            view = self._views[node]
            if node in layers or (
                self._runs_on_integers(node) and made.issuperset(node.operands())
            ):
                candidates.append(node)
                if not isinstance(view, Gather):
                    made.add(self.end(node))
        wanted: set[Value] = set()
        kept = []
        for node in reversed(candidates):
            if node in layers or self.end(node) in wanted:
                kept.append(node)
                wanted.update(node.operands())
        return kept[::-1]

    def activations(self, layers: Collection[Node]) -> list[Value]:
        """Every value whose range a static scheme needs, for these layers or fewer."""
        return self._values(self.integer_nodes(layers))

    def required(self, layers: Collection[Node]) -> list[Value]:
        """The activations that must have a range. An op that lacks another one stays in float."""
        if self.scheme.integer_only:
            return self._values([node for node in self.layers if node in layers])
        return self.activations(layers)

    def _values(self, nodes: list[Node]) -> list[Value]:
        nodes = [node for node in nodes if not isinstance(self._views[node], Gather)]
        return list(dict.fromkeys(v for node in nodes for v in (*node.operands(), self.end(node))))

    def fold_clamps(self, graph: Graph, excluded: Excluded) -> None:
        """With `integer_only`, a clamp that has no op to fold into is an integer op itself."""
        dequantized = {node.results()[0] for node in graph.nodes if node.op == DEQUANTIZE}

        def stays(node: Node) -> Refused | None:
            is_alone = self.scheme.integer_only and not dequantized.isdisjoint(node.operands())
            return Refused("it reads quantized values") if is_alone else excluded(node)

        fold_clamps(graph, stays)

    def rewrite(self, layers: Collection[Node], ranges: Mapping[Value, Quantization]) -> Graph:
        """A new graph in which these layers are quantized. Untouched nodes are the same objects."""
        chosen = set(self.integer_nodes(layers, ranges))
        ranges, dtype = dict(ranges), str(self.scheme.activations)
        nodes: list[Node] = []
        # `replacements` apply to all users of a value, `rounded` only to the chosen nodes.
        replacements: dict[Value, Value] = {}
        rounded: dict[tuple[Value, int], Value] = {}
        divided: dict[tuple[Value, bytes], Value] = {}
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

        def equalized(value: Value, node: Node) -> Value:
            weight = self.layers.get(node)
            if not (weight and weight.divides_input and weight.exponents is not None):
                return value
            key = value, weight.exponents.tobytes()
            if key not in divided:
                divided[key] = Value("float32", value.shape)
                nodes.append(unscale(value, scales_of(weight.exponents), divided[key], node.origin))
            return divided[key]

        for original in self.graph.nodes:
            node, view = original, self._views[original]
            given = {value: replacements[value] for value in node.values() if value in replacements}
            if original in chosen:
                if self.scheme.activations and not isinstance(view, Gather):
                    per_call = view.input.rank - 1 if isinstance(view, Conv) else 1
                    axes = 0 if self.is_static else per_call
                    given = {
                        v: fake_quantize(equalized(v, node), node.origin, axes)
                        for v in node.operands()
                    }
                    if self.scheme.integer_only and integer_ops.is_identity(view):
                        (result,), (operand,) = node.results(), node.operands()
                        replacements[result] = rounded[result, 0] = given[operand]
                        ranges[result] = ranges[operand]
                        continue
                    if self.is_static:
                        ends[self.end(node)] = original
                        node = self._with_integer_operands(node, given, ranges, nodes)
                if node in self.layers:
                    node = self._with_integer_weight(node, nodes)
            if given:
                node = dataclasses.replace(node, args=replace_values(node.args, given))
            nodes.append(node)
            for value in ends.keys() & node.results():
                if integer_ops.keeps_scale(self._views[ends[value]], self.scheme):
                    source = ranges[ends[value].operands()[0]]
                    qparams = source.scale.item(), source.zero_point.item()
                    ranges[value] = per_tensor(*qparams, dtype, value.rank)
                replacements[value] = fake_quantize(value, node.origin)
        return Graph(self.graph.inputs, nodes, [replacements.get(v, v) for v in self.graph.outputs])

    def _with_integer_operands(
        self,
        node: Node,
        given: dict[Value, Value],
        ranges: Mapping[Value, Quantization],
        nodes: list[Node],
    ) -> Node:
        """Quantize the op's constants, and requantize operands that must have its result's scale.

        The new operands go into `given`, and their nodes into `nodes`.
        """
        view, dtype = self._views[node], str(self.scheme.activations)
        shared = ranges[self.end(node)] if integer_ops.shares_scale(view, self.scheme) else None

        def origin(name: str) -> Origin:
            return derived(node.origin, f"{name}{len(nodes)}")

        def like(qparams: Quantization, value: Value) -> Quantization:
            return per_tensor(qparams.scale.item(), qparams.zero_point.item(), dtype, value.rank)

        def dequantized(integers: Value) -> Value:
            real = Value("float32", integers.shape)
            nodes.append(dequantize_node(integers, real, origin("dequantized")))
            return real

        def constant(value: Value, qparams: Quantization | None) -> Value:
            own = like(qparams or integer_ops.constant_range(value, self.scheme), value)
            data = own.quantize(value.data, dtype)
            return dequantized(Value(dtype, value.shape, data, quantization=own))

        for value in node.operands():
            if shared and not shared.is_same_as(ranges[value]):
                one = constant(Value.of(np.ones((), np.float32)), None)
                copy = Value("float32", value.shape)
                integers = Value(dtype, value.shape, quantization=like(shared, value))
                args = {"self": given[value], "other": one}
                nodes.append(Node("aten.mul.Tensor", args, (copy,), origin("requantize")))
                nodes.append(quantize_node(copy, integers, origin("requantized")))
                given[value] = dequantized(integers)
        constants = integer_ops.constants_of(node, view)
        given.update({value: constant(value, shared) for value in constants})
        if not (constants and isinstance(view, Binary) and integer_ops.is_arithmetic(view)):
            return node
        # The node may have a Python number where its view has a constant.
        defaults = {"alpha": 1} if view.function in ("add", "sub") else {}
        return dataclasses.replace(
            node,
            op=f"aten.{view.function}.Tensor",
            args={"self": view.left, "other": view.right, **defaults},
            defaults=frozenset(defaults),
        )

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
