"""Rules for matmuls and norms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._compiler.decompose.rules.table import centred, expands, is_fixed, rewrites, wide
from offramp._compiler.importer.readers.table import name_of
from offramp._ir.graph import Node
from offramp._ir.views import layers as views

# With fewer multiplications for each matrix, PyTorch's `baddbmm` does not call BLAS.
_SMALL_PRODUCT = 400


@expands(views.Linear)
def linear(node: Any) -> Any:
    x, weight = node.input, node.weight
    if node.bias is not None:
        return F.linear(x, weight) + node.bias
    # With a batch axis on both sides, the product is not read as `Linear` again.
    return (x.reshape(1, -1, x.shape[-1]) @ weight.t().unsqueeze(0)).reshape(node.output.shape)


@expands(views.MatMul)
def matmul(node: Any) -> Tensor:
    """Broadcasts explicitly, and flattens the batch axes into one."""
    batch = node.output.shape[:-2]
    left, right = (
        side.expand(*batch, *side.shape[-2:]).reshape(-1, *side.shape[-2:])
        for side in (node.left, node.right)
    )
    return torch.bmm(left, right).reshape(node.output.shape)


@rewrites("matmul.default", "mv.default", "dot.default")
def vector_product(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    left, right = args.values()
    left = left if left.dim() > 1 else left.unsqueeze(0)
    return (left @ (right if right.dim() > 1 else right.unsqueeze(1))).reshape(out.shape)


@rewrites("linear.default")
def loose_linear(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """A vector as the weight, or a bias that broadcasts."""
    product = args["input"] @ args["weight"].t()
    return product if args["bias"] is None else product + args["bias"]


def _calls_blas(node: Node, left: Tensor, right: Tensor) -> bool:
    work = math.prod(left.shape[-2:]) * right.shape[-1]
    small = name_of(node) == "baddbmm" and is_fixed(work) and work < _SMALL_PRODUCT
    return left.dtype in (torch.float32, torch.float64) and not small


@rewrites("addmm.default", "baddbmm.default", "addmv.default", "addbmm.default")
def scaled_product(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    added, left, right, beta, alpha = args.values()
    if alpha == 0 and _calls_blas(node, left, right):
        # BLAS then does not read the factors, so their NaN stays out.
        return (added * beta).expand(out.shape) if beta else torch.zeros(out.shape, dtype=out.dtype)
    product = left @ right
    if name_of(node) == "addbmm":
        product = product.sum(0)
    # With beta at 0, PyTorch ignores even NaN in the addend.
    return (product * alpha + added * beta if beta else product * alpha).to(out.dtype)


def _affine(x: Tensor, node: Any, shape: Any) -> Tensor:
    x = x if node.weight is None else x * node.weight.reshape(shape)
    bias = getattr(node, "bias", None)
    return (x if bias is None else x + bias.reshape(shape)).to(node.input.dtype)


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (-1,) + (1,) * (x.dim() - 2)


def _normalized(
    x: Tensor, axes: Any, eps: float, *, instance: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    offsets, mean = centred(x, axes)
    variance = offsets.square().mean(axes, keepdim=True)
    # A variance that overflows gives NaN, as in PyTorch at most widths. Its instance norm gives 0.
    rstd = (variance + (eps if instance else variance * 0 + eps)).rsqrt()
    return offsets * rstd, mean, rstd


@expands(views.BatchNorm)
def batch_norm(node: Any) -> Any:
    x, shape = wide(node.input), _per_channel(node.input)
    scale = (wide(node.variance) + node.eps).rsqrt()
    scale = scale if node.weight is None else scale * node.weight
    shift = -node.mean * scale if node.bias is None else node.bias - node.mean * scale
    return (x * scale.reshape(shape) + shift.reshape(shape)).to(node.input.dtype)


@expands(views.LayerNorm)
def layer_norm(node: Any) -> Any:
    normed, mean, rstd = _normalized(wide(node.input), node.axes, node.eps)
    extras = ((mean, node.mean_output), (rstd, node.rstd_output))
    return [
        _affine(normed, node, node.input.shape[node.axes[0] :]),
        *(extra.to(wanted.dtype) for extra, wanted in extras if wanted is not None),
    ]


@expands(views.RmsNorm)
def rms_norm(node: Any) -> Tensor:
    x = wide(node.input)
    normed = x * (x.square().mean(node.axes, keepdim=True) + node.eps).rsqrt()
    return _affine(normed, node, x.shape[node.axes[0] :])


@expands(views.GroupNorm)
def group_norm(node: Any) -> Tensor:
    x = wide(node.input)
    batch, channels = x.shape[:2]
    # Channels and positions stay on axes of their own, so that a channels-last region goes on.
    grouped = x.reshape(batch, node.groups, channels // node.groups, -1)
    normed, _, _ = _normalized(grouped, (2, 3), node.eps, instance=node.groups == channels)
    return _affine(normed.reshape(x.shape), node, _per_channel(x))
