"""Formulas for norms, means and softmax whose intermediates stay within float16's range.

They replace the model's own formula only on a backend that declares a `max_magnitude`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offramp._frontend import norms
from offramp._frontend.norms import NormFinder, Statistic
from offramp._frontend.readers import view_of
from offramp._frontend.rules.table import expands
from offramp._ir.graph import Graph, Node, Origin
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Clamp, Unary
from offramp._ir.views.layers import GroupNorm, LayerNorm, RmsNorm
from offramp._ir.views.reduction import Reduce

_HALF = torch.finfo(torch.float16)
_LEAST = 2.0**-24
# Terms are scaled to at most this, so that their mean is a normal float16 even if most are zero.
_PEAK = 4096.0
# A sum of this many terms of at most 1 fits float16.
_MOST_TERMS = 32768


class Formula(View):
    """`output = FORMULAS[name](*operands, *settings)`. No visitor sees it, only its pieces."""

    name: str
    operands: tuple[Value | None, ...]
    settings: tuple[Any, ...]
    output: Value
    mean_output: Value | None = None

    def call(self, origin: Origin) -> Node:
        """A stand-in for the node, equal for formulas that decompose alike. It is never run."""
        types = tuple((value.dtype, value.shape) for value in self._results())
        args = {"operands": self.operands, "rest": (self.name, self.settings, types)}
        return Node("prims.formula.default", args, tuple(self._results()), origin)


@dataclass(frozen=True)
class Rescaled:
    """The formula for a node's result, and the earlier nodes that it makes needless."""

    formula: Formula
    absorbed: tuple[Node, ...] = ()


def _magnitude(
    x: Tensor, axes: Any, centred: bool, order: float, inner: float, outer: float, floor: float
) -> tuple[Tensor, Tensor, Tensor, float]:
    """`(u, magnitude, peak, ratio)`, with the first two in units of `peak * ratio`."""
    ratio = 1.0
    if centred:
        # Halves cannot overflow when subtracted. The second pass removes the mean's own rounding.
        x, ratio = x * 0.5, 2.0
        for _ in range(2):
            x = x - x.mean(axes, True)
    inner, outer, floor = inner ** (1 / order) / ratio, outer / ratio, floor / ratio
    least, top = max(_HALF.tiny, inner, outer, floor), _PEAK ** (1 / order)
    peak = x.abs().amax(axes, True).clamp(least, max(least, _HALF.max))
    u = x / peak * top

    def scaled(eps: float) -> Tensor:
        return torch.full((), least) / peak * (eps / least * top)

    def raised(y: Tensor) -> Tensor:
        return y.square() if order == 2 else y.abs() if order == 1 else y.abs() ** order

    size = raised(u).mean(axes, True)
    size = size + raised(scaled(inner)) if inner else size
    size = size if order == 1 else size ** (1 / order)
    size = size + scaled(outer) if outer else size
    size = torch.maximum(size, scaled(floor)) if floor else size
    return u, size, peak, ratio / top


def _statistic(x: Tensor, power: float, gain: float, *how: Any) -> Tensor:
    _, size, peak, ratio = _magnitude(x, *how)
    size = size * (ratio * gain ** (1 / power))
    root = size * peak if power > 0 else size.reciprocal() / peak
    return root.square() if abs(power) == 2 else root


def _normalize(
    x: Tensor, factor: Tensor | None, bias: Tensor | None, centred: bool, gain: float, *how: Any
) -> Tensor:
    u, size, peak, ratio = _magnitude(x, *how)
    if any(how[-3:]):
        size = size.clamp(min=_LEAST)  # An eps that float16 loses must still prevent 0 / 0.
    y = u * gain / size if centred == how[1] else x / peak * gain / (size * ratio)
    y = y if factor is None else y * factor
    return y if bias is None else y + bias


def _group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    y = _normalize(rows, None, None, True, 1, (2,), True, 2, eps, 0, 0).reshape(x.shape)
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def _cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    gain = int(a.shape[axis]) ** -0.5
    how = (axis,), False, 2, 0, 0, eps * gain
    a, b = (_normalize(x, None, None, False, gain, *how) for x in (a, b))
    return (a * b).sum(axis)


def _cosine(a: Tensor, b: Tensor, axes: Any, gain: float, added: float, floor: float) -> Tensor:
    """`gain * mean(a * b) / max(rms(a) * rms(b) + added, floor)`."""
    (u, size_u, peak_u, ratio), (v, size_v, peak_v, _) = (
        _magnitude(x, axes, False, 2, 0, 0, 0) for x in (a, b)
    )
    size = size_u * size_v
    if eps := added or floor:
        root = torch.full((), math.sqrt(eps) / ratio)
        scaled = ((root / peak_u) * (root / peak_v)).clamp(_LEAST, _HALF.max - _PEAK)
        size = size + scaled if added else torch.maximum(size, scaled)
    return (u * v).mean(axes, True) / size * gain


