"""Pooling and resizing. Both are separable, so three spatial axes take two 2-D steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.sdk import Builder, Dim, ops, register_node_visitor
from offramp_mps.visitors.convolution import flat
from offramp_mps.visitors.tensor import Tensor, pad

_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class _Step:
    """One 2-D step from `before` to `after`. `axes` are its spatial axes; None is left alone."""

    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    axes: tuple[int | None, int | None]

    def pick(self, entries: Sequence[Any], neutral: Any) -> list[Any]:
        return [neutral if axis is None else entries[axis] for axis in self.axes]

    def window(
        self, node: ops.AvgPool | ops.MaxPool, padding: Sequence[tuple[int, int]]
    ) -> dict[str, Any]:
        return {
            "kernel": self.pick(node.kernel, 1),
            "strides": self.pick(node.stride, 1),
            "dilations": self.pick(node.dilation, 1) if isinstance(node, ops.MaxPool) else (1, 1),
            "padding": flat(self.pick(padding, (0, 0))),
        }


def _steps(before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Iterator[_Step]:
    batch, channels, depth = before[:3]
    if len(before) == 3:
        yield _Step((batch, channels, 1, depth), (batch, channels, 1, after[2]), (None, 0))
    elif len(before) == 4:
        yield _Step(before, after, (0, 1))
    else:
        planes, area = (batch, channels * depth), after[3] * after[4]
        yield _Step((*planes, *before[3:]), (*planes, *after[3:]), (1, 2))
        yield _Step((batch, channels, depth, area), (*after[:3], area), (0, None))


@register_node_visitor
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    # MPSGraph's `ceilMode` disagrees with PyTorch's, so the overhang is padding instead.
    x, padding = Tensor.real(graph, node.input), node.explicit_padding
    counted = node.count_include_pad or node.divisor is not None
    if counted and node.ceil_mode and node.divisor is None:
        # The padding counts and the overhang does not.
        x = pad(x, [(size, size) for size in node.padding])
        padding, counted = tuple((0, extra) for extra in node.overhang), False
    for step in _steps(x.shape, node.output.shape):
        window = step.window(node, padding)
        x = x.reshape(step.before).op(
            "avgPooling", shape=step.after, includeZeroPad=counted, **window
        )
    if node.divisor is not None:
        x = x * (math.prod(node.kernel) / node.divisor)
    x.store(node.output)


def _max_pool(x: Tensor, node: ops.MaxPool) -> Tensor:
    for step in _steps(node.input.shape, node.output.shape):
        window = step.window(node, node.explicit_padding)
        x = x.reshape(step.before).op("maxPooling", shape=step.after, **window)
    return x.reshape(node.output.shape)


def _max_pool_with_indices(x: Tensor, node: ops.MaxPool) -> tuple[Tensor, Tensor]:
    first, *more = _steps(node.input.shape, node.output.shape)
    kind, padding = "maxPoolingReturnIndices", node.explicit_padding
    x, places = x.reshape(first.before).with_indices(
        kind, first.after, **first.window(node, padding)
    )
    for step in more:
        # The second step says which of the first step's maxima won, and so on which plane.
        x, won = x.reshape(step.before).with_indices(kind, step.after, **step.window(node, padding))
        batch, channels, depth, area = step.before
        planes = Tensor.positions(x.graph, depth) * math.prod(node.input.shape[3:])
        places = places.reshape(step.before) + planes.reshape((depth, 1))
        won = won.reshape((batch, channels, step.after[2] * area))
        places = places.reshape((batch, channels, depth * area))
        places = places.op("gatherAlongAxis", won, shape=won.shape, axis=2)
    return x.reshape(node.output.shape), places.reshape(node.output.shape)


@register_node_visitor
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    """Apple does not say what pooling makes of NaN, so a second pool finds the windows with one."""
    x = Tensor.real(graph, node.input)
    is_nan = x.op("isNaN")
    if node.indices_output is None:
        values, has_nan = _max_pool(x, node), _max_pool(is_nan.to("float32"), node) > 0
    else:
        cells = math.prod(x.shape[2:])
        graph.require(
            not isinstance(cells, int) or cells <= _EXACT_IN_FLOAT32,
            f"return_indices=True: a channel may have at most {_EXACT_IN_FLOAT32} cells",
        )
        values, places = _max_pool_with_indices(x, node)
        positions = Tensor.positions(graph, cells).to("float32").reshape(x.shape[2:])
        last_nan = _max_pool(x.like(-1).unless(is_nan, positions), node)
        has_nan = last_nan > -1
        places.unless(has_nan, last_nan.to("int32")).store(node.indices_output)
    values.unless(has_nan, math.nan).store(node.output)


def _nearest(node: ops.Resize, graph: Builder) -> Tensor:
    before, after = node.input.shape, node.output.shape
    x = Tensor(graph, node.input)
    sizes = list(zip(before[2:], after[2:], strict=True))
    if x.is_float and all(new in (old, old * 2, old * 4, old * 8) for old, new in sizes):
        for step in _steps(before, after):
            x = x.reshape(step.before).op("resizeNearest", shape=step.after)
        return x
    # At other ratios the cell that is read depends on rounding, and PyTorch's is float32.
    for axis, (old, new) in enumerate(sizes, 2):
        if old != new:
            sources = np.arange(int(new), dtype=np.float32) * np.float32(int(old) / int(new))
            x = x.take(Tensor(graph, graph.constant(sources.clip(0, int(old) - 1), "int32")), axis)
    return x


@register_node_visitor
def resize(node: ops.Resize, graph: Builder) -> None:
    if node.mode == "nearest":
        _nearest(node, graph).store(node.output)
        return
    x = Tensor.real(graph, node.input)
    for step in _steps(node.input.shape, node.output.shape):
        x = x.reshape(step.before)
        for axis in (2, 3):
            # Aligned corners would make MPSGraph divide by zero for an output of one cell.
            if node.align_corners and step.after[axis] == 1:
                x = x.slice(axis, 0, 1)
        x = x.op("resizeBilinear", shape=step.after, alignCorners=node.align_corners)
    x.store(node.output)
