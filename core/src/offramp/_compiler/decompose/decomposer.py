"""Takes one node apart by one step. Each kind of call is traced once."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp._backends.torch.interpreter import flatten, materialize
from offramp._backends.torch.operators import find_op
from offramp._compiler.decompose.rules import OP_RULES, VIEW_RULES
from offramp._compiler.decompose.tracer import Tracer, Untraceable, for_real, pytorch_rules
from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.readers import view_of
from offramp._ir.dims import Sym
from offramp._ir.graph import Graph, Node, call_key, leaves, replace_values
from offramp._ir.values import NUMPY_DTYPES, Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary
from offramp._ir.views.movement import Permute, Reshape, Slice
from offramp._runtime.tensors import to_tensor
from offramp._torch_internals import schema_of

# Rules may look at constant indices of up to this many elements.
_MOST_KNOWN = 4096
_INDEX_DTYPES = ("int32", "int64")


@dataclass(frozen=True)
class Expansion:
    """Nodes that together compute a node's results, and the values that stand for those."""

    nodes: list[Node]
    results: dict[Value, Value]


def _known(value: Value) -> tuple[int, ...] | None:
    small = value.is_constant and int(value.numel) <= _MOST_KNOWN
    return tuple(value.data.ravel().tolist()) if small and value.dtype in _INDEX_DTYPES else None


def _has_finite_slope(node: Node) -> bool:
    """Whether the node is a PReLU whose slopes are finite constants."""
    if node.op != "aten._prelu_kernel.default" or not (slope := node.args["weight"]).is_constant:
        return False
    return bool(to_tensor(slope.data, slope.dtype).isfinite().all())


def type_key(node: Node) -> Hashable:
    """Equal for two nodes that decompose alike."""
    order = {value: i for i, value in enumerate(dict.fromkeys(node.values()))}
    key = call_key(node, lambda v: (order[v], v.dtype, v.shape, v.is_constant, _known(v)))
    return key, tuple(value is None for value in node.outputs), _has_finite_slope(node)


