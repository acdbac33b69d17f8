"""Decomposes one node by one step. Nodes of the same op and operand types share one trace.

PyTorch's rules may fail in any way. A failure of one of ours is reported as a bug.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offramp._backends.torch.interpreter import flatten, materialize
from offramp._backends.torch.operators import find_op
from offramp._compiler.decompose.rules import VIEW_RULES, op_rule
from offramp._compiler.decompose.tracer import Query, Tracer, Untraceable, answer_to
from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.readers import read, view_of, why_untraceable
from offramp._errors import OfframpError, Refused
from offramp._ir.dims import Sym, evaluate, symbols
from offramp._ir.graph import Graph, Node, call_key, leaves, replace_values
from offramp._ir.values import NUMPY_DTYPES, Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary
from offramp._ir.views.movement import Permute, Reshape, Slice
from offramp._torch_internals import schema_of
from offramp._torch_internals.fake_tracing import pytorch_rules

# What PyTorch and NumPy raise for sizes that they cannot work with.
_SIZE_ERRORS = RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError, AssertionError


@dataclass(frozen=True)
class Expansion:
    """Nodes that together compute a node's results, and the values that stand for those."""

    nodes: list[Node]
    results: dict[Value, Value]


def type_key(node: Node) -> Hashable:
    """Equal for two nodes that decompose alike."""
    order = {value: i for i, value in enumerate(dict.fromkeys(node.values()))}
    key = call_key(node, lambda v: (order[v], v.dtype, v.shape, v.is_constant))
    return key, tuple(value is None for value in node.outputs)


class Decomposer:
    """Applies rules to the nodes of one graph. `sizes` are the symbols' example values."""

    def __init__(self, sizes: Mapping[str, int], folder: ConstantFolder) -> None:
        self._sizes = sizes
        self._folder = folder
        # By `type_key`: what the rule asked about constant operands, and the outcome.
        self._traces: dict[Hashable, list[tuple[dict[Query, Any], Graph | Refused | None]]] = {}

    def expand(self, node: Node, view: View | None) -> Expansion | None:
        """None if there is no rule for the node. Raises `Refused` if its rule cannot apply."""
        if not node.op.startswith(("aten.", "prims.")) or not node.results():
            return None
        # A view may have constants that the node lacks, such as a scalar or a transposed weight.
        operands = list(dict.fromkeys(view._operands() if view else node.values()))
        wanted = view._results() if view else node.results()
        traces = self._traces.setdefault(type_key(node), [])
        for answers, template in traces:  # noqa: B007
            if all(answer_to(query, operands) == answer for query, answer in answers.items()):
                break
        else:
            attempt = _Attempt(node, view, operands, wanted, self._sizes)
            template = attempt.outcome()
            traces.append((attempt.answers, template))
        if isinstance(template, Refused):
            raise Refused(*template.args, kind=template.kind)
        if template is None:
            return None

        known = dict(zip(template.inputs, operands, strict=True))
        # A softmax cannot tell -0.0 from 0.0.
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
        return Expansion(nodes, dict(zip(wanted, results, strict=True)))


