"""Finds `dequantize -> op -> [clamp] -> quantize`, and offers it as one op on integers."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offramp._frontend.readers import view_of
from offramp._ir.graph import Graph, Node, map_leaves, replace_values
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Clamp
from offramp._ir.views.layers import Conv, Linear
from offramp._quantize.nodes import DEQUANTIZE, DYNAMIC, QUANTIZE, quantize_node, users_in, within

# How a refusal begins when the node stayed on the backend, but without its integer kernel.
IN_FLOAT = "ran in float: "


def fold_clamps(graph: Graph) -> None:
    """Rounding is monotonic, so a clamp before it is a narrower range of integers after it."""
    users = users_in(graph)
    producers = {value: node for node in graph.nodes for value in node.results()}
    folded: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.op != QUANTIZE or users[node.args["input"]] != [node]:
            continue
        before, integers = producers.get(node.args["input"]), node.results()[0]
        clamp, how = before and view_of(before), integers.quantization
        if before and isinstance(clamp, Clamp) and how and how.is_per_tensor:
            ends = [
                -np.inf if clamp.minimum is None else clamp.minimum,
                np.inf if clamp.maximum is None else clamp.maximum,
            ]
            low, high = (
                how.quantize(np.full(how.scale.shape, end, np.float32), integers.dtype).item()
                for end in ends
            )
            integers.quantization = within(how, integers.dtype, low, high)
            folded[node] = dataclasses.replace(
                quantize_node(clamp.input, integers, node.origin), absorbed=(before.origin,)
            )
            folded[before] = None
    graph.nodes = [kept for node in graph.nodes if (kept := folded.get(node, node))]


class Groups:
    """The quantized groups of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._sources = {n.results()[0]: n for n in graph.nodes if n.op in (DEQUANTIZE, DYNAMIC)}
        self._users = users_in(graph) if self._sources else {}

    def offers(self, node: Node, replaced: Mapping[Value, Value]) -> Iterator[tuple[Node, View]]:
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

        def group(result: Value, *more: Node) -> tuple[Node, View]:
            offered = view._replace(**{**fields, "output": result})
            operands = {"operands": tuple(offered._operands())}
            absorbed = node.absorbed + tuple(
                origin for member in more for origin in member.absorbed
            )
            return Node(
                node.op,
                operands,
                (result,),
                node.origin,
                absorbed=absorbed,
                members=(*members, *more),
            ), offered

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

    def is_meant_to_be_integer(self, node: Node) -> bool:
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


def in_float(node: Node) -> Value | None:
    """What stands for the result of a node that only a group has any use for."""
    x: Value | None = node.args.get("input")
    if node.op == DYNAMIC:
        return x
    if node.op == DEQUANTIZE and x is not None and x.is_constant and (how := x.quantization):
        return Value("float32", x.shape, lambda: how.dequantize(x.data))
    return None
