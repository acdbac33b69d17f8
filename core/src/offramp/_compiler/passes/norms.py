"""Recognizes norms and normalizations, however a model writes them.

Each is built on the magnitude of a tensor `u` along some axes, where `u` may be centred first:

    magnitude = max((mean(abs(u) ** order) + inner_eps) ** (1 / order) + outer_eps, floor)

Variances, vector norms and their roots and reciprocals are `gain * magnitude ** power`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from offramp._compiler.importer.readers import view_of
from offramp._compiler.importer.readers.table import axis_of, name_of
from offramp._ir.graph import Graph, Node
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Unary
from offramp._ir.views.movement import Expand, Reshape
from offramp._ir.views.reduction import Reduce

FLOATS = ("float32", "float16")
_VARIANCES = {f"aten.{name}.correction" for name in ("var", "std", "var_mean", "std_mean")}
_VARIANCES |= {op.replace("correction", end) for op in _VARIANCES for end in ("dim", "default")}
_NORMS = {"aten.linalg_vector_norm.default", "aten.linalg_norm.default", "aten.norm.Scalar"}
_NORMS |= {"aten.norm.ScalarOpt_dim", "aten.frobenius_norm.dim", "aten.linalg_matrix_norm.str_ord"}
_NORMS |= {"aten.linalg_norm.ord_str"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "square": 2}
_MAX_STEPS = 16


@dataclass(frozen=True)
class Statistic:
    """`gain * magnitude ** power` of `source`. `nodes` compute it, from the reduction on."""

    source: Value
    axes: tuple[int, ...]
    nodes: tuple[Node, ...]
    centred: bool = False
    order: float = 2
    power: float = 2
    gain: float = 1
    inner_eps: float = 0
    outer_eps: float = 0
    floor: float = 0

    @property
    def is_ordinary(self) -> bool:
        """False for a dynamic count, and for constants that no norm would have."""
        largest = max(self.inner_eps ** (1 / self.order), self.outer_eps, self.floor)
        return 1e-12 < self.gain < 1e12 and largest < 1e4 and len(self.nodes) < _MAX_STEPS


@dataclass(frozen=True)
class Normalization:
    """`factor * source * statistic`, whose power is -1. With `centred`, the mean is subtracted."""

    statistic: Statistic
    centred: bool
    factor: Value | None = None


def scalar_of(value: Value) -> float:
    """The number in a constant of one element, or else NaN."""
    fits = value.is_constant and value.numel == 1 and value.dtype in FLOATS
    return float(value.data.item()) if fits else math.nan


def count_of(x: Value, axes: tuple[int, ...]) -> float:
    """How many elements are reduced, or NaN if that is dynamic."""
    count = math.prod(x.shape[axis] for axis in axes)
    return count if isinstance(count, int) and count else math.nan


def axes_of(node: Node) -> tuple[int, ...]:
    rank, dims = node.args["self"].rank, node.args.get("dim")
    listed = (dims,) if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(axis_of(dim, rank) for dim in listed))


def lines_up(reduced: Value, x: Value, axes: tuple[int, ...]) -> bool:
    """Whether a reduction of `x` broadcasts back along the axes that it reduced."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return (1,) * (x.rank - reduced.rank) + reduced.shape == kept