def _logsumexp(x: Tensor, axes: Any) -> Tensor:
    count = math.prod(int(x.shape[axis]) for axis in axes)
    if count <= _MOST_TERMS:
        return x.logsumexp(axes)
    limit = torch.finfo(x.dtype).max
    top = x.amax(axes, True).clamp(-limit, limit)
    return ((x - top).exp() * _PEAK).mean(axes, True).log() + math.log(count / _PEAK) + top


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "statistic": _statistic,
    "normalize": _normalize,
    "group_norm": _group_norm,
    "cosine_similarity": _cosine_similarity,
    "cosine": _cosine,
    "logsumexp": _logsumexp,
    "softmax": torch.softmax,
    "mean": lambda x, axes, gain: x.mean(axes) * gain,
}


@expands(Formula)
def _expand(node: Any) -> list[Tensor]:
    operands = [None if x is None else x.float() for x in node.operands]
    pairs = [(FORMULAS[node.name](*operands, *node.settings), node.output)]
    if node.mean_output is not None:
        pairs.append((node.operands[0].mean(node.settings[2]), node.mean_output))
    return [result.reshape(wanted.shape).to(wanted.dtype) for result, wanted in pairs]


def _formula(node: Node, name: str, operands: tuple[Value | None, ...], *settings: Any) -> Formula:
    output, *mean = node.results()
    return Formula(
        name=name,
        operands=operands,
        settings=settings,
        output=output,
        mean_output=mean[0] if mean else None,
    )


def _how(s: Statistic) -> tuple[Any, ...]:
    return s.axes, s.centred, s.order, s.inner_eps, s.outer_eps, s.floor


def _of_statistic(node: Node, s: Statistic) -> Formula:
    return _formula(node, "statistic", (s.source,), s.power, s.gain, *_how(s))


def formula_for_op(node: Node, view: View | None) -> Formula | None:
    """For one op whose usual decomposition would overflow."""
    if not node.outputs or node.outputs[0] is None or node.outputs[0].dtype not in norms.FLOATS:
        return None
    if s := norms.statistic_op(node):
        return _of_statistic(node, s) if s.is_ordinary else None
    if isinstance(view, RmsNorm | LayerNorm) and len(node.results()) == 1:
        centred = isinstance(view, LayerNorm)
        operands = view.input, view.weight, getattr(view, "bias", None)
        how = view.axes, centred, 2, view.eps, 0, 0
        return _formula(node, "normalize", operands, centred, 1, *how)
    if isinstance(view, GroupNorm):
        operands = view.input, view.weight, view.bias
        return _formula(node, "group_norm", operands, view.groups, view.eps)
    args = node.args
    if node.op == "aten.cosine_similarity.default":
        return _formula(
            node, "cosine_similarity", (args["x1"], args["x2"]), args["dim"], args["eps"]
        )
    if node.op == "aten.logsumexp.default" and args["self"].rank:
        axes = norms.axes_of(node)
        if norms.count_of(args["self"], axes) > _MOST_TERMS:
            return _formula(node, "logsumexp", (args["self"],), axes)
    return None


def written_out(graph: Graph, excluded: Callable[[Node], object]) -> dict[Value, Rescaled]:
    """The formulas for what the model spells out in several nodes, by the last one's result."""
    finder = NormFinder()
    found: dict[Value, tuple[Node, Formula]] = {}
    uses = Counter(value for node in graph.nodes for value in set(node.values()))
    uses.update(graph.outputs)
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
            formula = _formula(node, "normalize", operands, n.centred, s.gain, *_how(s))
        else:
            view = view_of(node)
            formula = _of_exponentials(finder, node, view) or _of_sums(finder, node, view)
        if formula:
            found[output] = node, formula
    rescaled: dict[Value, Rescaled] = {}
    absorbed: set[Node] = set()
    for output, (node, formula) in reversed(found.items()):
        if node not in absorbed:
            rescaled[output] = Rescaled(formula, _needless(node, formula, finder, uses))
            absorbed.update(rescaled[output].absorbed)
    return rescaled


def _needless(
    node: Node, formula: Formula, finder: NormFinder, uses: Counter[Value]
) -> tuple[Node, ...]:
    """The earlier nodes that nothing reads once the formula has replaced the node."""
    dropped: Counter[Value] = Counter()
    needless = [node]
    for reader in needless:
        for value in dict.fromkeys(reader.values()):
            dropped[value] += 1
            producer = None if value in formula.operands else finder.producers.get(value)
            if producer and all(dropped[v] == uses[v] for v in producer.results()):
                needless.append(producer)
    return tuple(needless[1:])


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
        and (a and b and (_how(a), _how(b), a.power, b.power) == (plain, plain, 1, 1))
        and {a.source, b.source} == {terms.left, terms.right}
        and a.source.shape == b.source.shape
        and view.left.shape == below.left.shape == below.right.shape == view.output.shape
    ):
        gain = a.gain * b.gain
        settings = dot[1], dot[2] / gain, added / gain, floor / gain
        return _formula(node, "cosine", (a.source, b.source), *settings)
    return None
