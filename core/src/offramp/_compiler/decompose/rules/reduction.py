"""Rules for reductions, statistics and softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from offramp._compiler.decompose.rules.table import centred, expands, is_fixed, rewrites, wide
from offramp._compiler.importer.readers.table import name_of
from offramp._ir.graph import Node
from offramp._ir.views.reduction import Reduce, Softmax


def _axes(x: Tensor, dims: Any) -> list[int]:
    return [dims] if isinstance(dims, int) else list(dims or range(x.dim()))


@expands(Reduce)
def reduce(node: Any) -> Any:
    x, axes = node.input, node.axes
    count = math.prod(x.shape[axis] for axis in axes)
    if is_fixed(count) and count == 1:
        # A sum starts from +0.0, so it is never -0.0.
        adds = node.function in ("sum", "mean") and x.is_floating_point()
        return (x + 0 if adds else x).reshape(node.output.shape)
    if not x.is_floating_point():
        return None
    if node.function == "mean":
        return (wide(x).sum(axes, node.keepdim) / count).to(x.dtype)
    return -(-x).amax(axes, node.keepdim) if node.function == "min" else None


@rewrites("sum", "mean", "prod", "any", "all", "cumsum.default")
def promote_reduction(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    name, x = name_of(node), args["self"]
    rest = [args[key] for key in ("dim", "keepdim") if key in args]
    x = x.to(torch.bool if name in ("any", "all") else out.dtype)
    return getattr(torch.ops.aten, name)(x, *rest).to(out.dtype)


@rewrites("max.dim", "min.dim")
def extreme_and_position(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, name = args["self"], name_of(node)
    return [getattr(x, kind + name)(args["dim"], args["keepdim"]) for kind in ("a", "arg")]


@rewrites("argmax", "argmin")
def flat_position(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return getattr(args["self"].reshape(-1), name_of(node))(0).reshape(out.shape)


@rewrites("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def variance(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x = wide(args["self"])
    axes = _axes(x, args["dim"])
    count = math.prod(x.shape[axis] for axis in axes) if x.dim() else 1
    correction = 1 if args["correction"] is None else args["correction"]
    if x.is_complex() or (is_fixed(count) and count <= correction):
        return None
    offsets, mean = centred(x, axes)
    # PyTorch squares in float64. After dividing by the largest, no square overflows or underflows.
    unit = offsets.abs().amax(axes, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    squares = (offsets / unit).square()
    if correction:
        # A dynamic count may fall below the correction, which gives infinity or NaN.
        freedom = (torch.full((), count, dtype=x.dtype) - correction).clamp(min=0)
        spread = squares.sum(axes, keepdim=True) / freedom
    else:
        spread = squares.mean(axes, keepdim=True)
    results = [spread.sqrt() * unit if "std" in node.op else spread * unit * unit, mean]
    return [result.reshape(out.shape).to(out.dtype) for result in results[: len(node.outputs)]]


@rewrites("prims.var")
def primitive_variance(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    return torch.var(args["inp"], args["dims"], correction=args["correction"])


@rewrites("cosine_similarity")
def cosine_similarity(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    axis, eps = args["dim"], args["eps"]
    left, right = (
        x / torch.linalg.vector_norm(x, 2, axis, keepdim=True).clamp(min=eps)
        for x in torch.broadcast_tensors(args["x1"].to(out.dtype), args["x2"].to(out.dtype))
    )
    similarity: Tensor = (left * right).sum(axis)
    return similarity


@rewrites("soft_margin_loss.default")
def soft_margin_loss(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """PyTorch's own takes `exp` of the margin, which overflows on a 16-bit engine."""
    margin = args["self"] * args["target"]
    losses = (-margin.abs()).exp().log1p() - margin.clamp(max=0)
    return (losses, losses.mean(), losses.sum())[args["reduction"]]


@rewrites("linalg_vector_norm.default")
def vector_norm(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """Divides by the entry that dominates, since high powers overflow a half-precision engine."""
    x, order = args["self"], args["ord"]
    if order in (0, 1, 2) or math.isinf(order) or {x.dtype, out.dtype} != {torch.float32}:
        return None
    sizes, axes, limits = x.abs(), _axes(x, args["dim"]), torch.finfo(x.dtype)
    unit = (sizes.amax if order > 0 else sizes.amin)(axes, True).clamp(limits.tiny, limits.max)
    return (((sizes / unit) ** order).sum(axes, True) ** (1 / order) * unit).reshape(out.shape)


@rewrites("logsumexp.default")
def logsumexp(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    if out.is_complex():
        return None
    x = wide(args["self"].to(out.dtype))
    axes, limit = _axes(x, args["dim"]), torch.finfo(x.dtype).max
    top = x.amax(axes, keepdim=True).clamp(-limit, limit)
    return ((x - top).exp().sum(axes, keepdim=True).log() + top).reshape(out.shape).to(out.dtype)


@expands(Softmax)
def softmax(node: Any) -> Any:
    x, axis = wide(node.input), node.axis
    if not node.log and axis != x.dim() - 1:
        return node.input.transpose(axis, -1).softmax(-1).transpose(axis, -1)
    shifted = x - x.amax(axis, keepdim=True)
    total = shifted.exp().sum(axis, keepdim=True)
    return (shifted - total.log() if node.log else shifted.exp() / total).to(node.input.dtype)


@rewrites("softmax.int", "_softmax", "log_softmax.int", "_log_softmax")
def promote_softmax(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    function = torch.log_softmax if "log" in node.op else torch.softmax
    x = args["self"].to(out.dtype)
    return function(x.reshape(x.shape or (1,)), args["dim"]).reshape(out.shape)
