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
from typing import Any

import numpy as np

from offramp.sdk import Array, Builder, ops, register_node_visitor
from offramp_qnn.visitors.tensor import Tensor, every, require_float

# The kernel, stride and padding of the square max pools that QNN pads correctly.
_SAFE_PADDED_MAX_POOLS = {(3, 2, 1), (3, 1, 1)}
_SAFE_MAX_KERNELS = range(2, 6)


@dataclass(frozen=True)
class Axis:
    """How windows cover one spatial axis of `size` elements, giving `count` results."""

    size: int
    count: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The elements from the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def ends(self) -> tuple[int, int]:
        """The padding with which the windows fit, whatever `ceil_mode` was."""
        return self.padding, max(self.padding, self.reach - self.size - self.padding)

    @property
    def is_global(self) -> bool:
        return self.kernel == self.size and self.count == 1 and not self.padding

    def divisors(self, count_include_pad: bool) -> Array:
        """The number of elements that PyTorch counts in each window."""
        margin = self.padding if count_include_pad else 0
        starts = np.arange(self.count) * self.stride - self.padding
        return np.minimum(starts + self.kernel, self.size + margin) - np.maximum(starts, -margin)


_Pool2d = Callable[[Tensor, Axis, Axis], Tensor]


@register_node_visitor(channels_last=True)
def average_pool(node: ops.AvgPool, graph: Builder) -> None:
    """Take the mean of whole windows over zeros, then correct it to PyTorch's divisor."""
    x, axes = require_float(graph, node.input), _axes(node, graph)
    if node.divisor is None and _pads_natively(x, axes):
        x = _native("PoolAvg2d", x, axes, count_pad_for_edges=node.count_include_pad)
        x.store(node.output)
        return
    counts = [axis.divisors(node.count_include_pad) for axis in axes]
    divisors = node.divisor or functools.reduce(np.multiply.outer, counts)
    correction = np.asarray(math.prod(node.kernel) / divisors)[..., None]
    result = _in_planes(x, axes, _window_mean)
    if (correction != 1).any():
        result = result * Tensor(graph, graph.constant(correction))
    result.copy_to(node.output)


def _pads_natively(x: Tensor, axes: list[Axis]) -> bool:
    return (
        len(axes) == 2
        and x.sizes[-1] >= 32
        and all((axis.kernel, axis.ends) == (3, (1, 1)) and axis.size >= 3 for axis in axes)
        and axes[0].stride == axes[1].stride <= 2
    )


def _window_mean(x: Tensor, *axes: Axis) -> Tensor:
    if all(axis.is_global for axis in axes):
        return x.reduce("mean", (1, 2))
    x = x.pad_image([axis.ends for axis in axes])
    if any(axis.stride > 1 for axis in axes):
        x = x.strided_slice({n: range(axis.reach) for n, axis in enumerate(axes, 1)})
        return _native("PoolAvg2d", x, _unpadded(axes), count_pad_for_edges=True)
    kernel, channels = [axis.kernel for axis in axes], x.sizes[-1]
    weight, bias = np.full((*kernel, 1, channels), 1 / math.prod(kernel)), np.zeros(channels)
    operands = (Tensor(x.graph, x.graph.constant(data)) for data in (weight, bias))
    shape, padding = _pooled(x, axes), ((0, 0), (0, 0))
    return x.op("DepthWiseConv2d", *operands, shape=shape, stride=(1, 1), pad_amount=padding)


@register_node_visitor(channels_last=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    require_float(graph, node.input)
    max_pooled(graph, node).copy_to(node.output)


def max_pooled(graph: Builder, node: ops.MaxPool) -> Tensor:
    """The pooled input, with the input's dtype and qparams."""
    graph.require(
        node.indices_output is None,
        "return_indices=True: values that round alike in fp16 could give another position",
    )
    axes = [
        dataclasses.replace(axis, dilation=dilation)
        for axis, dilation in zip(_axes(node, graph), node.dilation, strict=True)
    ]
    return _in_planes(Tensor(graph, node.input), axes, _window_max)


def _window_max(x: Tensor, *axes: Axis) -> Tensor:
    dense = all(axis.dilation == 1 for axis in axes)
    if dense and all(axis.is_global for axis in axes):
        return x.reduce("max", (1, 2))
    forms = {(axis.kernel, axis.stride, end) for axis in axes for end in axis.ends}
    if dense and len(forms) == 1 and forms <= _SAFE_PADDED_MAX_POOLS:
        return _native("PoolMax2d", x, axes)
    x = x.pad_image([axis.ends for axis in axes], -math.inf)
    if dense and all(axis.kernel in _SAFE_MAX_KERNELS for axis in axes):
        return _native("PoolMax2d", x, _unpadded(axes))
    for position, axis in enumerate(axes, start=1):
        taps = [
            x.strided_slice({position: every(axis.stride, axis.count, start)})
            for start in every(axis.dilation, axis.kernel)
        ]
        x = functools.reduce(Tensor.maximum, taps)
    return x


def _axes(node: ops.AvgPool | ops.MaxPool, graph: Builder) -> list[Axis]:
    graph.require(len(node.kernel) in (2, 3), "only 2-D and 3-D pooling")
    _ = node.ceil_mode  # The output's sizes already reflect it.
    sizes, counts = node.input.fixed_shape[1:-1], node.output.fixed_shape[1:-1]
    return list(map(Axis, sizes, counts, node.kernel, node.stride, node.padding))


def _in_planes(x: Tensor, axes: list[Axis], pool: _Pool2d) -> Tensor:
    """Apply a 2-D pool; for three axes, to each plane and then across the planes."""
    if len(axes) == 2:
        return pool(x, *axes)
    (batch, *_, channels), (depth, height, width) = x.sizes, axes
    planes = x.reshape((batch * depth.size, height.size, width.size, channels))
    area = height.count * width.count
    columns = pool(planes, height, width).reshape((batch, depth.size, area, channels))
    return pool(columns, depth, Axis(area, area)).reshape(_pooled(x, axes))


def _native(type: str, x: Tensor, axes: Sequence[Axis], **params: Any) -> Tensor:
    return x.op(
        type,
        shape=_pooled(x, axes),
        filter_size=[axis.kernel for axis in axes],
        stride=[axis.stride for axis in axes],
        pad_amount=[(axis.padding, axis.padding) for axis in axes],
        **params,
    )


def _unpadded(axes: Sequence[Axis]) -> list[Axis]:
    return [dataclasses.replace(axis, padding=0) for axis in axes]


def _pooled(x: Tensor, axes: Sequence[Axis]) -> tuple[int, ...]:
    return (x.sizes[0], *(axis.count for axis in axes), x.sizes[-1])