@dataclass
class _Attempt:
    """Tries the rules for one node: ours, and then PyTorch's if the node has no view."""

    node: Node
    view: View | None
    operands: list[Value]
    wanted: list[Value]
    sizes: Mapping[str, int]
    answers: dict[Query, Any] = field(default_factory=dict)

    def outcome(self) -> Graph | Refused | None:
        """The first trace that succeeds, or else the most specific obstacle."""
        node, view = self.node, self.view
        own = VIEW_RULES.get(type(view)) if view else op_rule(node)
        unread = None if view else read(node)
        no_view = Refused(unread) if isinstance(unread, str) else None
        if reason := why_untraceable(node):
            return Refused(reason) if own or no_view else None
        dims = [*node.sizes(), *(dim for v in self.operands + self.wanted for dim in v.shape)]
        if not symbols(dims) <= self.sizes.keys():
            return Refused("a size depends on the data", kind="data_dependent")
        dynamic = bool(symbols(dims))
        declined = failed = None
        try:
            if own and (graph := self._trace_own(own, dynamic)):
                return graph
        except Refused as refusal:
            declined = refusal
        op = None if view else find_op(node.op)
        for rule in pytorch_rules(op) if op else ():
            try:
                if graph := self._trace(functools.partial(_call_by_schema, rule), dynamic):
                    return graph
            except Refused as refusal:
                failed = refusal
            except Exception:  # PyTorch's rules fail in many ways on fake tensors.
                problem = f"no visitor for {node.op}, and PyTorch's decomposition cannot be traced"
                failed = failed or Refused(problem, kind="no_visitor")
        return declined or no_view or failed

    def _trace_own(self, rule: Callable[..., Any], dynamic: bool) -> Graph | None:
        try:
            return self._trace(rule, dynamic)
        except Refused:
            raise
        except Exception as error:
            if isinstance(error, _SIZE_ERRORS):
                if any(evaluate(v.numel, self.sizes) == 0 for v in self.operands + self.wanted):
                    raise Refused("its decomposition does not apply to empty tensors") from None
                # If the rule works on the example's sizes, the dynamic ones are the obstacle.
                if dynamic:
                    self._trace_own(rule, dynamic=False)
                    raise Refused("its decomposition needs fixed sizes") from None
            origin = self.node.origin
            raise OfframpError(
                f"this is a bug in Offramp: decomposing {origin.name} ({self.node.op}) failed with "
                f"{type(error).__name__}: {error}. Please report it. To run the node in PyTorch "
                f"meanwhile, pass exclude_ops=[{origin.op or self.node.op!r}]"
            ) from error

    def _trace(self, rule: Callable[..., Any], dynamic: bool) -> Graph | None:
        """None if the rule is not for this kind of call."""
        node, view, tracer = self.node, self.view, Tracer(self.operands, self.sizes, dynamic)
        tracer.answers = self.answers
        with tracer.faking(), warnings.catch_warnings(action="ignore"):
            tensors = dict(zip(self.operands, tracer.inputs, strict=True))
            tensors |= {value: tracer.like(value) for value in self.wanted}
            fields = view._fields() if view else node.args
            args = {k: materialize(v, tensors.__getitem__, tracer.size) for k, v in fields.items()}
            given = [view._replace(**args)] if view else [node, args, tensors[self.wanted[0]]]
            with tracer:
                result = rule(*given)
            if result is None or result is NotImplemented:
                return None
            results = flatten(result)
            if not view:
                results = [r for r, used in zip(results, node.outputs, strict=True) if used]
            graph = tracer.finish(results)
        if len(results) != len(self.wanted) or not all(map(_agree, graph.outputs, self.wanted)):
            raise Untraceable(f"the rule gives {graph.outputs} instead of {self.wanted}")
        return graph


def _agree(got: Value, wanted: Value) -> bool:
    """Dynamic sizes are not compared, since one size can be written in many ways."""
    return (got.dtype, got.rank) == (wanted.dtype, wanted.rank) and all(
        a == b or isinstance(a, Sym) or isinstance(b, Sym)
        for a, b in zip(got.shape, wanted.shape, strict=True)
    )


def _call_by_schema(rule: Callable[..., Any], node: Node, args: dict[str, Any], out: Any) -> Any:
    parameters = schema_of(find_op(node.op)).arguments
    positional = [args[a.name] for a in parameters if not a.kwarg_only]
    named = {a.name: args[a.name] for a in parameters if a.kwarg_only and args[a.name] is not None}
    return rule(*positional, **named)


def _unchanged(leaf: Node, *, signed_zeros: bool) -> tuple[Value] | None:
    """The operand that an op of a decomposition returns unchanged, as when it adds zeros.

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
