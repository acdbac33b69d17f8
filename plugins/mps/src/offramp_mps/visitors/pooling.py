"""Pooling. It is separable, so three spatial axes take two 2-D steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from offramp.sdk import Builder, Dim, ops, register_node_visitor
from offramp_mps.visitors.convolution import flat_padding
from offramp_mps.visitors.tensor import Tensor, pad

_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Step2d:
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
            "padding": flat_padding(self.pick(padding, (0, 0))),
        }


def steps_2d(before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Iterator[Step2d]:
    batch, channels, depth = before[:3]
    if len(before) == 3:
        yield Step2d((batch, channels, 1, depth), (batch, channels, 1, after[2]), (None, 0))
    elif len(before) == 4:
        yield Step2d(before, after, (0, 1))
    else:
        planes, area = (batch, channels * depth), after[3] * after[4]
        yield Step2d((*planes, *before[3:]), (*planes, *after[3:]), (1, 2))
        yield Step2d((batch, channels, depth, area), (*after[:3], area), (0, None))


@register_node_visitor
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    # MPSGraph's `ceilMode` disagrees with PyTorch's, so add trailing padding instead.
    x, padding = Tensor.floating(graph, node.input), node.explicit_padding
    counted = node.count_include_pad or node.divisor is not None
    if counted and node.ceil_mode and node.divisor is None:
        # The divisor counts the padding, but not the extra that `ceil_mode` adds.
        x = pad(x, [(size, size) for size in node.padding])
        padding, counted = tuple((0, extra) for extra in node.overhang), False
    for step in steps_2d(x.shape, node.output.shape):
        window = step.window(node, padding)
        x = x.reshape(step.before).op(
            "avgPooling", shape=step.after, includeZeroPad=counted, **window
        )
    if node.divisor is not None:
        x = x * (math.prod(node.kernel) / node.divisor)
    x.store(node.output)


def _max_pool(x: Tensor, node: ops.MaxPool) -> Tensor:
    for step in steps_2d(node.input.shape, node.output.shape):
        window = step.window(node, node.explicit_padding)
        x = x.reshape(step.before).op("maxPooling", shape=step.after, **window)
    return x.reshape(node.output.shape)


def _max_pool_with_indices(x: Tensor, node: ops.MaxPool) -> tuple[Tensor, Tensor]:
    first, *more = steps_2d(node.input.shape, node.output.shape)
    kind, padding = "maxPoolingReturnIndices", node.explicit_padding
    x, indices = x.reshape(first.before).with_indices(
        kind, first.after, **first.window(node, padding)
    )
    for step in more:
        # The second step picks among the first step's maxima, which gives the depth index.
        x, winners = x.reshape(step.before).with_indices(
            kind, step.after, **step.window(node, padding)
        )
        batch, channels, depth, area = step.before
        planes = Tensor.arange(x.graph, depth) * math.prod(node.input.shape[3:])
        indices = indices.reshape(step.before) + planes.reshape((depth, 1))
        winners = winners.reshape((batch, channels, step.after[2] * area))
        indices = indices.reshape((batch, channels, depth * area))
        indices = indices.op("gatherAlongAxis", winners, shape=winners.shape, axis=2)
    return x.reshape(node.output.shape), indices.reshape(node.output.shape)


@register_node_visitor
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    """MPSGraph's pooling of NaN is undocumented, so a second pool finds the windows with one."""
    x = Tensor.floating(graph, node.input)
    is_nan = x.unary("isnan")
    if node.indices_output is None:
        values, has_nan = _max_pool(x, node), _max_pool(is_nan.to("float32"), node) > 0
    else:
        numel = math.prod(x.shape[2:])
        graph.require(
            not isinstance(numel, int) or numel <= _EXACT_IN_FLOAT32,
            f"return_indices=True: a channel may have at most {_EXACT_IN_FLOAT32} elements",
        )
        values, indices = _max_pool_with_indices(x, node)
        positions = Tensor.arange(graph, numel).to("float32").reshape(x.shape[2:])
        last_nan = _max_pool(positions.where(is_nan, -1), node)
        has_nan = last_nan > -1
        indices.masked_fill(has_nan, last_nan.to("int32")).store(node.indices_output)
    values.masked_fill(has_nan, math.nan).store(node.output)