class NormFinder:
    """Tracks statistics through the nodes that are not excluded. Call `add` on each in order."""

    def __init__(self, graph: Graph, excluded: Callable[[Node], object]) -> None:
        self.graph, self._excluded = graph, excluded
        self.statistics: dict[Value, Statistic] = {}

    def add(self, node: Node) -> None:
        first = node.outputs[0] if node.outputs else None
        if first is not None and first.dtype in FLOATS:
            found = self._continued(node) or statistic_op(node) or self._reduction(node)
            if found and found.is_ordinary:
                if not found.centred and (x := self._uncentred(found.source, found.axes)):
                    found = replace(found, source=x, centred=True)
                self.statistics[first] = replace(found, nodes=(*found.nodes, node))

    def producer(self, value: Value) -> Node | None:
        node = self.graph.producers.get(value)
        return None if node is None or self._excluded(node) else node

    def view(self, value: Value) -> View | None:
        return view_of(node) if (node := self.producer(value)) else None

    def unexpanded(self, value: Value) -> Value:
        view = self.view(value)
        return view.input if isinstance(view, Expand) else value

    def _same(self, a: Value, b: Value) -> bool:
        """Whether they are equal except for a cast up to float32."""
        return any(
            x is y or (isinstance(cast := self.view(x), Cast) and cast.input is y)
            for x, y in ((a, b), (b, a))
            if x is y or (x.dtype, y.dtype) == FLOATS
        )

    def mean_of(self, value: Value, depth: int = 4) -> tuple[Value, tuple[int, ...], float] | None:
        """`(x, axes, gain)` if the value is `gain * x.mean(axes)`, in some shape."""
        if not depth:
            return None
        node, view = self.producer(value), self.view(value)
        if node and node.op in _VARIANCES and value is not node.outputs[0]:
            return node.args["self"], axes_of(node), 1
        if isinstance(view, Reshape):
            return self.mean_of(view.input, depth - 1)
        if isinstance(view, Reduce) and view.function in ("mean", "sum"):
            gain = 1 if view.function == "mean" else count_of(view.input, view.axes)
            return view.input, view.axes, gain
        if isinstance(view, Binary) and view.function in ("mul", "div"):
            number = scalar_of(view.right)
            if number > 0 and (mean := self.mean_of(view.left, depth - 1)):
                return *mean[:2], mean[2] * number ** (1 if view.function == "mul" else -1)
        return None

    def _is_mean(self, value: Value, x: Value, axes: tuple[int, ...]) -> bool:
        mean = self.mean_of(value)
        return bool(mean and mean[:2] == (x, axes) and math.isclose(mean[2], 1, rel_tol=1e-6))

    def _uncentred(self, value: Value, axes: tuple[int, ...]) -> Value | None:
        """`x`, if the value is `x - x.mean(axes)`."""
        view = self.view(value)
        if isinstance(view, Binary) and view.function == "sub":
            mean = self.unexpanded(view.right)
            if self._is_mean(mean, view.left, axes) and lines_up(mean, view.left, axes):
                return view.left
        return None

    def power_base(self, value: Value) -> tuple[Value, float] | None:
        """`(x, order)` if the value is `abs(x) ** order`, for an order of 1 or 2."""
        view = self.view(value)
        if isinstance(view, Unary) and view.function in ("abs", "square"):
            x, order = view.input, 1 if view.function == "abs" else 2
        elif isinstance(view, Binary) and (
            (view.function == "mul" and view.left is view.right)
            or (view.function == "pow" and scalar_of(view.right) == 2)
        ):
            x, order = view.left, 2
        else:
            return None
        inner = self.view(x)
        is_abs = isinstance(inner, Unary) and inner.function == "abs"
        return inner.input if isinstance(inner, Unary) and is_abs else x, order

    def _reduction(self, node: Node) -> Statistic | None:
        view = view_of(node) if aten_name(node) in ("mean", "sum") else None
        if not isinstance(view, Reduce) or not (base := self.power_base(view.input)):
            return None
        gain = 1 if view.function == "mean" else count_of(view.input, view.axes)
        return Statistic(base[0], view.axes, (), order=base[1], power=base[1], gain=gain)

    def _continued(self, node: Node) -> Statistic | None:
        """The statistic after one more step of arithmetic with a number."""
        operand = next((value for value in node.values() if value in self.statistics), None)
        if operand is None:
            return None
        s, view = self.statistics[operand], view_of(node)
        if isinstance(view, Reshape) or (isinstance(view, Cast) and view.output.dtype in FLOATS):
            return s
        if isinstance(view, Unary) and view.function in _EXPONENTS:
            return _raised(s, _EXPONENTS[view.function])
        if isinstance(view, Clamp) and view.maximum is None and view.minimum is not None:
            return _floored(s, view.minimum)
        if isinstance(view, Reduce) and view.function in ("mean", "sum"):
            return _reduced_further(s, view)
        if not isinstance(view, Binary) or view.output.shape != operand.shape:
            return None
        on_left = view.left is operand
        other = view.right if on_left else view.left
        if view.function == "sub" and on_left:
            return self._minus_squared_mean(s, operand, other)
        number = scalar_of(other)
        if view.function == "pow" and on_left:
            return _raised(s, number)
        if not 0 <= number < math.inf:
            return None
        if view.function == "mul":
            return replace(s, gain=s.gain * number)
        if view.function == "div" and number:
            gain = s.gain / number if on_left else number / s.gain
            return replace(s, gain=gain, power=s.power if on_left else -s.power)
        if view.function == "maximum":
            return _floored(s, number)
        if view.function == "add" and not s.floor:
            if s.power == s.order and not s.outer_eps:
                return replace(s, inner_eps=s.inner_eps + number / s.gain)
            if s.power == 1:
                return replace(s, outer_eps=s.outer_eps + number / s.gain)
        return None

    def _minus_squared_mean(self, s: Statistic, value: Value, other: Value) -> Statistic | None:
        """The variance, written as `mean(x ** 2) - mean(x) ** 2`."""
        base = self.power_base(other)
        fits = s == Statistic(s.source, s.axes, s.nodes) and value.shape == other.shape
        if fits and base and base[1] == 2 and self._is_mean(base[0], s.source, s.axes):
            return replace(s, centred=True)
        return None

    def normalization(self, node: Node) -> Normalization | None:
        """The normalization, if the node divides a tensor by its own magnitude."""
        if not self.statistics or aten_name(node) not in ("mul", "div", "true_divide"):
            return None
        left, right, *_ = node.args.values()
        if not (isinstance(left, Value) and isinstance(right, Value)):
            return None
        if node.args.get("rounding_mode"):
            return None
        divides = name_of(node) != "mul"
        for top, scale in [(left, right)] if divides else [(left, right), (right, left)]:
            reduced = self.unexpanded(scale)
            s = self.statistics.get(reduced)
            if s and lines_up(reduced, s.source, s.axes) and s.power == (1 if divides else -1):
                inverse = _raised(s, -1) if divides else s
                if inverse and scale is not reduced:
                    inverse = replace(inverse, nodes=(*s.nodes, self.graph.producers[scale]))
                found = inverse and self._numerator(top, inverse)
                if found and node.results()[0].shape == s.source.shape:
                    return found
        return None

    def _numerator(self, top: Value, s: Statistic) -> Normalization | None:
        view = self.view(top)
        options: list[tuple[Value, Value | None]] = [(top, None)]
        if isinstance(view, Binary) and view.function == "mul":
            options += [(view.left, view.right), (view.right, view.left)]
        for x, factor in options:
            if self._same(x, s.source):
                return Normalization(s, False, factor)
            if s.centred and self._uncentred(x, s.axes) is s.source:
                return Normalization(s, True, factor)
        return None


