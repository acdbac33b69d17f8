"""Convolutions, matmuls, pooling, norms and reductions."""

import math
from collections.abc import Sequence
from typing import Any

from offramp.sdk import Builder, Dim, Sym, Value, ops, register_node_visitor
from offramp_openvino.visitors.tensor import Tensor

# OpenVINO keeps one running float32 sum. Longer sums are taken in stages of `_BLOCK` terms.
_LONGEST_SUM, _BLOCK = 2048, 64
# MVN's sums are vectorized, and its input is centered first.
_LONGEST_NORM = 1 << 16
_DEEPEST_PRODUCT = 1 << 15
_REDUCE = {"max": "ReduceMax", "min": "ReduceMin", "mean": "ReduceMean", "prod": "ReduceProd"}
_REDUCE |= {"sum": "ReduceSum", "all": "ReduceLogicalAnd", "any": "ReduceLogicalOr"}


def _window(
    stride: Sequence[int], padding: Sequence[tuple[int, int]], **others: Any
) -> dict[str, Any]:
    before, after = zip(*padding, strict=True)
    return {"strides": stride, "pads_begin": before, "pads_end": after, **others}


def _affine(x: Tensor, weight: Value | None, bias: Value | None, axis: int = -1) -> Tensor:
    """Times `weight` and plus `bias`, whose last axis is `axis`."""
    for function, value in (("mul", weight), ("add", bias)):
        if value is not None:
            shape = (*value.shape, *(1,) * (x.rank - 1 - axis % x.rank))
            x = x.binary(function, Tensor.of(x.graph, value).reshape(shape).with_rank(x.rank))
    return x


