"""Finds `dequantize -> op -> [clamp] -> quantize`, and offers it as one op on integers."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Match
from offramp._ir.graph import Graph, Node, map_leaves, replace_values
from offramp._ir.quantized_nodes import (
    DEQUANTIZE,
    DYNAMIC,
    QUANTIZE,
)
from offramp._ir.values import Value
from offramp._ir.views.layers import Conv, Linear


class QuantizedGroups:
    """The quantized groups of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._sources = {n.results()[0]: n for n in graph.nodes if n.op in (DEQUANTIZE, DYNAMIC)}
        self._users = graph.users if self._sources else {}

    def matches(self, node: Node, replaced: Mapping[Value, Value]) -> Iterator[Match]:
        """The node as a group: with its rounding if it has one, and then with a float result.

        Each is a node whose `members` compute it, and the view to give to a visitor.
        """
        sources = [self._sources[v] for v in dict.fromkeys(node.values()) if v in self._sources]
        # Visitors get a bias as floats, and round it to the scale that their engine needs.
        sources = [source for source in sources if source.args["input"].dtype != "int32"]
        if not sources or node.op.startswith("quant.") or len(node.results()) != 1:
            return
        # Readers see floats, as in any other node. Each stands for the integers that it carries.
        stand_ins = {source.results()[0]: _stand_in(source, replaced) for source in sources}
        actual = {stand_ins[s.results()[0]]: _operand(s, replaced) for s in sources}
        args = replace_values(
            node.args, {v: stand_ins.get(v) or replaced.get(v, v) for v in node.values()}
        )
        view = view_of(dataclasses.replace(node, args=args))
        if view is None:
            return

        def as_stored(leaf: Any) -> Any:
            if not isinstance(leaf, Value) or (leaf in actual or leaf.quantization is None):
                return actual.get(leaf, leaf) if isinstance(leaf, Value) else leaf
            # A reader has transposed a weight.
            return Value(
                leaf.data.dtype.name, leaf.shape, lambda: leaf.data, quantization=leaf.quantization
            )

        fields = {name: map_leaves(as_stored, item) for name, item in view._fields().items()}
        rounds_input = any(source.op == DYNAMIC for source in sources)
        if rounds_input:
            if not isinstance(view, Conv | Linear) or fields["weight"].quantization is None:
                return
            fields["quantize_input"] = True
        members = [
            dataclasses.replace(
                member,
                args=replace_values(
                    member.args,
                    {
                        v: replaced[v]
                        for v in member.values()
                        if v in replaced and v not in stand_ins
                    },
                ),
            )
            for member in (*sources, node)
        ]
        if isinstance(view, Conv) and rounds_input:
            for member in members:
                if member.op == DYNAMIC:
                    member.args["axes"] = view.input.rank - 1

        def group(result: Value, *more: Node) -> Match:
            offered = view._replace(**{**fields, "output": result})
            operands = {"operands": tuple(offered._operands())}
            absorbed = node.absorbed + tuple(
                origin for member in more for origin in member.absorbed
            )
            fused = Node(
                node.op,
                operands,
                (result,),
                node.origin,
                absorbed=absorbed,
                members=(*members, *more),
            )
            return Match(fused, offered)

        if "output" not in fields:
            return
        rounding, *others = self._users[node.results()[0]]
        integer = not rounds_input and all(
            v.quantization for v in view._operands() if not v.is_constant
        )
        if rounding is not None and rounding.op == QUANTIZE and not others and integer:
            yield group(rounding.results()[0], rounding)
        if any(v.is_constant and v.quantization for v in view._operands()):
            yield group(node.results()[0])

    def is_quantized(self, node: Node) -> bool:
        """Whether the plan should say so if the node runs in float."""
        sources = [self._sources[v] for v in node.values() if v in self._sources]
        if any(source.op == DYNAMIC or source.args["input"].is_constant for source in sources):
            return True
        users = [user for value in node.results() for user in self._users.get(value, ())]
        return bool(sources) and all(user is not None and user.op == QUANTIZE for user in users)


def _operand(source: Node, replaced: Mapping[Value, Value]) -> Value:
    operand: Value = source.args["input"]
    return replaced.get(operand, operand)


def _stand_in(source: Node, replaced: Mapping[Value, Value]) -> Value:
    operand = _operand(source, replaced)
    data = (lambda: operand.data) if operand.is_constant else None
    return Value("float32", operand.shape, data, quantization=operand.quantization)


def float_substitute(node: Node) -> Value | None:
    """The float replacement for a dynamic-quantize or weight-dequantize node."""
    x: Value | None = node.args.get("input")
    if node.op == DYNAMIC:
        return x
    if node.op == DEQUANTIZE and x is not None and x.is_constant and (how := x.quantization):
        return Value("float32", x.shape, lambda: how.dequantize(x.data))
    return None
