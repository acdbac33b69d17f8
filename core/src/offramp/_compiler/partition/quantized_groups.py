"""Finds `dequantize -> op -> [clamp] -> quantize`, and offers it as one op on integers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Match
from offramp._ir.graph import Graph, Node, map_leaves, replace_values
from offramp._ir.quantized_nodes import DEQUANTIZE, DYNAMIC, QUANTIZE
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.layers import Conv, Linear


class QuantizedGroups:
    """The quantized groups of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._sources = {n.results()[0]: n for n in graph.nodes if n.op in (DEQUANTIZE, DYNAMIC)}
        self._graph = graph

    def matches(
        self, node: Node, substitutes: Mapping[Value, Value], ends_pattern: bool = False
    ) -> Iterator[Match]:
        """The node on integer operands: with its quantize node, and then with a float result.

        Only a node with quantized weights may have a float result, unless it `ends_pattern`.
        """
        sources = [self._sources[v] for v in dict.fromkeys(node.values()) if v in self._sources]
        # Visitors get a bias as floats, and quantize it at the scale that their engine needs.
        sources = [source for source in sources if source.args["input"].dtype != "int32"]
        if not sources or node.op.startswith("quant.") or len(node.results()) != 1:
            return
        view = _integer_view(node, sources, substitutes)
        if view is None:
            return
        internal = {source.results()[0] for source in sources}
        members = []
        for member in (*sources, node):
            current = {v: substitutes.get(v, v) for v in member.values() if v not in internal}
            args = replace_values(member.args, current)
            if member.op == DYNAMIC and isinstance(view, Conv):
                args["axes"] = view.input.rank - 1
            members.append(dataclasses.replace(member, args=args))

        (result,) = node.results()
        user, operands = self._graph.only_user(result), view._operands()
        is_dynamic = any(source.op == DYNAMIC for source in sources)
        all_integer = not is_dynamic and all(v.quantization for v in operands if not v.is_constant)
        if user and user.op == QUANTIZE and all_integer:
            yield _match(node, [*members, user], view._replace(output=user.results()[0]))
        if ends_pattern or any(value.is_constant and value.quantization for value in operands):
            yield _match(node, members, view)

    def is_quantized(self, node: Node) -> bool:
        """Whether the plan should say so if the node runs in float."""
        sources = [self._sources[v] for v in node.values() if v in self._sources]
        if any(source.op == DYNAMIC or source.args["input"].is_constant for source in sources):
            return True
        users = (user for value in node.results() for user in self._graph.users[value])
        return bool(sources) and all(user is not None and user.op == QUANTIZE for user in users)


def _match(node: Node, members: Sequence[Node], view: View) -> Match:
    fused = Node(
        node.op,
        {"operands": tuple(view._operands())},
        members[-1].outputs,
        node.origin,
        absorbed=tuple(o for member in members if member.op != DEQUANTIZE for o in member.absorbed),
        members=tuple(members),
    )
    return Match(fused, view)


def _integer_view(
    node: Node, sources: Sequence[Node], substitutes: Mapping[Value, Value]
) -> View | None:
    """The node's view, with the operands of its dequantize nodes in place of their results."""
    replacements = {value: substitutes.get(value, value) for value in node.values()}
    # Readers expect floats, so each operand is read as a float value that keeps its qparams.
    stored: dict[Value, Value] = {}
    for source in sources:
        operand = substitutes.get(source.args["input"], source.args["input"])
        placeholder = replacements[source.results()[0]] = _relabelled(operand, "float32")
        stored[placeholder] = operand
    view = view_of(dataclasses.replace(node, args=replace_values(node.args, replacements)))
    if view is None or "output" not in view._fields():
        return None

    def as_stored(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        is_transposed_weight = leaf not in stored and leaf.quantization and leaf.is_constant
        return (
            _relabelled(leaf, leaf.data.dtype.name)
            if is_transposed_weight
            else stored.get(leaf, leaf)
        )

    fields = {name: map_leaves(as_stored, item) for name, item in view._fields().items()}
    if any(source.op == DYNAMIC for source in sources):
        if not isinstance(view, Conv | Linear) or fields["weight"].quantization is None:
            return None
        fields["quantize_input"] = True
    return view._replace(**fields)


def _relabelled(value: Value, dtype: str) -> Value:
    data = (lambda: value.data) if value.is_constant else None
    return Value(dtype, value.shape, data, quantization=value.quantization)


def float_substitute(node: Node) -> Value | None:
    """The float replacement for a dynamic-quantize or weight-dequantize node."""
    x: Value | None = node.args.get("input")
    if node.op == DYNAMIC:
        return x
    if node.op == DEQUANTIZE and x is not None and x.is_constant and (qparams := x.quantization):
        return Value("float32", x.shape, lambda: qparams.dequantize(x.data))
    return None
