"""Max and average pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from offramp.sdk import Builder, Dim, ops, register_node_visitor
from offramp_xnnpack.visitors.convolution import sides
from offramp_xnnpack.visitors.tensor import INF, Tensor

# Pooling adds in sequence. Larger windows that tile the image become a reduction, which does not.
_MAX_WINDOW = 256


class Axis(NamedTuple):
    """How windows move along one spatial axis. Padded pixels do not count."""

    size: Dim
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)


def axes_of(node: ops.AvgPool | ops.MaxPool, graph: Builder, dilation: Sequence[int]) -> list[Axis]:
    if node.ceil_mode and any(not isinstance(n, int) for n in node.input.shape[1:-1]):
        # This much rounds up at every size, provided that no window starts in the padding.
        beyond = tuple(stride - 1 for stride in node.stride)
        for kernel, step, pad, extra in zip(
            node.kernel, dilation, node.padding, beyond, strict=True
        ):
            graph.require(
                pad + extra <= (kernel - 1) * step,
                "ceil_mode=True on a dynamic size: stride plus padding must not exceed the window",
            )
    else:
        beyond = node.overhang
    padding = [(pad, pad + extra) for pad, extra in zip(node.padding, beyond, strict=True)]
    return list(map(Axis, node.output.shape[1:-1], node.kernel, node.stride, dilation, padding))


def pool(x: Tensor, name: str, axes: Sequence[Axis]) -> Tensor:
    if len(axes) == 1:
        row = pool(x.reshape((x.shape[0], 1, *x.shape[1:])), name, [Axis(1), *axes])
        return row.reshape(x.resized(1, axes[0].size))
    if len(axes) == 3:  # Windows are boxes: pool each plane, then across the planes.
        batch, depth, height, width, channels = x.shape
        planes = pool(x.reshape((batch * depth, height, width, channels)), name, axes[1:])
        area = axes[1].size * axes[2].size
        x = pool(planes.reshape((batch, depth, area, channels)), name, [axes[0], Axis(area)])
        return x.reshape((batch, *(axis.size for axis in axes), channels))
    size, kernel, stride, dilation, padding = zip(*axes, strict=True)
    if kernel == (1, 1):
        return x.slice(1, 0, size[0], stride[0]).slice(2, 0, size[1], stride[1])
    attributes: dict[str, Any] = {"kernel": kernel, "stride": stride, "padding": sides(padding)}
    if name == "max_pooling_2d":
        attributes["dilation"] = dilation
        if dilation != (1, 1):
            # XNNPACK pads with the nearest pixel, which a dilated window may not contain.
            x = x.pad(dict(enumerate(padding, 1)), -INF)
            attributes["padding"] = 0, 0, 0, 0
    return x.op(name, shape=(x.shape[0], *size, x.shape[3]), **attributes)


@register_node_visitor(channels_last=True)
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    """XNNPACK's drops NaN, so a second pooling finds the windows that hold one."""
    x, axes = Tensor.of(graph, node.input), axes_of(node, graph, node.dilation)
    # -1 for a number, and 0 for NaN. ExecuTorch has no sign, but XNNPACK's exp of NaN is 0 too.
    marks = x.nan_or_zero().op("exp") * -1 if graph.for_pte else x.clamp(-1, -1).op("sign")
    (pool(x, "max_pooling_2d", axes) + 0 / pool(marks, "max_pooling_2d", axes)).store(node.output)


def _average(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    tiles = [size for axis in axes for size in (axis.size, axis.kernel)]
    if all(
        axis.padding == (0, 0)
        and axis.size * axis.kernel == size
        and (axis.size == 1 or axis.stride == axis.kernel)
        for axis, size in zip(axes, x.shape[1:-1], strict=True)
    ):
        if all(axis.size == 1 for axis in axes):
            return x.reduce("mean", range(1, x.rank - 1))
        if len(axes) < 3 and math.prod(axis.kernel for axis in axes) > _MAX_WINDOW:
            x = x.reshape((x.shape[0], *tiles, x.shape[-1]))
            return x.reduce("mean", range(2, x.rank - 1, 2))
    # XNNPACK's gives -inf in place of NaN, and only then do these two have the same infinity.
    return (pool(x, "average_pooling_2d", axes) - pool(x * -1, "average_pooling_2d", axes)) * 0.5


@register_node_visitor(channels_last=True)
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    axes = axes_of(node, graph, (1,) * len(node.kernel))
    if node.count_include_pad or node.divisor is not None:
        # XNNPACK never counts its own padding, so turn what must count into zeros.
        for position, axis in enumerate(axes):
            before, after = axis.padding
            counted = before if node.divisor is None else after
            axes[position] = axis._replace(padding=(0, after - counted))
            x = x.pad({position + 1: (before, counted)})
    x = _average(x, axes)
    if node.divisor not in (None, math.prod(node.kernel)):
        x = x * (math.prod(node.kernel) / node.divisor)
    x.store(node.output)
