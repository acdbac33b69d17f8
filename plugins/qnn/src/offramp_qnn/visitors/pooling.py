"""Average and max pooling.

QNN's pooling ops pass its validator and then give wrong numbers, or crash, for many shapes. So
they get only the arguments for which random sweeps found no fault, and the rest is built from
other ops. Their ceil rounding follows PyTorch in neither size nor divisor, and is never used.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from offramp.sdk import Array, Builder, Value, ops, register_node_visitor
from offramp_qnn.visitors import emit
from offramp_qnn.visitors.emit import elementwise, require_float

# The kernel, stride and padding of the square max pools that QNN pads correctly.
_SAFE_PADDED_MAX_POOLS = {(3, 2, 1), (3, 1, 1)}
_SAFE_MAX_KERNELS = range(2, 6)


@dataclass(frozen=True)
class Axis:
    """How windows cover one spatial axis of `size` cells, giving `count` results."""

    size: int
    count: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The cells from the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def ends(self) -> tuple[int, int]:
        """The padding with which the windows fit, whatever `ceil_mode` was."""
        return self.padding, max(self.padding, self.reach - self.size - self.padding)

    @property
    def is_whole(self) -> bool:
        return self.kernel == self.size and self.count == 1 and not self.padding

    def divisors(self, count_include_pad: bool) -> Array:
        """The number of cells that PyTorch counts in each window."""
        margin = self.padding if count_include_pad else 0
        starts = np.arange(self.count) * self.stride - self.padding
        return np.minimum(starts + self.kernel, self.size + margin) - np.maximum(starts, -margin)


_Pool2d = Callable[[Value, Axis, Axis], Value]


@register_node_visitor(channels_last=True)
def average_pool(node: ops.AvgPool, graph: Builder) -> None:
    """Take the mean of whole windows over zeros, then correct it to PyTorch's divisor."""
    require_float(graph, node.input)
    axes = _axes(node, graph)
    if node.divisor is None and _pads_natively(node.input, axes):
        _native(
            graph,
            "PoolAvg2d",
            node.input,
            axes,
            node.output,
            count_pad_for_edges=node.count_include_pad,
        )
        return
    counts = [axis.divisors(node.count_include_pad) for axis in axes]
    divisors = node.divisor or functools.reduce(np.multiply.outer, counts)
    correction = np.asarray(math.prod(node.kernel) / divisors)[..., None]
    result = _in_planes(graph, node.input, axes, functools.partial(_window_mean, graph))
    if (correction != 1).any():
        result = elementwise(graph, "Multiply", result, graph.constant(correction))
    emit.copy(graph, result, node.output)


def _pads_natively(x: Value, axes: list[Axis]) -> bool:
    return (
        len(axes) == 2
        and x.fixed_shape[-1] >= 32
        and all((axis.kernel, axis.ends) == (3, (1, 1)) and axis.size >= 3 for axis in axes)
        and axes[0].stride == axes[1].stride <= 2
    )


def _window_mean(graph: Builder, x: Value, *axes: Axis) -> Value:
    if all(axis.is_whole for axis in axes):
        return graph.emit("ReduceMean", [x], _pooled(x, axes), axes=(1, 2), keep_dims=True)
    x = emit.pad_image(graph, x, [axis.ends for axis in axes])
    if any(axis.stride > 1 for axis in axes):
        x = emit.strided_slice(graph, x, {n: range(axis.reach) for n, axis in enumerate(axes, 1)})
        return _native(graph, "PoolAvg2d", x, _unpadded(axes), count_pad_for_edges=True)
    kernel, channels = [axis.kernel for axis in axes], x.fixed_shape[-1]
    weight = graph.constant(np.full((*kernel, 1, channels), 1 / math.prod(kernel)))
    return graph.emit(
        "DepthWiseConv2d",
        [x, weight, graph.constant(np.zeros(channels))],
        _pooled(x, axes),
        stride=(1, 1),
        pad_amount=((0, 0), (0, 0)),
    )


@register_node_visitor(channels_last=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    require_float(graph, node.input)
    emit.copy(graph, maxima(graph, node), node.output)


def maxima(graph: Builder, node: ops.MaxPool) -> Value:
    """The pooled input, of the input's own type."""
    graph.require(
        node.indices_output is None,
        "return_indices=True: values that round alike in fp16 could give another position",
    )
    axes = [
        dataclasses.replace(axis, dilation=dilation)
        for axis, dilation in zip(_axes(node, graph), node.dilation, strict=True)
    ]
    return _in_planes(graph, node.input, axes, functools.partial(_window_max, graph))


def _window_max(graph: Builder, x: Value, *axes: Axis) -> Value:
    dense = all(axis.dilation == 1 for axis in axes)
    if dense and all(axis.is_whole for axis in axes):
        return emit.record(graph, "ReduceMax", [x], _pooled(x, axes), axes=(1, 2), keep_dims=True)
    forms = {(axis.kernel, axis.stride, end) for axis in axes for end in axis.ends}
    if dense and len(forms) == 1 and forms <= _SAFE_PADDED_MAX_POOLS:
        return _native(graph, "PoolMax2d", x, axes)
    x = emit.pad_image(graph, x, [axis.ends for axis in axes], -math.inf)
    if dense and all(axis.kernel in _SAFE_MAX_KERNELS for axis in axes):
        return _native(graph, "PoolMax2d", x, _unpadded(axes))
    for position, axis in enumerate(axes, start=1):
        taps = [
            emit.strided_slice(graph, x, {position: emit.every(axis.stride, axis.count, start)})
            for start in emit.every(axis.dilation, axis.kernel)
        ]
        x = functools.reduce(functools.partial(elementwise, graph, "Maximum"), taps)
    return x


def _axes(node: ops.AvgPool | ops.MaxPool, graph: Builder) -> list[Axis]:
    graph.require(len(node.kernel) in (2, 3), "only 2-D and 3-D pooling")
    node.ceil_mode  # noqa: B018 (the output's sizes already reflect it)
    sizes, counts = node.input.fixed_shape[1:-1], node.output.fixed_shape[1:-1]
    return list(map(Axis, sizes, counts, node.kernel, node.stride, node.padding))


def _in_planes(graph: Builder, x: Value, axes: list[Axis], pool: _Pool2d) -> Value:
    """Apply a 2-D pool; for three axes, to each plane and then across the planes."""
    if len(axes) == 2:
        return pool(x, *axes)
    (batch, *_, channels), (depth, height, width) = x.fixed_shape, axes
    planes = graph.reshape(x, (batch * depth.size, height.size, width.size, channels))
    area = height.count * width.count
    columns = graph.reshape(pool(planes, height, width), (batch, depth.size, area, channels))
    return graph.reshape(pool(columns, depth, Axis(area, area)), _pooled(x, axes))


def _native(
    graph: Builder,
    type: str,
    x: Value,
    axes: Sequence[Axis],
    output: Value | None = None,
    **params: bool,
) -> Value:
    return emit.record(
        graph,
        type,
        [x],
        _pooled(x, axes),
        output,
        filter_size=[axis.kernel for axis in axes],
        stride=[axis.stride for axis in axes],
        pad_amount=[(axis.padding, axis.padding) for axis in axes],
        **params,
    )


def _unpadded(axes: Sequence[Axis]) -> list[Axis]:
    return [dataclasses.replace(axis, padding=0) for axis in axes]


def _pooled(x: Value, axes: Sequence[Axis]) -> tuple[int, ...]:
    return (x.fixed_shape[0], *(axis.count for axis in axes), x.fixed_shape[-1])
