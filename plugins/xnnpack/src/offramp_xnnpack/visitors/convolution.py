"""Convolutions. XNNPACK has the 2-D ones with constant weights; the rest are built on those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from offramp.sdk import Builder, Dim, Value, ops, register_node_visitor
from offramp_xnnpack.visitors.movement import flipped
from offramp_xnnpack.visitors.tensor import Tensor

_MAX_SLICES = 256


@dataclass(frozen=True)
class Geometry:
    """Each tuple has an entry per spatial axis. `size` is the output's."""

    size: tuple[Dim, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, node: ops.Conv | ops.ConvTranspose) -> Self:
        return cls(node.output.shape[1:-1], node.stride, node.padding, node.dilation, node.groups)

    def unsqueezed(self) -> Self:
        """With a first spatial axis of size 1."""
        padding = (0, 0), *self.padding
        return type(self)(
            (1, *self.size), (1, *self.stride), padding, (1, *self.dilation), self.groups
        )

    def taps(self, x: Tensor, axis: int, kernel: Dim) -> list[Tensor]:
        """The input slice that each kernel position reads along one spatial axis."""
        x = x.pad({axis + 1: self.padding[axis]})
        starts = (tap * self.dilation[axis] for tap in range(kernel))
        return [x.slice(axis + 1, start, self.size[axis], self.stride[axis]) for start in starts]


def sides(padding: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """XNNPACK's order: top, right, bottom, left."""
    (top, bottom), (left, right) = padding
    return top, right, bottom, left


@register_node_visitor(channels_last=True)
def conv(node: ops.Conv, graph: Builder) -> None:
    weight = Tensor.of(graph, node.weight).permute((0, *range(2, node.weight.rank), 1))
    _convolve(Tensor.of(graph, node.input), weight, node.bias, Geometry.of(node)).store(node.output)


def _convolve(x: Tensor, weight: Tensor, bias: Value | None, geometry: Geometry) -> Tensor:
    """`weight` is (out, *kernel, in / groups)."""
    biases = [] if bias is None else [Tensor.of(x.graph, bias)]
    if not weight.is_constant:
        return sum(biases, _as_matmul(x, weight, geometry))
    if bias is not None and not bias.is_constant:
        return sum(biases, _convolve(x, weight, None, geometry))
    if x.rank == 3:
        row, kernel = (t.reshape((t.shape[0], 1, *t.shape[1:])) for t in (x, weight))
        return _convolve(row, kernel, bias, geometry.unsqueezed())
    if x.rank == 5:
        return _by_planes(x, weight, bias, geometry)
    return x.op(
        "convolution_2d",
        weight,
        *biases,
        shape=(x.shape[0], *geometry.size, weight.shape[0]),
        padding=sides(geometry.padding),
        stride=geometry.stride,
        dilation=geometry.dilation,
        groups=geometry.groups,
    )


def _by_planes(x: Tensor, weight: Tensor, bias: Value | None, geometry: Geometry) -> Tensor:
    """A 3-D convolution is the sum of a 2-D one for each plane of the kernel."""
    outputs, depth, *rest = weight.shape
    flat = replace(
        geometry,
        size=geometry.size[1:],
        stride=geometry.stride[1:],
        padding=geometry.padding[1:],
        dilation=geometry.dilation[1:],
    )

    def plane(tap: int, seen: Tensor) -> Tensor:
        kernel = x.graph.derive(lambda w: w[:, tap], [weight.value], (outputs, *rest))
        images = seen.reshape((math.prod(seen.shape[:2]), *seen.shape[2:]))
        return _convolve(images, Tensor.of(x.graph, kernel), None if tap else bias, flat)

    planes = map(plane, range(depth), geometry.taps(x, 0, depth))
    return sum(planes, next(planes)).reshape((x.shape[0], *geometry.size, outputs))


def _as_matmul(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """For weights that are computed at run time: im2col, then a matmul."""
    outputs, *kernel, inputs = weight.shape
    x.graph.require(
        sum(kernel) <= _MAX_SLICES,
        f"a kernel computed at run time may have sides that add up to {_MAX_SLICES} at most",
    )
    for axis in reversed(range(len(kernel))):
        x = Tensor.concat(geometry.taps(x, axis, kernel[axis]), x.rank - 1)
    groups, pixels, taps = geometry.groups, math.prod(x.shape[:-1]), math.prod(kernel)
    rows = x.reshape((pixels, taps, groups, inputs)).permute((2, 0, 1, 3))
    product = rows.reshape((groups, pixels, taps * inputs)).op(
        "batch_matrix_multiply",
        weight.reshape((groups, outputs // groups, taps * inputs)),
        shape=(groups, pixels, outputs // groups),
        transpose_b=True,
    )
    return product.permute((1, 0, 2)).reshape((*x.shape[:-1], outputs))


@register_node_visitor(channels_last=True)
def conv_transpose(node: ops.ConvTranspose, graph: Builder) -> None:
    graph.require(node.input.rank > 3, "XNNPACK has no 1-D convolution")
    x, groups = Tensor.of(graph, node.input), node.groups
    inputs, outputs, *kernel = node.weight.shape
    weight = Tensor.of(graph, node.weight).reshape((groups, inputs // groups, outputs, *kernel))
    weight = weight.permute((0, 2, *range(3, weight.rank), 1))
    weight = weight.reshape((groups * outputs, *kernel, inputs // groups))
    parameters = [weight] if node.bias is None else [weight, Tensor.of(graph, node.bias)]
    adjustable = all(map(int.__lt__, node.output_padding, node.stride))
    if x.rank == 4 and adjustable and all(tensor.is_constant for tensor in parameters):
        x.op(
            "deconvolution_2d",
            *parameters,
            shape=node.output.shape,
            padding=sides(node.padding),
            adjustment=node.output_padding,
            stride=node.stride,
            dilation=node.dilation,
            groups=groups,
        ).store(node.output)
        return

    # Otherwise it is a plain convolution of the zero-dilated input, with the kernel flipped.
    for axis, (stride, (before, after)) in enumerate(
        zip(node.stride, node.padding, strict=True), 1
    ):
        size, reach = x.shape[axis], (int(kernel[axis - 1]) - 1) * node.dilation[axis - 1]
        spread = x.around(axis, size, 1).pad({2: (0, stride - 1)})
        x = spread.reshape(x.resized(axis, size * stride))
        head, tail = reach - before, reach - after + node.output_padding[axis - 1] - stride + 1
        x = x.pad({axis: (max(head, 0), max(tail, 0))})
        x = x.slice(axis, max(-head, 0), size * stride + head + tail)
        weight = flipped(weight, axis)
    ones = (1,) * len(kernel)
    geometry = Geometry(node.output.shape[1:-1], ones, ((0, 0),) * len(ones), node.dilation, groups)
    _convolve(x, weight, node.bias, geometry).store(node.output)
