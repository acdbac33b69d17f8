"""Moves permutes past other ops, so that inverse pairs meet and cancel.

    permute -> relu -> permute back        becomes        relu

Each function takes a view and an `order`, and gives the same computation on `x.permute(order)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from offramp._ir.dims import Dim, Shape
from offramp._ir.values import Value
from offramp._ir.views.base import View
from offramp._ir.views.elementwise import Binary, Cast, Clamp, Compare, Elu, LeakyRelu, Unary, Where
from offramp._ir.views.movement import Concat, Pad, Slice, Split
from offramp._ir.views.quantized import Dequantize, Quantize
from offramp._ir.views.reduction import Reduce, Softmax

Order = tuple[int, ...]

_ELEMENTWISE = (Unary, Clamp, LeakyRelu, Elu, Binary, Compare, Where, Cast, Quantize, Dequantize)
SINKABLE = (*_ELEMENTWISE, Concat, Pad, Slice, Split, Reduce, Softmax)


def moves_data(shape: Shape, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved != sorted(moved)


def reordered_fields(view: Any, order: Order) -> dict[str, Any] | None:
    """The view's axis arguments after the permute, or None if engines do better without it."""
    if isinstance(view, Softmax) and order[-1] != view.axis:
        return None
    if isinstance(view, Pad):
        padding = tuple(view.padding[axis] for axis in order)
        return {"padding": padding} if view.mode == "constant" else None
    if isinstance(view, Reduce):
        return {"axes": tuple(sorted(order.index(axis) for axis in view.axes))}
    return {} if isinstance(view, _ELEMENTWISE) else {"axis": order.index(view.axis)}


def result_order(view: View, order: Order) -> Order:
    """The order in which the view's results come out."""
    if not isinstance(view, Reduce) or view.keepdim:
        return order
    kept = [axis for axis in order if axis not in view.axes]
    return tuple(sorted(kept).index(axis) for axis in kept)


def reshape_order(before: Shape, after: Shape, order: Order) -> Order | None:
    """The order of a reshape's result, if the axes that it merges are still side by side."""
    sources = [axis for axis, size in enumerate(before) if size != 1]
    targets = [axis for axis, size in enumerate(after) if size != 1]
    stored = [axis for axis in order if before[axis] != 1]
    groups: list[tuple[int, list[int]]] = []
    while sources and targets:
        counts = _matching_prefixes([before[a] for a in sources], [after[a] for a in targets])
        if counts is None:
            return None
        start, merged = stored.index(sources[0]), sources[: counts[0]]
        if stored[start : start + len(merged)] != merged:
            return None
        groups.append((start, targets[: counts[1]]))
        sources, targets = sources[counts[0] :], targets[counts[1] :]
    if sources or targets:
        return None
    ones = [axis for axis, size in enumerate(after) if size == 1]
    return (*ones, *(axis for _, group in sorted(groups) for axis in group))


def _matching_prefixes(left: list[Dim], right: list[Dim]) -> tuple[int, int] | None:
    products: dict[Dim, int] = {math.prod(right[:n]): n for n in range(len(right), 0, -1)}
    for count in range(1, len(left) + 1):
        if math.prod(left[:count]) in products:
            return count, products[math.prod(left[:count])]
    return None


def map_values(view: View, function: Callable[[Value], Value]) -> dict[str, Any]:
    """The view's tensor fields, with `function` applied to each value."""
    return {
        name: function(item) if isinstance(item, Value) else tuple(map(function, item))
        for name, item in view._fields().items()
        if isinstance(item, Value) or name in ("inputs", "outputs")
    }
