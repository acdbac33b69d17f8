"""Puts layers that read a dequantized weight into the form in which backends are offered them.

That is a float32 linear layer, convolution or embedding directly on the dequantize node's result.
A half-precision model has casts in between, and a decomposed one has a transpose.
"""

import dataclasses
from typing import Any

import numpy as np

from offramp._compiler.importer.calls import aten, bind, make_node
from offramp._ir.graph import Graph, Named, Node, Origin
from offramp._ir.quantized_nodes import DEQUANTIZE, DYNAMIC
from offramp._ir.values import Array, Value

CAST = "aten._to_copy.default"
FLOATS = ("float32", "float16", "bfloat16")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "convolution", "embedding")


def numbers(constant: Value) -> Array:
    """A constant's elements, with bfloat16 as float32 in place of its bits."""
    if constant.dtype == "bfloat16":
        return np.asarray(constant.data.astype(np.uint32) << 16).view(np.float32)
    return constant.data


def uncast(value: Value, graph: Graph) -> Value:
    """The value before any casts from one float type to another."""
    while (node := graph.producers.get(value)) and node.op == CAST:
        if value.dtype not in FLOATS or node.args["self"].dtype not in FLOATS:
            break
        value = node.args["self"]
    return value


class Replacement:
    """The nodes that replace one node."""

    def __init__(self, origin: Origin) -> None:
        self.nodes: list[Node] = []
        self._origin = origin

    def origin(self) -> Origin:
        """For a new node that is not the replaced op itself."""
        name = f"{self._origin.name}.{len(self.nodes)}"
        return dataclasses.replace(self._origin, name=name, op="")

    def call(self, op: Any, result: Value, *args: Any, **kwargs: Any) -> Value:
        node = make_node(op, bind(op, args, kwargs), [result], self.origin())
        assert isinstance(node, Node)
        self.nodes.append(node)
        return result

    def widened(self, value: Value) -> Value:
        """The value as float32."""
        if value.dtype == "float32":
            return value
        if value.is_constant:
            return Value("float32", value.shape, lambda: numbers(value).astype(np.float32))
        return self._cast(value, Value("float32", value.shape))

    def finish(self, node: Node, result: Value) -> list[Node]:
        """Add a float32 node, whose output becomes `result`, through a cast if that is narrower."""
        wide = result if result.dtype == "float32" else Value("float32", result.shape)
        self.nodes.append(dataclasses.replace(node, outputs=(wide,)))
        if wide is not result:
            self._cast(wide, result)
        return self.nodes

    def _cast(self, value: Value, result: Value) -> Value:
        return self.call(aten._to_copy.default, result, value, dtype=Named("dtype", result.dtype))


def linear_node(x: Value, weight: Value, bias: Value | None, origin: Origin) -> Node:
    result = Value("float32", (*x.shape[:-1], weight.shape[0]))
    args = {"input": x, "weight": weight, "bias": bias}
    return Node("aten.linear.default", args, (result,), origin)


def _rounded(value: Value, graph: Graph) -> Value | None:
    """The result of the dequantize or dynamic-quantize node that `value` is, or is a cast of."""
    source = graph.producers.get(uncast(value, graph))
    return source.results()[0] if source and source.op in (DEQUANTIZE, DYNAMIC) else None


def _weight(value: Value, graph: Graph) -> Value | None:
    real = _rounded(value, graph)
    return real if real and graph.producers[real].args["input"].is_constant else None


def _as_linear(node: Node, graph: Graph) -> Node | None:
    """`x @ weight.t()` on a dequantized weight, with a bias if the op is `addmm`."""
    args, bias = node.args, None
    if node.op == "aten.addmm.default":
        x, right, bias = args["mat1"], args["mat2"], args["self"]
        if (args["alpha"], args["beta"]) != (1, 1) or bias.shape != right.shape[1:]:
            return None
    elif node.op in ("aten.mm.default", "aten.matmul.default"):
        x, right = args.values()
    else:
        return None
    transpose = graph.producers.get(uncast(right, graph))
    if not transpose or right.rank != 2:
        return None
    is_permute = transpose.op == "aten.permute.default" and tuple(transpose.args["dims"]) == (1, 0)
    if transpose.op != "aten.t.default" and not is_permute:
        return None
    weight = _weight(transpose.args["self"], graph)
    return linear_node(x, weight, bias, node.origin) if weight else None


def attach_to_weight(graph: Graph, node: Node) -> list[Node] | None:
    """A rule for `Graph.rewrite`."""
    layer = _as_linear(node, graph) or node
    namespace, name, *_ = layer.op.split(".")
    if namespace != "aten" or name not in _LAYERS:
        return None
    weight, (result,) = _weight(layer.args["weight"], graph), node.results()
    if weight is None or result.dtype not in FLOATS:
        return None
    new = Replacement(node.origin)
    args = {
        name: _rounded(item, graph) or new.widened(item)
        for name, item in layer.args.items()
        if isinstance(item, Value) and item.dtype in FLOATS
    }
    if layer is node and all(node.args[name] is item for name, item in args.items()):
        return None
    return new.finish(dataclasses.replace(layer, args=layer.args | args), result)
