"""Decides the dtype that each value is stored in, and the one that it is computed in.

Inputs, results, state and weights stay float16 or bfloat16, and arithmetic is done in float32:

    linear(x, w) -> silu -> linear        becomes
    cast(x) -> linear(., float32(w)) -> silu -> linear -> cast

A lookup, a slice or a cache update works on the stored values, so that only what it selects is
converted. `rounding.py` finds the roundings that the model relies on, which stay.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from offramp._compiler.exclusions import Excluded
from offramp._compiler.importer.calls import aten, bind, make_node
from offramp._compiler.importer.readers import view_of
from offramp._compiler.passes.rounding import (
    CAST,
    from_inputs,
    is_half,
    name_of,
    only_moves,
    rounding_nodes,
)
from offramp._ir.dtypes import FLOAT16_MAX
from offramp._ir.graph import Graph, Named, Node, Origin, map_leaves, replace_values
from offramp._ir.half import HALF_DTYPES, Widened
from offramp._ir.values import Value
from offramp._ir.views import movement

# What these compute depends on the dtype's bits, or they have no float32 kernel.
_NEED_THEIR_DTYPE = ("view", "nextafter", "frexp", "_weight_int4pack", "_scaled", "_dyn_quant")
_SELECTIONS = (
    *(movement.Gather, movement.GatherElements, movement.Index),
    *(movement.Slice, movement.Select),
)
_UPDATES = ("index_put", "index_copy", "slice_scatter", "select_scatter", "copy")
# PyTorch rounds the scalar operand of these to the tensor's dtype.
_ROUND_SCALARS = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "rsub", "remainder", "fmod")


def compute_in_float32(graph: Graph, excluded: Excluded, constants: dict[Value, Value]) -> None:
    """Rewrite the graph in place. Its inputs and outputs keep their dtypes.

    `constants` has the float32 form of each 16-bit constant, so that graphs can share those.
    """
    for node in graph.nodes:
        for body in node.bodies:
            compute_in_float32(body, excluded, constants)
    if any(is_half(value) for node in graph.nodes for value in (*node.values(), *node.results())):
        _Widener(graph, excluded, constants).run()


class _Widener:
    """Gives each 16-bit value a narrow form and a float32 form, and drops those that are unread."""

    def __init__(self, graph: Graph, excluded: Excluded, constants: dict[Value, Value]) -> None:
        self._graph, self._excluded, self._constants = graph, excluded, constants
        self._early = from_inputs(graph)
        self._rounding = rounding_nodes(graph, self._early)
        self._moves = set(filter(only_moves, graph.nodes))
        self._returned = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node in self._moves and not self._returned.isdisjoint(node.results()):
                self._returned.update(node.operands())
        self._nodes: list[Node] = []
        # The values whose narrow form needs no rounding: inputs, state, and copies of those.
        self._stored = set(graph.inputs)
        # The float32 forms. It also replaces the results of casts that are no longer needed.
        self._wide: dict[Value, Value] = {}
        self._casts: dict[tuple[Value, str], Value] = {}
        self._masks: dict[Value, Value] = {}

    def run(self) -> None:
        graph = self._graph
        for node in graph.nodes:
            if not any(map(is_half, (*node.values(), *node.results()))):
                self._nodes.append(self._narrowed(node))
            elif self._keeps_dtypes(node):
                self._add_narrow(node)
            elif node in self._moves:
                self._add_movement(node)
            else:
                self._add_wide(node)
        graph.outputs = list(map(self._narrow, graph.outputs))
        graph.nodes = self._nodes
        graph.remove_dead_nodes()

    def _keeps_dtypes(self, node: Node) -> bool:
        name = name_of(node)
        if node.ordered or node.bodies or self._excluded(node):
            return True
        if any(value.dtype == "complex32" for value in (*node.values(), *node.results())):
            return True
        is_special = name.startswith(_NEED_THEIR_DTYPE) and "attention" not in name
        return is_special or (bool(name) and node.args.get("out_dtype") is not None)

    def _add_movement(self, node: Node) -> None:
        sources = [value for value in node.values() if is_half(value)]
        if name_of(node) in _UPDATES:
            # State, or an input that the model writes to.
            if sources[0] in self._stored and node.results()[0] in self._returned:
                return self._add_narrow(node)
        elif isinstance(view_of(node), _SELECTIONS):
            if sources[0] in self._stored or sources[0].is_constant:
                return self._add_narrow(node)
        elif any(value in self._stored for value in sources):
            # Either may be the one that is read: the engine has the first, the caller the second.
            self._add_wide(node)
            return self._add_narrow(node)
        self._add_wide(node)

    def _add_narrow(self, node: Node) -> None:
        self._nodes.append(self._narrowed(node))
        self._stored.update(node.results())

    def _narrowed(self, node: Node) -> Node:
        forms = {value: self._narrow(value) for value in node.values()}
        return dataclasses.replace(node, args=replace_values(node.args, forms))

    def _add_wide(self, node: Node) -> None:
        rounds = node in self._rounding

        def widened(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self._float32(leaf, rounded=rounds)
            is_half_dtype = isinstance(leaf, Named) and leaf.name in HALF_DTYPES
            return Named("dtype", "float32") if is_half_dtype else leaf

        given = _with_eager_scalars(node) if rounds else node.args
        args = {name: map_leaves(widened, argument) for name, argument in given.items()}
        if self._adds_to_scores(node):
            args |= {n: self._mask(args[n]) for n in ("self", "other") if self._is_early(given[n])}
        outputs = tuple(
            Value("float32", value.shape) if value and is_half(value) else value
            for value in node.outputs
        )
        if node.op == CAST and args["self"].dtype == args["dtype"].name:
            outputs = (args["self"],)
        else:
            defaults = frozenset(name for name in node.defaults if given[name] is node.args[name])
            self._nodes.append(
                dataclasses.replace(node, args=args, outputs=outputs, defaults=defaults)
            )
        pairs = zip(node.outputs, outputs, strict=True)
        self._wide.update((old, new) for old, new in pairs if old and new and old is not new)

    def _narrow(self, value: Value) -> Value:
        """The value in its own dtype."""
        if value in self._stored or value not in self._wide:
            return value
        return self._cast(self._wide[value], value.dtype, value)

    def _float32(self, value: Value, rounded: bool) -> Value:
        if not is_half(value):
            return self._wide.get(value, value)
        if value.is_constant:
            return self._constants.setdefault(value, Widened(value))
        if value in self._wide and not rounded:
            return self._wide[value]
        return self._cast(self._narrow(value), "float32", value)

    def _cast(self, source: Value, dtype: str, original: Value) -> Value:
        if source.dtype == dtype:
            return source
        if (source, dtype) not in self._casts:
            producer = self._graph.producers.get(original)
            name = producer.origin.name if producer else f"input{len(self._casts)}"
            # It is in no module, so that `place=` does not ask an engine to run it.
            origin = Origin(f"{name}.{dtype}", CAST, "", producer.origin.source if producer else "")
            result = self._casts[source, dtype] = Value(dtype, source.shape)
            self._emit(aten._to_copy.default, result, origin, source, dtype=Named("dtype", dtype))
        return self._casts[source, dtype]

    def _emit(self, op: Any, out: Value, origin: Origin, /, *args: Any, **kwargs: Any) -> Value:
        node = make_node(op, bind(op, args, kwargs), [out], origin)
        assert isinstance(node, Node)
        self._nodes.append(node)
        return out

    def _is_early(self, item: Any) -> bool:
        if not isinstance(item, Value) or item.dtype != "float16":
            return False
        return item not in self._graph.producers or self._graph.producers[item] in self._early

    def _adds_to_scores(self, node: Node) -> bool:
        """Whether it is a float16 sum that goes straight into a softmax."""
        if name_of(node) != "add" or node.results()[0].dtype != "float16":
            return False
        user: Node | None = node
        while user and (user is node or user in self._moves or user.op == CAST):
            user = self._graph.only_user(user.results()[0])
        return user is not None and "softmax" in user.op

    def _mask(self, mask: Value) -> Value:
        """An additive mask with float32's lowest number in place of float16's.

        In its own dtype, the lowest number absorbs the score that is added to it. That decides the
        softmax of a row that is masked throughout.
        """
        lowest = torch.finfo(torch.float32).min
        if mask in self._masks:
            return self._masks[mask]
        if mask.is_constant:
            result = Value.of(np.where(mask.data == -FLOAT16_MAX, np.float32(lowest), mask.data))
        else:
            origin = Origin(f"mask{len(self._masks)}.float32", "aten.masked_fill.Scalar")
            masked, result = Value("bool", mask.shape), Value("float32", mask.shape)
            self._emit(aten.eq.Scalar, masked, origin, mask, -FLOAT16_MAX)
            self._emit(aten.masked_fill.Scalar, result, origin, mask, masked, lowest)
        self._masks[mask] = result
        return result


def _with_eager_scalars(node: Node) -> dict[str, Any]:
    """The node's arguments, with the numbers that depend on the dtype as eager mode has them."""
    args, name = dict(node.args), name_of(node)
    tensor = args.get("self")
    if not isinstance(tensor, Value) or not is_half(tensor):
        return args
    dtype = getattr(torch, tensor.dtype)
    if name == "nan_to_num":
        largest = torch.finfo(dtype).max
        limits = {"posinf": largest, "neginf": -largest}
        args |= {key: limit for key, limit in limits.items() if args[key] is None}
    elif name in _ROUND_SCALARS and isinstance(args["other"], int | float):
        args["other"] = torch.tensor(float(args["other"])).to(dtype).item()
    return args
