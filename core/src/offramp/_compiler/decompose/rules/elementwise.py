"""Rules for type promotion, scale factors and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._backends.torch.operators import find_op
from offramp._compiler.decompose.rules.table import (
    expands,
    require,
    rewrites,
    scalar,
    wide,
)
from offramp._compiler.decompose.tracer import if_constant
from offramp._compiler.importer.readers.elementwise import (
    BINARY,
    COMPARISONS,
    PRODUCT_POWERS,
    UNARY,
)
from offramp._compiler.importer.readers.table import name_of, promoted
from offramp._ir.graph import Node
from offramp._ir.views.elementwise import Binary, Clamp, Elu, LeakyRelu, Unary
from offramp._torch_internals.fake_tracing import untraced

aten = torch.ops.aten
_GELU = math.sqrt(2 / math.pi)
_FLOAT_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": lambda x: torch.maximum(x, -x) + 0,  # The sum is never -0.0.
    "neg": lambda x: x * -1,
    "ceil": lambda x: -torch.floor(-x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: scalar(1, x) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() * math.log2(math.e),
    "log10": lambda x: x.log() * math.log10(math.e),
    "cosh": lambda x: (x - math.log(2)).exp() + (-math.log(2) - x).exp(),
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1),
    "gelu_tanh": lambda x: x * (x * (x * x * (2 * _GELU * 0.044715) + 2 * _GELU)).sigmoid(),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * F.hardsigmoid(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
}


def _tensor(item: Any, dtype: torch.dtype) -> Tensor:
    return item.to(dtype) if isinstance(item, Tensor) else torch.full((), item, dtype=dtype)


@expands(Unary)
def unary(node: Any) -> Tensor | None:
    x: Tensor = node.input
    if x.is_floating_point():
        return _FLOAT_FUNCTIONS[node.function](x) if node.function in _FLOAT_FUNCTIONS else None
    if node.function in ("floor", "ceil", "trunc", "round"):
        return x
    return x * x if node.function == "square" else None


@expands(Clamp)
def clamp(node: Any) -> Tensor:
    x: Tensor = node.input
    x = x if node.minimum is None else torch.maximum(x, scalar(node.minimum, x))
    return x if node.maximum is None else torch.minimum(x, scalar(node.maximum, x))


@expands(LeakyRelu)
def leaky_relu(node: Any) -> Any:
    return aten._prelu_kernel(node.input, scalar(node.slope, node.input))


@expands(Elu)
def elu(node: Any) -> Any:
    return node.input.relu() + node.input.clamp(max=0).expm1() * node.alpha


def _is_finite(data: Tensor) -> bool:
    return bool(data.isfinite().all())


@expands(Binary)
def binary(node: Any) -> Any:
    if node.function != "prelu":
        return None
    x, slope = node.left, node.right
    # More engines have clamps than `where`, but zero times an infinite slope is NaN.
    if if_constant(slope, _is_finite):
        return x.relu() + x.clamp(max=0) * slope
    return torch.where(x > 0, x, x * slope)


@rewrites(*UNARY, "clamp.default", "clamp_min.default", "clamp_max.default")
def promote_unary(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, *rest = args.values()
    if x.is_complex():
        return None
    if x.dtype == out.dtype:
        return tensor_clamp(node, args, out) if "clamp" in node.op else None
    return find_op(node.op)(x.to(out.dtype), *rest)


@rewrites("clamp.Tensor", "clamp_min.Tensor", "clamp_max.Tensor")
def tensor_clamp(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    x: Tensor = args["self"].to(out.dtype)
    for name, limit in (("min", torch.maximum), ("max", torch.minimum)):
        if args.get(name) is not None:
            x = limit(x, _tensor(args[name], out.dtype))
    return x


@rewrites("logical_not")
def logical_not(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return args["self"] == 0


@rewrites(*BINARY)
def promote_binary(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """Casts the operands to the result's dtype, and applies `alpha` and small powers."""
    first, second, *_ = args.values()
    name = name_of(node)
    if name == "rsub":
        name, first, second = "sub", second, first
    if out.dtype == torch.float16 and not all(
        isinstance(item, Tensor) and item.dtype == out.dtype for item in (first, second)
    ):
        return None  # PyTorch keeps a number in float32 for some ops, and not for others.
    left, right = _tensor(first, out.dtype), _tensor(second, out.dtype)
    if name == "pow" and isinstance(second, int | float) and second in PRODUCT_POWERS:
        powers = {1: left, 3: left * left * left, 4: left.square().square()}
        return powers[int(second)] if second in powers else left.square().reciprocal()
    alpha = args.get("alpha", 1)
    if not isinstance(alpha, int | float) or alpha != 1:
        right = right * _tensor(alpha, out.dtype)
    mode = {"rounding_mode": args["rounding_mode"]} if "rounding_mode" in args else {}
    return getattr(aten, name)(left, right, **mode)


@rewrites(*COMPARISONS)
def promote_comparison(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    with untraced():
        dtype = getattr(torch, promoted(node.args["self"], node.args["other"]))
    return getattr(aten, name_of(node))(_tensor(args["self"], dtype), _tensor(args["other"], dtype))


@rewrites("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "masked_fill")
def promote_where(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    names = ("mask", "value", "self") if "mask" in args else ("condition", "self", "other")
    condition, if_true, if_false = (args[name] for name in names)
    return torch.where(condition.bool(), _tensor(if_true, out.dtype), _tensor(if_false, out.dtype))


def _stretched_elu(x: Tensor, alpha: float, inner: float) -> Tensor:
    """Only the negative side is multiplied by `inner`, so the positive one cannot overflow."""
    return x.relu() + F.elu(x.clamp(max=0) * inner, alpha)


@rewrites("elu")
def scaled_elu(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, inner = args["self"], args["input_scale"]
    require(inner > 0, f"a positive input_scale, not {inner}")
    unscaled = F.elu(x, args["alpha"]) if inner == 1 else _stretched_elu(x, args["alpha"], inner)
    return unscaled * args["scale"]


@rewrites("celu")
def celu(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, alpha = args["self"], args["alpha"]
    require(alpha > 0, f"a positive alpha, not {alpha}")
    return F.elu(x) if alpha == 1 else _stretched_elu(x, alpha, 1 / alpha)


@rewrites("softplus")
def softplus(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    # Above so high a threshold, the function and the identity agree in float32.
    require(args["threshold"] >= 17 and args["beta"], "a threshold of 17 or more, and a beta")
    require(out.dtype == torch.float32, "float32")
    beta = args["beta"]
    sign = math.copysign(1, beta)
    x = args["self"] * sign
    # `x * beta` may overflow, so it is only an exponent.
    return (x.relu() + (x.abs() * -abs(beta)).exp().log1p() / abs(beta)) * sign


@rewrites("softshrink")
def softshrink(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    return args["self"] - args["self"].clamp(-args["lambd"], args["lambd"])


@rewrites("lerp")
def lerp(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """From the nearer end, as in PyTorch: that decides the rounding, and NaN or infinity."""
    if out.is_complex():
        return None
    start, end, weight = wide(args["self"]), wide(args["end"]), args["weight"]
    if isinstance(weight, Tensor):
        near_end = weight >= 0.5
        base = torch.where(near_end, end, start)
        step = torch.where(near_end, wide(weight) - 1, weight)
    else:
        base, step = (end, weight - 1) if weight >= 0.5 else (start, weight)
    return (base + (end - start) * step).to(out.dtype)