@register_node_visitor
def conv(node: ops.Conv | ops.ConvTranspose, graph: Builder) -> None:
    x, weight, type = Tensor.of(graph, node.input), Tensor.of(graph, node.weight), "Convolution"
    first, *rest = node.weight.fixed_shape
    graph.require(x.shape[1] == int(x.shape[1]), "the number of channels must be fixed")
    window = _window(node.stride, node.padding, dilations=node.dilation)
    if isinstance(node, ops.ConvTranspose):
        type, window["output_padding"] = "ConvolutionBackpropData", node.output_padding
    if node.groups > 1:
        type, weight = f"Group{type}", weight.reshaped((node.groups, first // node.groups, *rest))
    y = x.op(type, weight, shape=node.output.shape, **window)
    _affine(y, None, node.bias, 1).store(node.output)


def _product(a: Tensor, b: Tensor, shape: Sequence[Dim], transposed: bool) -> Tensor:
    depth = a.shape[-1]
    if isinstance(depth, Sym) or depth <= _DEEPEST_PRODUCT:
        return a.op("MatMul", b, shape=shape, transpose_b=transposed)
    step, axis = max(_LONGEST_SUM, -(-depth // _BLOCK)), -1 if transposed else -2
    runs = [(start, min(step, depth - start)) for start in range(0, depth, step)]
    parts = [_product(a.slice(-1, *n), b.slice(axis, *n), shape, transposed) for n in runs]
    return sum(parts[1:], parts[0])


@register_node_visitor
def linear(node: ops.Linear, graph: Builder) -> None:
    x, weight = Tensor.of(graph, node.input), Tensor.of(graph, node.weight)
    rows = x.with_rank(2)
    y = _product(rows, weight, rows.resized(-1, weight.shape[0]), True)
    _affine(y, None, node.bias).store(node.output)


@register_node_visitor
def matmul(node: ops.MatMul, graph: Builder) -> None:
    a, b = Tensor.of(graph, node.left), Tensor.of(graph, node.right)
    _product(a, b, node.output.shape, node.transpose_right).store(node.output)


@register_node_visitor
def max_pool(node: ops.MaxPool, graph: Builder) -> None:
    window = _window(node.stride, node.explicit_padding, dilations=node.dilation)
    x = Tensor.of(graph, node.input)
    x.op("MaxPool", shape=node.output.shape, kernel=node.kernel, **window).store(node.output)


@register_node_visitor
def avg_pool(node: ops.AvgPool, graph: Builder) -> None:
    x, padding, counts = Tensor.of(graph, node.input), node.explicit_padding, node.count_include_pad
    graph.require(math.prod(node.kernel) <= _LONGEST_SUM, "the window is too large for one sum")
    if counts and any(node.overhang):
        # Padding counts and the overhang does not, but AvgPool treats both alike.
        pads = ((0, 0), (0, 0), *((n, n) for n in node.padding))
        padded = graph.value([size + 2 * n for size, (n, _) in zip(x.shape, pads, strict=True)])
        graph.visit(ops.Pad(input=x.value, padding=pads, output=padded))
        x, padding, counts = Tensor(graph, padded), tuple((0, n) for n in node.overhang), False
    window = _window(node.stride, padding, kernel=node.kernel, **{"exclude-pad": not counts})
    x.op("AvgPool", shape=node.output.shape, **window).store(node.output)


@register_node_visitor
def resize(node: ops.Resize, graph: Builder) -> None:
    x, sizes = Tensor.of(graph, node.input), node.output.shape[2:]
    mode, positions = "linear_onnx", "align_corners" if node.align_corners else "half_pixel"
    if node.mode == "nearest":
        mode, positions = "nearest", "asymmetric"
        pairs = zip(x.shape[2:], sizes, strict=True)
        whole = all(any(old * n == new for n in range(1, 33)) for old, new in pairs)
        graph.require(whole, "OpenVINO rounds positions otherwise, unless the factor is whole")
    x.op(
        "Interpolate",
        x.ints(sizes),
        x.ints(range(2, x.rank)),
        shape=node.output.shape,
        mode=mode,
        shape_calculation_mode="sizes",
        coordinate_transformation_mode=positions,
        nearest_mode="floor",
    ).store(node.output)


def _normalized(x: Tensor, eps: float) -> Tensor:
    """Over the last axis. MVN's mean is inexact far from 0, so the rows are shifted first."""
    count = x.shape[-1]
    fits = not isinstance(count, Sym) and count <= _LONGEST_NORM
    x.graph.require(fits, f"a norm over {count} elements is too long for one sum")
    settings: dict[str, Any] = {
        "eps": float(eps),
        "eps_mode": "inside_sqrt",
        "normalize_variance": True,
    }
    axes, center = x.ints([x.rank - 1]), x.slice(-1, 0, 1)
    if int(count) > 2 * _LONGEST_SUM:
        center = x.op("ReduceMean", axes, shape=center.shape, keep_dims=True)
    return (x - center).op("MVN", axes, **settings)


@register_node_visitor
def layer_norm(node: ops.LayerNorm, graph: Builder) -> None:
    x, first = Tensor.of(graph, node.input), node.axes[0]
    rows = x.reshape((*x.shape[:first], math.prod(x.shape[first:]))).with_rank(2)
    rows = rows if rows.rank < 6 else rows.reshape((math.prod(rows.shape[:-1]), rows.shape[-1]))
    _affine(_normalized(rows, node.eps).reshape(x.shape), node.weight, node.bias).store(node.output)


@register_node_visitor
def group_norm(node: ops.GroupNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    rows = x.reshape((x.shape[0], node.groups, math.prod(x.shape[1:]) // node.groups))
    y = _normalized(rows, node.eps).reshape(x.shape)
    _affine(y, node.weight, node.bias, 1).store(node.output)


@register_node_visitor
def rms_norm(node: ops.RmsNorm, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    count = math.prod(int(x.shape[axis]) for axis in node.axes)
    graph.require(count <= _LONGEST_NORM, f"a norm over {count} elements is too long for one sum")
    _affine(x.op("RMS", x.ints(node.axes), eps=node.eps), node.weight, None).store(node.output)


@register_node_visitor
def softmax(node: ops.Softmax, graph: Builder) -> None:
    type = "LogSoftmax" if node.log else "Softmax"
    Tensor.of(graph, node.input).op(type, axis=node.axis).store(node.output)


@register_node_visitor(target="prims.offramp_attention_softmax.default")
def attention_softmax(node: ops.Call, graph: Builder) -> None:
    scores = Tensor.of(graph, node["self"])
    scores.op("Softmax", axis=scores.rank - 1, attention=True).store(node.output)


def _staged_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A dynamic size gets two stages, which serve 8 million terms."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows, count = (math.prod(x.shape[axis] for axis in part) for part in (kept, axes))
    x = x.permute([*kept, *axes]).reshape((rows, count))
    for stage in range(4):
        if stage == 2 if isinstance(count, Sym) else count <= _LONGEST_SUM:
            break
        blocks = (count + _BLOCK - 1) // _BLOCK
        pads = x.ints([0, 0]), x.ints([0, blocks * _BLOCK - count])
        x = x.op("Pad", *pads, shape=(rows, blocks * _BLOCK), pad_mode="constant")
        x = x.reshape((rows, blocks, _BLOCK))
        x, count = x.op("ReduceSum", x.ints([2]), shape=(rows, blocks), keep_dims=False), blocks
    return x.op("ReduceSum", x.ints([1]), shape=(rows, 1), keep_dims=True)


@register_node_visitor
def reduce(node: ops.Reduce, graph: Builder) -> None:
    x, function, keep = Tensor.of(graph, node.input), node.function, node.keepdim
    graph.require(x.is_float != (function in ("any", "all")), f"{function} takes no {x.dtype}")
    count = math.prod(x.shape[axis] for axis in node.axes)
    if function in ("sum", "mean") and (isinstance(count, Sym) or count > _LONGEST_SUM):
        total = _staged_sum(x, node.axes)
        (total / count if function == "mean" else total).store(node.output)
    else:
        shape = node.output.shape
        x.op(_REDUCE[function], x.ints(node.axes), shape=shape, keep_dims=keep).store(node.output)


@register_node_visitor
def cumsum(node: ops.Cumsum, graph: Builder) -> None:
    x = Tensor.of(graph, node.input)
    graph.require(int(x.shape[node.axis]) <= _LONGEST_SUM, "the axis is too long for one sum")
    x.op("CumSum", Tensor.scalar(graph, node.axis, "int64")).store(node.output)
