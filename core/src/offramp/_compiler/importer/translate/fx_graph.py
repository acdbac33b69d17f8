"""Translates the nodes of an fx graph without mutation into ours."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from offramp._backends.torch.interpreter import PYTHON_OPS, STRIDED_OPS, WRAPPERS, flatten, run_node
from offramp._backends.torch.operators import find_op
from offramp._compiler.importer.calls import CHECKS, aten, bind, is_random, literal, value_of
from offramp._compiler.importer.fx_nodes import (
    attribute_of,
)
from offramp._compiler.importer.mutation import out_of_place
from offramp._compiler.importer.origins import origin_of
from offramp._compiler.importer.symbols import SYMBOLIC, NotInteger, depends_on_data, from_sympy
from offramp._compiler.importer.translate.attention import with_shared_sizes
from offramp._compiler.importer.translate.control import Flow, flow_of, wrapped_call
from offramp._compiler.importer.translate.emitter import Emitter, nested_like
from offramp._compiler.importer.translate.experts import GROUPED_MATMULS, GroupedMatmuls
from offramp._compiler.importer.translate.numbers import compute_numbers_as_tensors
from offramp._compiler.importer.translate.strides import dim_orders, import_strided
from offramp._compiler.importer.weights import constant_of
from offramp._errors import OfframpError
from offramp._ir.dims import Dim, Sym, apply
from offramp._ir.graph import Graph, Node, Origin, leaves, map_leaves
from offramp._ir.values import Value
from offramp._torch_internals import HigherOrderOperator, OpOverload, schema_of

_SHAPE_READERS = (
    *(aten.sym_size.int, aten.sym_numel.default),
    *(aten.sym_stride.int, aten.sym_storage_offset.default),
)
_ITEM_READERS = (aten.item.default, aten._local_scalar_dense.default)


class Importer:
    """Builds one graph. `guards` collects the conditions on sizes that it asserts.

    A body has no guards of its own, since a call may never reach it.
    """

    def __init__(self, inputs: Sequence[Value], is_body: bool = False) -> None:
        self.guards: list[Dim] = []
        # All slices, dead ones included: the model may have used the length of one.
        self.slices: list[Node] = []
        self._is_body = is_body
        self._emitter = Emitter()
        self._emitter.graph.inputs = list(inputs)
        self._grouped = GroupedMatmuls(self._emitter)
        # The bools that tensors' sizes decide, each as a size of 0 or 1.
        self._conditions: dict[Value, Dim] = {}

    def finish(self, outputs: Sequence[Any]) -> Graph:
        graph = self._emitter.graph
        graph.outputs = [self._emitter.value(output, Origin("output")) for output in outputs]
        self.slices = [
            dataclasses.replace(node) for node in graph.nodes if node.op == "aten.slice.Tensor"
        ]
        graph.remove_dead_nodes()
        compute_numbers_as_tensors(graph)
        for node in graph.nodes:
            if not node.op.startswith(("python.", "control.", "higher_order.")):
                _require_allowed(node)
        return graph

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], prefix: str = "") -> list[Any]:
        """Add the module's nodes. Returns its outputs: values, sizes and literals."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = attribute_of(node, module)
                known[node] = constant_of(found) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                origin = origin_of(node, prefix)
                try:
                    known[node] = self._call(node, known, origin)
                except OfframpError as error:
                    where = origin.source or node.name
                    raise OfframpError(f"{node.target} ({where}): {error}") from error
        return list(leaves(_convert(module.graph.output_node().args, known)))

    def _call(self, node: fx.Node, known: Mapping[fx.Node, Any], origin: Origin) -> Any:
        op, example = node.target, node.meta.get("val")
        if isinstance(op, HigherOrderOperator):
            return self._higher_order(op.name(), node, known, origin)
        args, kwargs = _arguments(node, known)
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, (*SYMBOLIC, int, float)):
            size = self._size(op, args, example, origin)
            if size is not None:
                return size
        if not isinstance(op, OpOverload):
            return self._python(getattr(op, "__name__", ""), args, example, origin)
        if op in _ITEM_READERS and args[0].is_constant:
            return run_node(Node(str(op), {"self": args[0]}, (), origin), {}, {})[0]
        if schema_of(op).name in CHECKS or (
            op is aten._assert_scalar.default and self._holds(args[0])
        ):
            return None
        if str(op) in STRIDED_OPS:
            return import_strided(node, bind(op, args, kwargs), known, self._emitter, origin)
        if schema_of(op).is_mutable:
            op = out_of_place(op) or op
        bound = bind(op, args, kwargs)
        if op is aten.scaled_dot_product_attention.default:
            require = functools.partial(self._require, origin)
            bound = with_shared_sizes(bound, self._emitter, origin, require)
        elif str(op) in GROUPED_MATMULS and (product := self._grouped.add(bound, origin)):
            return product
        elif str(op).startswith("aten.squeeze"):
            self._require_no_squeeze(bound, origin)
        result = self._emitter.call(op, bound, example, origin)
        if op.namespace == "aten" and is_random(op, bound):
            self._emitter.graph.nodes[-1].args.update(dim_orders(node))
        return result

    def _require(self, origin: Origin, condition: Dim, problem: str) -> None:
        """Check a condition on sizes before the call if that is possible, and else during it."""
        if not (self._is_body or depends_on_data([condition])):
            self.guards.append(condition)
        elif self._emitter.keep_sizes([condition], origin):
            args = {
                "self": self._emitter.value(condition, origin, "py_bool"),
                "assert_msg": problem,
            }
            self._emitter.add(Node("aten._assert_scalar.default", args, (), origin, ordered=True))

    def _require_no_squeeze(self, args: Mapping[str, Any], origin: Origin) -> None:
        """Export assumes that a squeeze keeps an axis whose size depends on data."""
        x = args["self"]
        for axis in leaves(args.get("dim", tuple(range(x.rank)))) if x.rank else ():
            if depends_on_data([x.shape[axis]]):
                problem = (
                    f"squeeze would drop axis {axis}, as the data gives it size 1; name another"
                )
                self._require(origin, 1 - apply("==", x.shape[axis], 1), problem)

    def _size(self, op: Any, args: Any, example: Any, origin: Origin) -> Any:
        """The result of arithmetic on tensors' sizes, which needs no node; else None."""
        computed = [a for a in leaves(args) if isinstance(a, Value) and a not in self._conditions]
        if (computed and op not in _SHAPE_READERS) or isinstance(example, torch.SymFloat):
            return None
        if not isinstance(example, SYMBOLIC):
            return example
        try:
            size = from_sympy(example.node.expr)
        except NotInteger:
            return None
        if not self._emitter.keep_sizes([size], origin):
            return None
        if isinstance(example, torch.SymInt):
            return size
        condition = self._emitter.value(size, origin, "py_bool")
        self._conditions[condition] = size
        return condition

    def _python(self, name: str, args: Any, example: Any, origin: Origin) -> Any:
        if name not in PYTHON_OPS or isinstance(example, torch.Tensor):
            raise OfframpError("a program cannot call this Python function; make it a custom op")
        numbered = {f"a{position}": argument for position, argument in enumerate(args)}
        node = Node(f"python.{name}", numbered, (value_of(example),), origin)
        if any(isinstance(leaf, Value | Sym) for leaf in leaves(args)):
            return self._emitter.add(node)[0]
        return run_node(node, {}, {})[0]

    def _holds(self, condition: Any) -> bool:
        """Whether an assertion is true, or can be checked before the call from the sizes."""
        size = self._conditions.get(condition)
        if size is not None and not (self._is_body or depends_on_data([size])):
            self.guards.append(size)
            return True
        return condition is True or size == 1

    def _higher_order(
        self, name: str, node: fx.Node, known: Mapping[fx.Node, Any], origin: Origin
    ) -> Any:
        if wrapped := wrapped_call(name, node.args):
            module, operands = _convert(wrapped, known)
            return tuple(self.run(module, operands, f"{origin.name}."))
        args, kwargs = _arguments(node, known)
        example: Any = node.meta.get("val")
        if name == "with_effects":
            # The token that it takes and gives only fixes the order, as `Node.ordered` does.
            op = node.args[1]
            return None, *self._emitter.call(op, bind(op, args[2:], kwargs), example[1:], origin)
        outputs = tuple(value_of(item) for item in flatten(example))
        if f"higher_order.{name}" in WRAPPERS:
            arguments = {"_op": args[0], **kwargs}
            added = Node(f"higher_order.{name}", arguments, outputs, origin, ordered=True)
        else:
            added = self._control(flow_of(name, args), outputs, origin)
        return nested_like(example, self._emitter.add(added))

    def _control(self, flow: Flow, outputs: tuple[Value | None, ...], origin: Origin) -> Node:
        bodies = tuple(
            _body(module, flow, f"{origin.name}.{position}.")
            for position, module in enumerate(flow.bodies)
        )
        operands = [self._emitter.value(item, origin) for item in flow.predicate + flow.changing]
        operands += filter(_is_computed, flow.fixed)
        return Node(
            f"control.{flow.kind}",
            {"operands": tuple(operands), "count": flow.count, "carried": flow.carried},
            outputs,
            origin,
            ordered=any(node.ordered for body in bodies for node in body.nodes),
            bodies=bodies,
        )


def _body(module: fx.GraphModule, flow: Flow, prefix: str) -> Graph:
    """A branch or a loop's body. Constants among its fixed operands become its own."""
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs: list[Any] = [value_of(node.meta["val"]) for node in placeholders[: len(flow.changing)]]
    inputs += [Value(item.dtype, item.shape) if _is_computed(item) else item for item in flow.fixed]
    importer = Importer(list(filter(_is_computed, inputs)), is_body=True)
    return importer.finish(importer.run(module, inputs, prefix))


def _is_computed(item: Any) -> bool:
    return isinstance(item, Value) and not item.is_constant


def _convert(argument: Any, known: Mapping[fx.Node, Any]) -> Any:
    return map_leaves(lambda a: known[a] if isinstance(a, fx.Node) else literal(a), argument)


def _arguments(node: fx.Node, known: Mapping[fx.Node, Any]) -> tuple[Any, dict[str, Any]]:
    kwargs = {name: _convert(argument, known) for name, argument in node.kwargs.items()}
    return _convert(node.args, known), kwargs


def _require_allowed(node: Node) -> None:
    try:
        find_op(node.op)
    except OfframpError as error:
        raise OfframpError(f"{error} ({node.origin.source or node.origin.name})") from None
