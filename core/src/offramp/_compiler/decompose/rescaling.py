"""Finds the nodes to replace with a safe formula, on a backend with a `max_magnitude`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from offramp._compiler.decompose.formulas import MAX_TERMS, Formula
from offramp._compiler.importer.readers import view_of
from offramp._compiler.passes import norms
from offramp._compiler.passes.norms import NormFinder, Statistic
from offramp._errors import Refused
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Clamp, Unary
from offramp._ir.views.layers import GroupNorm, LayerNorm, RmsNorm
from offramp._ir.views.reduction import Reduce

_MAX_SQUARES = 16
_MAX_EPS = 1e4


@dataclass(frozen=True)
class Rescaled:
    """The formula for a node's result, and the earlier nodes that it replaces too."""

    formula: Formula
    absorbed: tuple[Node, ...] = ()


def _formula(node: Node, name: str, operands: tuple[Value | None, ...], *settings: Any) -> Formula:
    output, *mean = node.results()
    return Formula(
        name=name,
        operands=operands,
        settings=settings,
        output=output,
        mean_output=mean[0] if mean else None,
    )


def _magnitude_args(s: Statistic) -> tuple[Any, ...]:
    return s.axes, s.centred, s.order, s.inner_eps, s.outer_eps, s.floor


def _of_statistic(node: Node, s: Statistic) -> Formula:
    return _formula(node, "statistic", (s.source,), s.power, s.gain, *_magnitude_args(s))


def formula_for_op(node: Node, view: View | None) -> Formula | None:
    """For one op whose usual decomposition would overflow. Refuses a norm with a negative eps."""
    if not node.outputs or node.outputs[0] is None or node.outputs[0].dtype not in norms.FLOATS:
        return None
    if s := norms.statistic_op(node):
        return _of_statistic(node, s) if s.is_ordinary else None
    is_norm = isinstance(view, GroupNorm | LayerNorm | RmsNorm) or "cosine_similarity" in node.op
    if is_norm and (node.args.get("eps") or 0) < 0:
        raise Refused("with a negative eps, the norm's squares could overflow on this engine")
    if isinstance(view, RmsNorm | LayerNorm) and len(node.results()) == 1:
        centred = isinstance(view, LayerNorm)
        operands = view.input, view.weight, getattr(view, "bias", None)
        settings = view.axes, centred, 2, view.eps, 0, 0
        return _formula(node, "normalize", operands, centred, 1, *settings)
    if isinstance(view, GroupNorm):
        operands = view.input, view.weight, view.bias
        return _formula(node, "group_norm", operands, view.groups, view.eps)
    args = node.args
    if node.op == "aten.cosine_similarity.default" and (args["x1"].rank or args["x2"].rank):
        return _formula(
            node, "cosine_similarity", (args["x1"], args["x2"]), args["dim"], args["eps"]
        )
    if node.op == "aten.logsumexp.default" and args["self"].rank:
        axes = norms.axes_of(node)
        if norms.count_of(args["self"], axes) > MAX_TERMS:
            return _formula(node, "logsumexp", (args["self"],), axes)
    return None


def written_out(graph: Graph, excluded: Callable[[Node], object]) -> dict[Value, Rescaled]:
    """The formulas that replace patterns of several nodes, by the last node's result."""
    finder = NormFinder(graph, excluded)
    found: dict[Value, tuple[Node, Formula]] = {}
    for node in graph.nodes:
        if excluded(node) or not node.results():
            continue
        finder.add(node)
        output = node.results()[0]
        if output.dtype not in norms.FLOATS:
            continue
        if s := finder.statistics.get(output):
            formula: Formula | None = _of_statistic(node, s)
        elif n := finder.normalization(node):
            s = n.statistic
            operands = s.source, n.factor, None
            formula = _formula(node, "normalize", operands, n.centred, s.gain, *_magnitude_args(s))
        else:
            view = view_of(node)
            matches = (
                match(finder, node, view) for match in (_of_exponentials, _of_sums, _of_squares)
            )
            formula = next(filter(None, matches), None)
        if formula:
            found[output] = node, formula
    rescaled: dict[Value, Rescaled] = {}
    absorbed: set[Node] = set()
    for output, (node, formula) in reversed(found.items()):
        if node not in absorbed:
            rescaled[output] = Rescaled(formula, _dead_after(node, formula, finder))
            absorbed.update(rescaled[output].absorbed)
    return rescaled