def aten_name(node: Node) -> str:
    return name_of(node) if node.op.startswith("aten.") else ""


def statistic_op(node: Node) -> Statistic | None:
    """The first result of a variance, a standard deviation or a vector norm."""
    if node.op not in _VARIANCES and node.op not in _NORMS:
        return None
    args, x = node.args, node.args["self"]
    if x.dtype not in FLOATS or not x.rank:
        return None
    axes = axes_of(node)
    count = count_of(x, axes)
    if node.op in _VARIANCES:
        correction = args.get("correction", args.get("unbiased"))
        correction = 1 if correction is None else correction
        if not isinstance(correction, int | float) or count <= correction:
            return None
        gain = count / (count - correction) if correction else 1
        variance = Statistic(x, axes, (), centred=True, gain=gain)
        return _raised(variance, 0.5) if "std" in node.op else variance
    order = args.get("ord", args.get("p"))
    if order in (None, "fro"):
        order = 2
    elif name_of(node) == "linalg_norm" and len(axes) > 1:
        return None  # A matrix norm.
    if not isinstance(order, int | float) or not 1 <= order < math.inf or math.isnan(count):
        return None
    return Statistic(x, axes, (), order=order, power=1, gain=count ** (1 / order))


def _raised(s: Statistic, exponent: float) -> Statistic | None:
    power = s.power * exponent
    return replace(s, power=power, gain=s.gain**exponent) if abs(power) in (1, 2) else None


def _reduced_further(s: Statistic, view: Reduce) -> Statistic | None:
    """As in `x.square().sum(-1).sum(-1)`."""
    x = s.source
    if s.centred or s.power != s.order or s.inner_eps or s.outer_eps or s.floor:
        return None
    remaining = [axis for axis in range(x.rank) if axis not in s.axes]
    if view.input.rank == x.rank and lines_up(view.input, x, s.axes):
        remaining = list(range(x.rank))
    elif view.input.shape != tuple(x.shape[axis] for axis in remaining):
        return None
    axes = tuple(sorted({*s.axes, *(remaining[axis] for axis in view.axes)}))
    gain = 1 if view.function == "mean" else count_of(view.input, view.axes)
    return replace(s, axes=axes, gain=s.gain * gain)


def _floored(s: Statistic, minimum: float) -> Statistic | None:
    if s.power < 0 or not 0 <= minimum < math.inf:
        return None
    return replace(s, floor=max(s.floor, (minimum / s.gain) ** (1 / s.power)))


def as_layer(
    found: Normalization, output: Value, graph: Graph
) -> tuple[str, dict[str, object]] | None:
    """The equivalent RMS or layer norm call, unless its intermediates have other users."""
    s, x = found.statistic, found.statistic.source
    if (
        (s.order, s.outer_eps, s.floor, s.centred, found.factor) != (2, 0, 0, found.centred, None)
        or (x.dtype, output.dtype) != ("float32", "float32")
        or not math.isclose(s.gain, 1, rel_tol=1e-6)
        or s.axes != tuple(range(x.rank - len(s.axes), x.rank))
        or math.isnan(count_of(x, s.axes))
        or any(len(graph.users[value]) > 1 for node in s.nodes for value in node.results())
    ):
        return None
    args = {"input": x, "normalized_shape": x.shape[s.axes[0] :], "weight": None}
    if s.centred:
        rest = {"bias": None, "eps": s.inner_eps, "cudnn_enable": True}
        return "aten.layer_norm.default", {**args, **rest}
    return "aten.rms_norm.default", {**args, "eps": s.inner_eps}
