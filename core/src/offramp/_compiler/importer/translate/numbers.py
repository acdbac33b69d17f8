"""Computes Python numbers as rank-0 tensors, which backends can take.

    x / s ** 0.5        becomes        x / (full((), s, float64) ** 0.5).to(x.dtype)

The same goes for `.item()` and for assertions. Other users still get the Python number.
Where Python would raise, or would need more than 64 bits, an assertion fails.
"""

from collections.abc import Sequence
from typing import Any

from offramp._compiler.importer.calls import aten
from offramp._compiler.importer.readers.table import axis_of, name_of, promoted
from offramp._compiler.importer.symbols import depends_on_data
from offramp._compiler.importer.translate.emitter import Emitter
from offramp._compiler.importer.translate.number_checks import assert_as_python
from offramp._ir.graph import Graph, Named, Node, Origin, leaves
from offramp._ir.values import SCALAR_DTYPES, Value

_TENSOR_DTYPES = {"py_bool": "bool", "py_int": "int64", "py_float": "float64"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The tensor op for each Python one.
_ARITHMETIC = {
    **{name: getattr(aten, name).Tensor for name in ("add", "sub", "mul", *_COMPARISONS)},
    **{name: getattr(aten, name).default for name in ("neg", "abs", "floor", "ceil", "trunc")},
    **{f"_sym_{name}": getattr(aten, name).default for name in ("sqrt", "log2", "sin", "cos")},
    **dict.fromkeys(("value", "sym_float"), aten.alias.default),
    "truediv": aten.div.Tensor,
    "floordiv": aten.floor_divide.default,
    "mod": aten.remainder.Tensor,
    "pow": aten.pow.Tensor_Tensor,
    "sym_max": aten.maximum.default,
    "sym_min": aten.minimum.default,
    "and_": aten.bitwise_and.Tensor,
    "or_": aten.bitwise_or.Tensor,
    "sym_not": aten.logical_not.default,
}
# For each op that takes numbers: the overload that takes tensors, and the arguments concerned.
_TENSOR_OVERLOADS: dict[str, tuple[Any, tuple[str, ...]]] = {
    **{
        f"aten.{name}.{overload}": (getattr(aten, name).Tensor, ("other",))
        for name in ("add", "sub", "rsub", "mul", "div", "remainder", *_COMPARISONS)
        for overload in ("Tensor", "Scalar")
    },
    "aten.pow.Tensor_Scalar": (aten.pow.Tensor_Tensor, ("exponent",)),
    "aten.clamp.default": (aten.clamp.Tensor, ("min", "max")),
    "aten.masked_fill.Scalar": (aten.masked_fill.Tensor, ("value",)),
}
_FILLS = {"scalar_tensor": "s", **dict.fromkeys(("full", "full_like", "new_full"), "fill_value")}


def compute_numbers_as_tensors(graph: Graph) -> None:
    if not any(_is_number(value) for node in graph.nodes for value in node.values()):
        return
    rewriter = _Rewriter()
    for node in graph.nodes:
        rewriter.add(node)
    graph.nodes = rewriter.emitter.graph.nodes
    graph.remove_dead_nodes()
    # Assertions are never dead, so only the results that are still read get one.
    emitter = Emitter()
    for node in graph.nodes:
        emitter.graph.nodes.append(node)
        for result in node.results():
            if result in rewriter.computed:
                source, operands = rewriter.computed[result]
                assert_as_python(emitter, source, _ARITHMETIC[name_of(source)], operands, result)
    graph.nodes = emitter.graph.nodes


def _is_number(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype in SCALAR_DTYPES


def _split_at(node: Node, cuts: Value, outputs: tuple[Value | None, ...]) -> Node:
    """A slice or a split, as a split at the positions in a tensor."""
    args = {"self": node.args["self"], "tensor_indices_or_sections": cuts, "dim": node.args["dim"]}
    return Node("aten.tensor_split.tensor_indices_or_sections", args, outputs, node.origin)


class _Rewriter:
    """Adds a tensor beside each Python number, and switches its users to that."""

    def __init__(self) -> None:
        self.emitter = Emitter()
        self._tensors: dict[Value, Value] = {}
        # For each result of arithmetic: the Python node, and its operands as tensors.
        self.computed: dict[Value, tuple[Node, list[Value]]] = {}

    def add(self, node: Node) -> None:
        numbers = list(filter(_is_number, node.values()))
        if all(number in self._tensors for number in numbers):
            if any(map(_is_number, node.outputs)):
                self._mirror(node)
            elif numbers:
                node = self._on_tensors(node) or node
        self.emitter.graph.nodes.append(node)

    def _tensor(self, item: Any, dtype: str, origin: Origin) -> Value:
        """A number, a size or a tensor of rank 0, as a tensor of `dtype`."""
        result, named = Value(dtype, ()), Named("dtype", dtype)
        if not isinstance(item, Value):
            return self.emitter.tensor(aten.full.default, result, origin, (), item, dtype=named)
        source = self._tensors.get(item, item)
        return self.emitter.tensor(aten._to_copy.default, result, origin, source, dtype=named)

    def _vector(self, items: Sequence[Any], origin: Origin) -> Value:
        tensors = tuple(self._tensor(item, "int64", origin) for item in items)
        result = Value("int64", (len(tensors),))
        return self.emitter.tensor(aten.stack.default, result, origin, tensors, 0)

    def _mirror(self, node: Node) -> None:
        """Compute the node's number as a tensor too."""
        if node.op in ("aten.item.default", "aten._local_scalar_dense.default"):
            x = node.args["self"]
            result = self.emitter.tensor(
                aten.reshape.default, Value(x.dtype, ()), node.origin, x, ()
            )
        elif node.op.startswith("python.") and name_of(node) in _ARITHMETIC:
            result = self._arithmetic(node)
        else:
            return
        (number,) = node.results()
        self._tensors[number] = self._tensor(result, _TENSOR_DTYPES[number.dtype], node.origin)

    def _arithmetic(self, node: Node) -> Value:
        name, operands = name_of(node), list(node.args.values())
        kinds = {
            item.dtype if isinstance(item, Value) else f"py_{type(item).__name__}"
            for item in (*operands, *node.outputs)
        }
        dtype = "float64" if "py_float" in kinds else "bool" if kinds == {"py_bool"} else "int64"
        result = Value("bool" if name in (*_COMPARISONS, "sym_not") else dtype, ())
        tensors = [self._tensor(item, dtype, node.origin) for item in operands]
        result = self.emitter.tensor(_ARITHMETIC[name], result, node.origin, *tensors)
        self.computed.setdefault(result, (node, tensors))
        return result

    def _on_tensors(self, node: Node) -> Node | None:
        """The same call with tensors in place of its numbers."""
        args, origin = dict(node.args), node.origin
        if node.op == "aten._assert_scalar.default":
            args["self"] = self._tensor(args["self"], "bool", origin)
            return Node("aten._assert_async.msg", args, node.outputs, origin, ordered=True)
        if node.op.startswith("aten.") and name_of(node) in _FILLS:
            (output,) = node.results()
            if depends_on_data(output.shape):
                return None
            fill = self._tensor(args[_FILLS[name_of(node)]], output.dtype, origin)
            args = {"self": fill, "size": output.shape, "implicit": False}
            return Node("aten.expand.default", args, node.outputs, origin, frozenset(["implicit"]))
        if node.op == "aten.select.int" and _is_number(args["index"]):
            x = args["self"]
            index = self._tensor(args["index"], "int64", origin)
            indices = (None,) * axis_of(args["dim"], x.rank) + (index,)
            return Node("aten.index.Tensor", {"self": x, "indices": indices}, node.outputs, origin)
        if node.op == "aten.slice.Tensor" and args["step"] == 1:
            end = args["self"].shape[args["dim"]] if args["end"] is None else args["end"]
            cuts = self._vector([args["start"] or 0, end], origin)
            return _split_at(node, cuts, (None, *node.outputs, None))
        if node.op == "aten.split_with_sizes.default":
            sizes = self._vector(args["split_sizes"], origin)
            ends = Value("int64", sizes.shape)
            ends = self.emitter.tensor(aten.cumsum.default, ends, origin, sizes, 0)
            return _split_at(node, ends, (*node.outputs, None))
        if node.op not in _TENSOR_OVERLOADS:
            return None
        op, names = _TENSOR_OVERLOADS[node.op]
        compares = name_of(node) in _COMPARISONS
        others = tuple(item for name, item in args.items() if name not in names)
        if any(map(_is_number, leaves(others))):
            return None
        dtype = promoted(args["self"], args["other"]) if compares else node.results()[0].dtype
        # PyTorch keeps a number in more precision than a 16-bit tensor has.
        if dtype in ("float16", "bfloat16"):
            return None
        for name in names:
            if args[name] is not None:
                args[name] = self._tensor(args[name], dtype, origin)
        return Node(str(op), args, node.outputs, origin, node.defaults)