class Decomposer:
    """`sizes` are the symbols' values in the example call."""

    def __init__(self, sizes: Mapping[str, int], folder: ConstantFolder) -> None:
        self._sizes = sizes
        self._folder = folder
        self._traced: dict[Hashable, Graph | None] = {}

    def expand(self, node: Node, view: View | None) -> Expansion | None:
        if node.ordered or not node.op.startswith(("aten.", "prims.")):
            return None
        # A view may hold constants of its own making, such as a scalar or a transposed weight.
        operands = list(dict.fromkeys(view._operands() if view else node.values()))
        key = type_key(node)
        if key not in self._traced:
            self._traced[key] = self._first_trace(node, view, operands)
        template = self._traced[key]
        if template is None:
            return None

        known = dict(zip(template.inputs, operands, strict=True))
        scores = {step.args.get("self") for step in template.nodes if "softmax" in step.op}
        nodes = []
        for step in template.nodes:
            outputs = tuple(value and Value(value.dtype, value.shape) for value in step.outputs)
            leaf = Node(
                step.op, replace_values(step.args, known), outputs, node.origin, step.defaults
            )
            same = _unchanged(leaf, signed_zeros=step.outputs[0] not in scores)
            added = same or self._folder.add(leaf)
            if isinstance(added, Node):
                nodes.append(added)
                added = added.outputs
            known |= {old: new for old, new in zip(step.outputs, added, strict=True) if old and new}
        results = [known.get(value, value) for value in template.outputs]
        return Expansion(
            nodes, dict(zip(view._results() if view else node.results(), results, strict=True))
        )

    def _first_trace(self, node: Node, view: View | None, operands: list[Value]) -> Graph | None:
        wanted = view._results() if view else node.results()
        dynamic = bool(node.sizes()) or any(value.is_dynamic for value in operands + wanted)
        for rule in _rules(node, view):
            tracer = Tracer(self._sizes, dynamic)
            try:
                with tracer.faking(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    results = _run(rule, tracer, node, view, operands)
                    traced = tracer.finish(results)
            except Exception:
                # PyTorch's rules fail in many ways on fake tensors. The node then stays whole.
                continue
            if len(traced.outputs) == len(wanted) and all(map(_agree, traced.outputs, wanted)):
                return traced
        return None


def _agree(got: Value, wanted: Value) -> bool:
    """Dynamic sizes are taken on trust, since one size can be written in many ways."""
    return (got.dtype, got.rank) == (wanted.dtype, wanted.rank) and all(
        a == b or isinstance(a, Sym) or isinstance(b, Sym)
        for a, b in zip(got.shape, wanted.shape, strict=True)
    )


def _rules(node: Node, view: View | None) -> Iterator[Callable[..., Any]]:
    if view is not None:
        if type(view) in VIEW_RULES:
            yield VIEW_RULES[type(view)]
        return
    own = OP_RULES.get(node.op) or OP_RULES.get(node.op.rpartition(".")[0])
    if own:
        yield functools.partial(own, node)
    op = find_op(node.op)
    for rule in pytorch_rules(op):
        yield functools.partial(_call_by_schema, rule, op)


def _call_by_schema(rule: Callable[..., Any], op: Any, args: dict[str, Any], out: Any) -> Any:
    positional = [args[a.name] for a in schema_of(op).arguments if not a.kwarg_only]
    named = {a.name: args[a.name] for a in schema_of(op).arguments if a.kwarg_only}
    return rule(*positional, **{name: item for name, item in named.items() if item is not None})


def _run(
    rule: Callable[..., Any], tracer: Tracer, node: Node, view: View | None, operands: list[Value]
) -> list[Any]:
    with for_real():
        finite_slope = _has_finite_slope(node)
    tensors = {value: tracer.input(value) for value in operands}
    for value, tensor in tensors.items():
        if known := _known(value):
            tensor.known_integers = known  # type: ignore[attr-defined]
    if finite_slope:
        tensors[operands[1]].is_known_finite = True  # type: ignore[attr-defined]
    tensors |= {
        value: tracer.like(value) for value in (view._results() if view else node.results())
    }

    def fake(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {k: materialize(v, tensors.__getitem__, tracer.size) for k, v in arguments.items()}

    given: tuple[Any, ...]
    if view:
        given = (view._replace(**fake(view._fields())),)
    else:
        given = fake(node.args), tensors[node.results()[0]]
    with tracer:
        result = rule(*given)
    if result is None or result is NotImplemented:
        raise Untraceable("the rule does not apply")
    results = flatten(result)
    return results if view else [r for r, used in zip(results, node.outputs, strict=True) if used]


def _unchanged(leaf: Node, *, signed_zeros: bool) -> tuple[Value] | None:
    """The operand that a step of a rule gives back as it is, such as a mask of zeros leaves it.

    Adding 0.0 turns -0.0 into 0.0, so that step stays wherever the sign of a zero can be seen.
    """
    if not leaf.op.startswith(("aten.add.", "aten.mul.", "aten.div.")):
        return same_operand(leaf)
    view = view_of(leaf)
    if not isinstance(view, Binary) or view.function not in ("add", "mul", "div"):
        return None
    if view.left.is_constant or not view.right.is_constant or view.left.shape != view.output.shape:
        return None
    # NumPy sees the bits of a bfloat16, not its value.
    if view.right.dtype not in NUMPY_DTYPES:
        return None
    data = view.right.data
    if view.function != "add":
        return (view.left,) if (data == 1).all() else None
    if data.any() or (signed_zeros and data.dtype.kind == "f" and not np.signbit(data).all()):
        return None
    return (view.left,)


def same_operand(node: Node) -> tuple[Value] | None:
    """The operand of a reshape, slice or permute that changes nothing."""
    values = list(leaves(tuple(node.args.values())))
    if len(node.outputs) != 1 or not values or not isinstance(values[0], Value):
        return None
    if node.outputs[0] is None or values[0].shape != node.outputs[0].shape:
        return None
    view = view_of(node)
    if isinstance(view, Permute) and view.axes != tuple(range(view.input.rank)):
        return None
    return (view.input,) if isinstance(view, Permute | Reshape | Slice) else None
