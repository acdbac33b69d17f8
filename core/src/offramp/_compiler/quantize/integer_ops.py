"""Which ops, other than layers, a static scheme runs on integers, and what their scales must be."""

from collections.abc import Iterable, Mapping

import numpy as np

from offramp._compiler.quantize.ranges import covering, is_mask, per_tensor, real_range
from offramp._ir.graph import Node
from offramp._ir.quantization import Quantization
from offramp._ir.values import Value
from offramp._ir.views import movement
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Unary
from offramp._ir.views.layers import Conv, Linear, MatMul, MaxPool
from offramp._ir.views.movement import Concat, Expand, Pad, Permute, Reshape, Slice
from offramp._ir.views.reduction import Softmax
from offramp._plugin.backend import Scheme

_ARITHMETIC = ("add", "sub", "mul", "div")
_COPIES = (Expand, Slice, movement.Select, movement.Flip, movement.PixelShuffle)


def runs_on_integers(node: Node, view: View | None, scheme: Scheme) -> bool:
    if view is None or len(node.results()) != 1:
        return False
    if scheme.integer_only:
        return (
            not isinstance(view, Conv | Linear)
            and "output" in view._fields()
            and bool(node.operands())
            and all(value.dtype == "float32" for value in node.runtime_values())
            and not any(is_mask(*_limits(value)) for value in constants_of(node, view))
        )
    if isinstance(view, Binary):
        return view.function == "add" and not (view.left.is_constant or view.right.is_constant)
    if isinstance(view, Concat):
        return scheme.shared_scales and not any(value.is_constant for value in view.inputs)
    if isinstance(view, Pad):
        return view.mode == "constant" and view.value == 0
    return keeps_scale(view, scheme) or fixed_range(view, scheme) is not None


def keeps_scale(view: View | None, scheme: Scheme) -> bool:
    """Whether the op passes integers on unchanged, so that its result has its input's scale."""
    if isinstance(view, Pad):
        return view.value == 0
    is_copy = scheme.integer_only and isinstance(view, _COPIES)
    return is_copy or isinstance(view, MaxPool | Permute | Reshape)


def is_identity(view: View | None) -> bool:
    if isinstance(view, Permute):
        return view.axes == tuple(range(view.input.rank))
    return isinstance(view, Reshape | Slice | Expand) and view.input.shape == view.output.shape


def shares_scale(view: View | None, scheme: Scheme) -> bool:
    is_sum = isinstance(view, Binary) and view.function in ("add", "sub")
    return scheme.shared_scales and (is_sum or isinstance(view, Concat))


def fixed_range(view: View | None, scheme: Scheme) -> Quantization | None:
    """The qparams of a result that lies in [0, 1] or [-1, 1]. The scale is a power of two."""
    function = view.function if isinstance(view, Unary) else None
    is_softmax = isinstance(view, Softmax) and not view.log
    if not (scheme.fixed_ranges and view and (is_softmax or function in ("sigmoid", "tanh"))):
        return None
    dtype, rank = str(scheme.activations), view._results()[0].rank
    limits = np.iinfo(dtype)
    levels = 2**limits.bits
    if function == "tanh" or scheme.symmetric_activations:
        return per_tensor(2 / levels, limits.min + levels // 2, dtype, rank)
    return per_tensor(1 / levels, limits.min, dtype, rank)


def is_arithmetic(view: View | None) -> bool:
    return isinstance(view, Binary) and view.function in _ARITHMETIC


def constants_of(node: Node, view: View | None) -> list[Value]:
    """The constant operands that are quantized as activations are. In arithmetic, numbers too."""
    if not isinstance(view, Binary | Concat | MatMul):
        return []
    is_exponent = isinstance(view, Binary) and view.function == "pow"
    values = view._operands() if is_arithmetic(view) else [] if is_exponent else node.values()
    return [v for v in dict.fromkeys(values) if v.is_constant and v.dtype == "float32" and v.numel]


def _limits(constant: Value) -> tuple[float, float]:
    return float(constant.data.min()), float(constant.data.max())


def constant_range(constant: Value, scheme: Scheme) -> Quantization:
    return covering(*_limits(constant), scheme, constant.rank)


def constrained(
    ranges: Mapping[Value, Quantization],
    views: Mapping[Node, View | None],
    ends: Mapping[Node, Value],
    scheme: Scheme,
) -> dict[Value, Quantization]:
    """The calibrated ranges, with the scheme's fixed ranges and shared scales applied.

    `ends` has the nodes that run on integers, in order, each with its quantized result.
    """
    dtype = str(scheme.activations)
    fixed = {
        value: qparams
        for node, view in views.items()
        if (qparams := fixed_range(view, scheme)) and (value := node.results()[0]) in ranges
    }
    # Values that must have one scale have the same list here.
    groups = {value: [value] for value in ranges}
    limits = {v: [real_range(q, scheme)] for v, q in {**ranges, **fixed}.items()}

    def join(end: Value, operands: Iterable[Value]) -> None:
        for operand in operands:
            if operand in fixed:  # It keeps its range, and is requantized for this op.
                limits[end] += limits[operand]
            elif (other := groups[operand]) is not groups[end]:
                groups[end] += other
                groups.update(dict.fromkeys(other, groups[end]))

    for node, end in ends.items():
        view, operands = views[node], node.operands()
        if shares_scale(view, scheme):
            join(end, operands)
            limits[end] += map(_limits, constants_of(node, view))
        elif keeps_scale(view, scheme) and operands[0] in fixed:
            fixed[end], limits[end] = fixed[operands[0]], limits[operands[0]]
        elif keeps_scale(view, scheme):
            join(end, operands)
    result = dict(ranges)
    for group in {id(group): group for group in groups.values() if len(group) > 1}.values():
        lows, highs = zip(*(pair for value in group for pair in limits[value]), strict=True)
        result |= {value: covering(min(lows), max(highs), scheme, value.rank) for value in group}
    for value, q in fixed.items():
        result[value] = per_tensor(q.scale.item(), q.zero_point.item(), dtype, value.rank)
    return result
