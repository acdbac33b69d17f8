"""Translates the nodes of an fx graph without mutation into ours."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from offramp._errors import OfframpError
from offramp._frontend.assembler import Assembler
from offramp._frontend.calls import CHECKS, aten, bind, literal, make_node, value_of
from offramp._frontend.mutation import out_of_place
from offramp._frontend.origins import origin_of
from offramp._frontend.symbols import SYMBOLIC, NotInteger, depends_on_data, dim_of, from_sympy
from offramp._ir.dims import Dim, Sym
from offramp._ir.graph import Graph, Node, Origin, drop_dead_nodes, leaves, map_leaves
from offramp._ir.values import Value
from offramp._runtime.interpreter import PYTHON_OPS, STRIDED_OPS, WRAPPERS, find_op, flatten
from offramp._runtime.tensors import dtype_name, to_array

_SIZE_READERS = (aten.sym_size.int, aten.sym_numel.default)
_STRIDE_READERS = (aten.sym_stride.int, aten.sym_storage_offset.default)
# Wrappers that change nothing in inference, and the position of the graph that they wrap.
_INLINED = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4, "hints_wrapper": 0}


def constant_of(tensor: torch.Tensor) -> Value:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_sparse:
        raise OfframpError(
            "the model has a weight that is not a plain dense tensor with data "
            f"({type(tensor).__name__}, {tensor.layout}, on {tensor.device}); load real weights"
        )
    return Value(dtype_name(tensor.dtype), tuple(tensor.shape), to_array(tensor))


class Importer:
    """Builds one graph. `guards` collects the conditions on sizes that the model asserts."""

    def __init__(self, guards: list[Dim]) -> None:
        self.graph = Graph()
        self.guards = guards
        self._assembler = Assembler()
        self._conditions: dict[Value, Dim] = {}

    def finish(self, outputs: Sequence[Any]) -> Graph:
        self.graph.outputs = [self.value(output, Origin("output")) for output in outputs]
        drop_dead_nodes(self.graph)
        return self.graph

    def value(self, item: Any, origin: Origin, dtype: str | None = None) -> Value:
        """A value for what may be a number or a dynamic size."""
        if isinstance(item, Value):
            return item
        kind = dtype or ("py_int" if isinstance(item, Sym) else f"py_{type(item).__name__}")
        result = Value(kind, ())
        self.graph.nodes.append(Node("python.value", {"value": item}, (result,), origin))
        return result

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], prefix: str = "") -> list[Any]:
        """Add the module's nodes. Returns its outputs: values, sizes and literals."""
        known: dict[fx.Node, Any] = {}
        given = iter(inputs)

        def convert(argument: Any) -> Any:
            return map_leaves(
                lambda a: known[a] if isinstance(a, fx.Node) else literal(a), argument
            )

        for node in module.graph.nodes:
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                known[node] = constant_of(found) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                origin = origin_of(node, prefix)
                try:
                    args = convert(node.args)
                    kwargs = {name: convert(argument) for name, argument in node.kwargs.items()}
                    if str(node.target) in STRIDED_OPS:
                        known[node] = self._strided(
                            node, bind(node.target, args, kwargs), known, origin
                        )
                    else:
                        known[node] = self._call(node, args, kwargs, origin)
                except OfframpError as error:
                    raise OfframpError(
                        f"{node.target} ({origin.source or node.name}): {error}"
                    ) from error
        return list(leaves(convert(module.graph.output_node().args)))

    def _call(self, node: fx.Node, args: Any, kwargs: dict[str, Any], origin: Origin) -> Any:
        op, example = node.target, node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._higher_order(op.name(), args, kwargs, example, origin)
        if isinstance(example, (*SYMBOLIC, int, float)):
            size = self._size(op, args, example, origin)
            if size is not None:
                return size
        if not isinstance(op, torch._ops.OpOverload):
            name = getattr(op, "__name__", "")
            if name not in PYTHON_OPS or isinstance(example, torch.Tensor):
                raise OfframpError(
                    "a program cannot call this Python function; register it as a custom op"
                )
            numbered = {f"a{position}": argument for position, argument in enumerate(args)}
            return self._add(Node(f"python.{name}", numbered, (value_of(example, {}),), origin))[0]
        if op._schema.name in CHECKS or (
            op is aten._assert_scalar.default and self._guard(args[0])
        ):
            return None
        find_op(str(op))
        if op._schema.is_mutable:
            op = out_of_place(op) or op
        return self._aten(op, bind(op, args, kwargs), example, origin)

    def _aten(self, op: Any, args: dict[str, Any], example: Any, origin: Origin) -> Any:
        outputs = [value_of(item, {}) for item in flatten(example)]
        made = make_node(op, args, outputs, origin)
        return made if isinstance(made, Value) else _nested(example, self._add(made))

    def _add(self, node: Node) -> tuple[Value | None, ...]:
        added = self._assembler.add(node)
        if added is node:
            self.graph.nodes.append(node)
        return added.outputs if isinstance(added, Node) else added

    def _size(self, op: Any, args: Any, example: Any, origin: Origin) -> Any:
        """The result of arithmetic on the inputs' sizes, which needs no node; else None."""
        computed = [a for a in leaves(args) if isinstance(a, Value) and a not in self._conditions]
        if computed and op not in (*_SIZE_READERS, *_STRIDE_READERS):
            return None
        if not isinstance(example, SYMBOLIC):
            return example
        try:
            size = from_sympy(example.node.expr, {})
        except NotInteger:
            return None
        if depends_on_data([size]) or isinstance(example, torch.SymFloat):
            return None
        if isinstance(example, torch.SymInt):
            return size
        condition = self.value(size, origin, "py_bool")
        self._conditions[condition] = size
        return condition

    def _guard(self, condition: Any) -> bool:
        """Check a condition on sizes before the call, if it is one."""
        if condition in self._conditions:
            self.guards.append(self._conditions[condition])
        return condition is True or condition in self._conditions

    def _strided(
        self, node: fx.Node, args: dict[str, Any], known: dict[fx.Node, Any], origin: Origin
    ) -> Any:
        """`as_strided` reads memory, so give it the tensor that owns it, in the order it lies in."""
        source = owner = node.all_input_nodes[0]
        scatters = node.target is aten.as_strided_scatter.default
        while not scatters and (parent := _viewed(owner)) is not None:
            owner = parent
        base = owner.meta["val"]
        order = tuple(base.dim_order())
        if not base.permute(order).is_contiguous() or base.dtype != source.meta["val"].dtype:
            raise OfframpError("it addresses a tensor with gaps; call .contiguous() on that first")
        start = args["storage_offset"]
        start = dim_of(source.meta["val"].storage_offset(), {}) if start is None else start
        start -= dim_of(base.storage_offset(), {})
        laid_out = base.permute(order)
        args["self"] = self._aten(
            aten.permute.default, {"self": known[owner], "dims": order}, laid_out, origin
        )
        args["storage_offset"] = start
        if not scatters:
            return self._aten(node.target, args, node.meta["val"], origin)
        written = self._aten(node.target, args, laid_out, origin)
        back = tuple(order.index(axis) for axis in range(len(order)))
        return self._aten(aten.permute.default, {"self": written, "dims": back}, base, origin)

    def _higher_order(
        self, name: str, args: Any, kwargs: dict[str, Any], example: Any, origin: Origin
    ) -> Any:
        if name in _INLINED:
            module, *operands = args[_INLINED[name] :]
            return tuple(self.run(module, list(leaves(tuple(operands))), f"{origin.name}."))
        outputs = tuple(value_of(item, {}) for item in flatten(example))
        if f"higher_order.{name}" in WRAPPERS:
            call = Node(
                f"higher_order.{name}", {"_op": args[0], **kwargs}, outputs, origin, ordered=True
            )
            return _nested(example, self._add(call))
        carried = count = 0
        if name == "cond":
            modules, changing, fixed, before = args[1:3], (), args[3], args[:1]
        elif name == "while_loop":
            modules, changing, fixed, before = args[:2], args[2], args[3], ()
        elif name == "map_impl":
            name, modules, changing, fixed, before = "map", args[:1], args[1], args[2], ()
            count = len(changing)
        elif name == "scan":
            name, modules, changing, fixed, before = "map", args[:1], args[1] + args[2], args[3], ()
            carried, count = len(args[1]), len(args[2])
        else:
            raise OfframpError(
                "of the control flow operators, programs have cond, while_loop, map and scan"
            )
        bodies = tuple(
            self._body(module, len(changing), fixed, f"{origin.name}.{position}.")
            for position, module in enumerate(modules)
        )
        operands = [self.value(item, origin) for item in (*before, *changing)]
        operands += [item for item in fixed if _is_computed(item)]
        control = Node(
            f"control.{name}",
            {"operands": tuple(operands), "count": count, "carried": carried},
            outputs,
            origin,
            ordered=any(node.ordered for body in bodies for node in body.nodes),
            bodies=bodies,
        )
        return _nested(example, self._add(control))

    def _body(self, module: fx.GraphModule, changing: int, fixed: Any, prefix: str) -> Graph:
        """A branch or a loop's body. Constants among its `fixed` operands become its own."""
        inner = Importer(self.guards)
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        inputs = [value_of(example, {}) for example in examples[:changing]]
        inputs += [Value(item.dtype, item.shape) if _is_computed(item) else item for item in fixed]
        inner.graph.inputs = [item for item in inputs if item is not None and _is_computed(item)]
        return inner.finish(inner.run(module, inputs, prefix))


def _is_computed(item: Any) -> bool:
    return isinstance(item, Value) and not item.is_constant


def _viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one is a view of."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    schema = getattr(source.target, "_schema", None)
    if schema is None or schema.is_mutable or not any(r.alias_info for r in schema.returns):
        return None
    parent = source.all_input_nodes[0]
    # These three copy when they have to, and a copy is contiguous or of another dtype.
    copies = schema.name in ("aten::contiguous", "aten::reshape", "aten::flatten", "aten::to")
    if copies and (
        not parent.meta["val"].is_contiguous() or parent.meta["val"].dtype != node.meta["val"].dtype
    ):
        return None
    return parent


def _nested(example: Any, flat: Sequence[Value | None]) -> Any:
    remaining = iter(flat)
    return map_leaves(lambda _: next(remaining), example)