def _dead_after(node: Node, formula: Formula, finder: NormFinder) -> tuple[Node, ...]:
    """The earlier nodes that have no users once the formula has replaced the node."""
    users = finder.graph.users
    dropped: Counter[Value] = Counter()
    dead = [node]
    for user in dead:
        for value in user.operands():
            dropped[value] += 1
            producer = None if value in formula.operands else finder.producer(value)
            if producer and all(dropped[v] == len(users[v]) for v in producer.results()):
                dead.append(producer)
    return tuple(dead[1:])


def _of_exponentials(finder: NormFinder, node: Node, view: View | None) -> Formula | None:
    """`log(sum(exp(x)))` and `exp(x) / sum(exp(x))`."""
    if isinstance(view, Unary) and view.function == "log":
        total = view.input
    elif isinstance(view, Binary) and view.function == "div":
        total = finder.unexpanded(view.right)
    else:
        return None
    mean = finder.mean_of(total)
    if not mean or mean[2] != norms.count_of(*mean[:2]):
        return None
    terms, axes, _ = mean
    exp = finder.view(terms)
    if not isinstance(exp, Unary) or exp.function != "exp":
        return None
    if isinstance(view, Unary):
        return _formula(node, "logsumexp", (exp.input,), axes)
    fits = view.left is terms and view.output.shape == terms.shape and len(axes) == 1
    if fits and norms.lines_up(total, terms, axes):
        return _formula(node, "softmax", (exp.input,), *axes)
    return None


def _of_squares(finder: NormFinder, node: Node, view: View | None) -> Formula | None:
    """`sqrt(a ** 2 + b ** 2 + eps)` and its reciprocal, for a few terms."""
    if not isinstance(view, Unary) or view.function not in ("sqrt", "rsqrt"):
        return None
    pending, terms, eps = [view.input], [], 0.0
    for value in pending:
        step, base = finder.view(value), finder.power_base(value)
        if isinstance(step, Binary) and step.function == "add" and len(pending) < _MAX_SQUARES:
            pending += step.left, step.right
        elif base and base[1] == 2:
            terms.append(base[0])
        elif 0 <= norms.scalar_of(value) < _MAX_EPS:
            eps += norms.scalar_of(value)
        else:
            return None
    power = 1 if view.function == "sqrt" else -1
    return _formula(node, "hypot", tuple(terms), eps, power) if terms else None


def _of_sums(finder: NormFinder, node: Node, view: View | None) -> Formula | None:
    """`sum(x) / count`, and `sum(a * b) / (norm(a) * norm(b))`."""
    if not isinstance(view, Binary) or view.function not in ("mul", "div"):
        return None
    if (mean := finder.mean_of(view.output)) and math.isclose(mean[2], 1, rel_tol=1e-6):
        is_sum = isinstance(total := finder.view(view.left), Reduce) and total.function == "sum"
        return _formula(node, "mean", mean[:1], *mean[1:]) if is_sum else None
    dot = finder.mean_of(view.left) if view.function == "div" else None
    terms, below = finder.view(dot[0]) if dot else None, finder.view(view.right)
    added = floor = 0.0
    if isinstance(below, Clamp) and below.maximum is None and below.minimum is not None:
        floor, below = below.minimum, finder.view(below.input)
    elif isinstance(below, Binary) and below.function == "add":
        added, below = norms.scalar_of(below.right), finder.view(below.left)
    if not (dot and isinstance(terms, Binary) and isinstance(below, Binary) and added + floor >= 0):
        return None
    a, b = (finder.statistics.get(side) for side in (below.left, below.right))
    plain = dot[1], False, 2, 0, 0, 0
    if (
        (terms.function, below.function) == ("mul", "mul")
        and (
            a
            and b
            and (_magnitude_args(a), _magnitude_args(b), a.power, b.power) == (plain, plain, 1, 1)
        )
        and {a.source, b.source} == {terms.left, terms.right}
        and a.source.shape == b.source.shape
        and view.left.shape == below.left.shape == below.right.shape == view.output.shape
    ):
        gain = a.gain * b.gain
        settings = dot[1], dot[2] / gain, added / gain, floor / gain
        return _formula(node, "cosine", (a.source, b.source), *settings)
    return None
