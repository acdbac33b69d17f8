"""Reductions, running sums and softmax."""

from collections.abc import Sequence

from offramp.sdk import Builder, ops, register_node_visitor
from offramp_xnnpack.visitors import functions
from offramp_xnnpack.visitors.tensor import Tensor


def _extreme(x: Tensor, name: str, axes: Sequence[int]) -> Tensor:
    # XNNPACK's drops NaN.
    return x.reduce(name, axes) - x.nan_or_zero().reduce("sum", axes)


def _product(x: Tensor, axis: int) -> Tensor:
    while (size := int(x.shape[axis])) > 1:
        half = (size + 1) // 2
        rest = x.slice(axis, half, size - half).pad({axis: (0, size % 2)}, 1.0)
        x = x.slice(axis, 0, half) * rest
    return x


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    match node.function:
        case "sum" | "mean":
            x = x.reduce(node.function, node.axes)
        case "max" | "min":
            x = _extreme(x, node.function, node.axes)
        case "any" | "all":
            x = x.reduce("max" if node.function == "any" else "min", node.axes)
        case "prod":
            for axis in node.axes:
                x = _product(x, axis)
    (x if node.keepdim else x.reshape(node.output.shape)).store(node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    """A log-step scan. A matmul by a triangular matrix would spread an infinity backwards."""
    x, axis = Tensor.of(graph, node.input), node.axis
    size = int(x.shape[axis])
    for power in range((size - 1).bit_length()):
        x = x + x.slice(axis, 0, size - 2**power).pad({axis: (2**power, 0)})
    (x + 0).store(node.output)  # PyTorch's sum starts at +0.0, so it is never -0.0.


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    x, axis = Tensor.of(graph, node.input), node.axis
    if node.log:
        x = x - x.reduce("max", [axis])
        x = x - functions.log((x.op("exp") + x.nan_or_zero()).reduce("sum", [axis]))
    elif axis == x.rank - 1:
        x = x.op("softmax")
    else:
        x = x.around(axis).permute((0, 2, 1)).op("softmax").permute((0, 2, 1))
    x.store(node.output)
