"""Readers for convolutions, pooling, resizing, matrix products, norms and attention."""

import math
from typing import Any

import numpy as np
import torch

from offramp._compiler.importer.readers.table import (
    dynamic_argument,
    mixed_dtypes,
    name_of,
    per_axis,
    reads,
)
from offramp._ir.dims import Dim, Sym
from offramp._ir.graph import Node
from offramp._ir.values import Value, permuted, reshaped
from offramp._ir.views import layers as views
from offramp._ir.views.base import View

CONVOLUTIONS = ("convolution", *(f"conv{k}{n}d" for k in ("", "_transpose") for n in (1, 2, 3)))
AVERAGE_POOLS = tuple(f"avg_pool{n}d" for n in (1, 2, 3))
MAX_POOLS = tuple(f"max_pool{n}d{kind}" for n in (1, 2, 3) for kind in ("", "_with_indices"))
ADAPTIVE_POOLS = (
    "adaptive_avg_pool1d",
    *(f"{p}adaptive_avg_pool{n}d" for p in ("", "_") for n in (2, 3)),
)
RESIZES = (
    *(f"upsample_nearest{n}d" for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)
# The largest scale factor that is tried for a nearest resize of a dynamic size.
_LARGEST_FACTOR = 64


def spatial_axes(node: Node) -> int:
    """How many spatial axes a convolution or a pooling has."""
    if "weight" in node.args:
        return int(node.args["weight"].rank) - 2
    return int(name_of(node).removesuffix("_with_indices")[-2])


def _odd_window(node: Node, x: Value) -> str:
    """Why a convolution or a pooling has no view, or the empty string."""
    if x.rank != spatial_axes(node) + 2:
        return "its input has no batch axis"
    return dynamic_argument(node, *node.args)


@reads(*CONVOLUTIONS)
def convolution(node: Node, output: Value) -> View | str:
    args, count = node.args, spatial_axes(node)
    x, weight, bias = args["input"], args["weight"], args["bias"]
    if reason := _odd_window(node, x) or mixed_dtypes(x, weight, bias, output):
        return reason
    if weight.is_dynamic:
        return "its weight has a dynamic size"
    dilation = per_axis(args["dilation"], count)
    if args["padding"] == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        amounts = per_axis(0 if args["padding"] == "valid" else args["padding"], count)
        padding = tuple((amount, amount) for amount in amounts)
    shared = {
        "input": x,
        "weight": weight,
        "bias": bias,
        "output": output,
        "groups": args["groups"],
        "stride": per_axis(args["stride"], count),
        "padding": padding,
        "dilation": dilation,
    }
    if args.get("transposed", "transpose" in node.op):
        return views.ConvTranspose(**shared, output_padding=per_axis(args["output_padding"], count))
    return views.Conv(**shared)


def _window(node: Node, output: Value) -> dict[str, Any]:
    args, count = node.args, spatial_axes(node)
    x = args["self"]
    kernel = per_axis(args["kernel_size"], count)
    stride, padding = per_axis(args["stride"] or kernel, count), per_axis(args["padding"], count)
    dilation = per_axis(args.get("dilation", 1), count)
    floored = tuple(
        (size + 2 * p - d * (k - 1) - 1) // s + 1
        for size, k, s, p, d in zip(x.shape[2:], kernel, stride, padding, dilation, strict=True)
    )
    ceil_mode = args["ceil_mode"] and floored != output.shape[2:]
    return {
        "input": x,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "ceil_mode": ceil_mode,
    }


@reads(*AVERAGE_POOLS)
def average_pool(node: Node, output: Value) -> View | str:
    if reason := _odd_window(node, node.args["self"]):
        return reason
    window = _window(node, output)
    counted = bool(node.args["count_include_pad"]) and any(window["padding"])
    divisor = node.args.get("divisor_override")
    if divisor == math.prod(window["kernel"]) and not window["ceil_mode"]:
        divisor, counted = None, any(window["padding"])
    return views.AvgPool(
        **window, count_include_pad=counted and divisor is None, divisor=divisor, output=output
    )


@reads(*MAX_POOLS)
def max_pool(node: Node, output: Value) -> View | str:
    if reason := _odd_window(node, node.args["self"]):
        return reason
    window = _window(node, output)
    values, indices = (*node.outputs, None)[:2]
    return views.MaxPool(
        **window,
        dilation=per_axis(node.args["dilation"], spatial_axes(node)),
        output=values or Value(window["input"].dtype, output.shape),
        indices_output=indices,
    )


@reads(*ADAPTIVE_POOLS)
def adaptive_average_pool(node: Node, output: Value) -> View | str:
    if output.rank != spatial_axes(node) + 2:
        return "its input has no batch axis"
    return views.AdaptiveAvgPool(input=node.args["self"], output=output)


def scale_factors(node: Node) -> tuple[float | None, ...]:
    """The scale factor given for each spatial axis of a resize."""
    per_name = [scale for name, scale in node.args.items() if name.startswith("scales")]
    given = node.args.get("scale_factors") or per_name
    return tuple(given) or (None,) * spatial_axes(node)


def _picks_by_exact_ratio(size: Dim, resized: Dim) -> bool:
    """Whether PyTorch's rounded ratio picks the cells that `floor(i * size / resized)` does."""
    if size == 0 or resized == 0:
        return True
    if isinstance(size, Sym) or isinstance(resized, Sym):
        # Only a ratio that is the same at every size can be checked.
        return any(
            size == resized * n or (resized == size * n and float(np.float32(1 / n)) * n >= 1)
            for n in range(1, _LARGEST_FACTOR + 1)
        )
    cells = np.arange(resized)
    rounded = (np.multiply(cells, size / resized, dtype=kind) for kind in ("float32", "float64"))
    return all(np.array_equal(np.floor(picks), cells * size // resized) for picks in rounded)


@reads(*RESIZES)
def resize(node: Node, output: Value) -> View | str:
    x, corners = next(node.values()), bool(node.args.get("align_corners"))
    for size, resized, scale in zip(
        x.shape[2:], output.shape[2:], scale_factors(node), strict=True
    ):
        if scale and not corners:
            numerator, denominator = float(scale).as_integer_ratio()
            if size * numerator != resized * denominator:
                return f"scale_factor={scale} is not the ratio of the sizes {resized} and {size}"
    mode = "nearest" if "nearest" in node.op else "linear"
    if mode == "nearest" and not all(map(_picks_by_exact_ratio, x.shape[2:], output.shape[2:])):
        return "the pixels that PyTorch picks depend on how it rounds the ratio of the sizes"
    return views.Resize(input=x, mode=mode, align_corners=corners, output=output)


def _linear(x: Value, weight: Value, bias: Value | None, output: Value) -> View | str:
    if weight.rank != 2:
        return "its weight is a vector"
    if bias is not None and bias.shape != weight.shape[:1]:
        if not bias.is_constant or bias.shape != (1, weight.shape[0]):
            return f"its bias of shape {bias.shape} is broadcast"
        bias = reshaped(bias, weight.shape[:1])
    view = views.Linear(input=x, weight=weight, bias=bias, output=output)
    return mixed_dtypes(x, weight, bias, output) or view


@reads("linear.default")
def linear(node: Node, output: Value) -> View | str:
    return _linear(node.args["input"], node.args["weight"], node.args["bias"], output)


@reads("addmm.default")
def addmm(node: Node, output: Value) -> View | str:
    args = node.args
    if (args["alpha"], args["beta"]) != (1, 1) or not args["mat2"].is_constant:
        return "alpha or beta is not 1, or mat2 is not a constant"
    return _linear(args["mat1"], permuted(args["mat2"], (1, 0)), args["self"], output)


@reads("matmul.default", "mm.default", "bmm.default")
def matmul(node: Node, output: Value) -> View | str:
    left, right = node.values()
    if right.is_constant and right.rank == 2:
        return _linear(left, permuted(right, (1, 0)), None, output)
    if min(left.rank, right.rank) < 2:
        return "an operand is a vector"
    return views.MatMul(left=left, right=right, output=output)


@reads("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training")
def batch_norm(node: Node, output: Value) -> View | str:
    args = node.args
    if args.get("training") or any(node.outputs[1:]):
        return "it computes or returns batch statistics, as in training"
    return mixed_dtypes(*node.values()) or views.BatchNorm(
        input=args["input"],
        mean=args["running_mean"],
        variance=args["running_var"],
        eps=args["eps"],
        weight=args["weight"],
        bias=args["bias"],
        output=output,
    )


def _last_axes(node: Node) -> tuple[int, ...]:
    rank = node.args["input"].rank
    return tuple(range(rank - len(node.args["normalized_shape"]), rank))


@reads("layer_norm", "native_layer_norm")
def layer_norm(node: Node, output: Value) -> View | str:
    args, x = node.args, node.args["input"]
    normed, mean, rstd = (*node.outputs, None, None)[:3]
    return mixed_dtypes(*node.values(), *node.outputs) or views.LayerNorm(
        input=x,
        axes=_last_axes(node),
        eps=args["eps"],
        weight=args["weight"],
        bias=args["bias"],
        output=normed or Value(x.dtype, x.shape),
        mean_output=mean,
        rstd_output=rstd,
    )


@reads("rms_norm", "_fused_rms_norm")
def rms_norm(node: Node, output: Value) -> View | str:
    args, x = node.args, node.args["input"]
    if any(node.outputs[1:]):
        return "its second result is used"
    eps = args["eps"]
    if eps is None:
        eps = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps
    return mixed_dtypes(*node.values()) or views.RmsNorm(
        input=x, axes=_last_axes(node), eps=eps, weight=args["weight"], output=output
    )


@reads("group_norm", "native_group_norm", "instance_norm")
def group_norm(node: Node, output: Value) -> View | str:
    args, x = node.args, node.args["input"]
    if args.get("use_input_stats") is False:
        return batch_norm(node, output)
    groups = args.get("num_groups", args.get("group", x.shape[1]))
    if any(node.outputs[1:]) or isinstance(groups, Sym):
        return "its statistics are used" if any(node.outputs[1:]) else "its group count is dynamic"
    return mixed_dtypes(*node.values()) or views.GroupNorm(
        input=x,
        groups=groups,
        eps=args["eps"],
        weight=args["weight"],
        bias=args["bias"],
        output=output,
    )


@reads("scaled_dot_product_attention")
def attention(node: Node, output: Value) -> View | str:
    args = node.args
    query, key, value, mask = args["query"], args["key"], args["value"], args["attn_mask"]
    features = query.shape[-1]
    group: Dim = 1
    if args["enable_gqa"] and query.shape[-3] != key.shape[-3]:
        group = query.shape[-3] // key.shape[-3]
        if key.shape[-3] != value.shape[-3]:
            return "key and value have different numbers of heads"
    if isinstance(group, Sym) or isinstance(args["scale"], Sym):
        return dynamic_argument(node, "scale") or "the number of heads is dynamic"
    if args["scale"] is None and (isinstance(features, Sym) or not features):
        return f"the default scale needs a fixed head size above 0, not {features}"
    if mask is not None and mask.dtype not in ("bool", query.dtype):
        return mixed_dtypes(query, mask)
    return views.Attention(
        query=query,
        key=key,
        value=value,
        scale=features**-0.5 if args["scale"] is None else args["scale"],
        mask=mask,
        causal=args["is_causal"],
        group_size=group,
        output=output,
    )
