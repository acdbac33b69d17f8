"""Formulas for norms, means and softmax whose intermediates stay within float16's range.

They replace the model's own formula only on a backend that declares a `max_magnitude`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offramp._compiler.decompose.rules.table import expands
from offramp._ir.graph import Node, Origin
from offramp._ir.values import Value
from offramp._ir.views.base import View

_HALF = torch.finfo(torch.float16)
_MIN_SUBNORMAL = 2.0**-24
# Terms are scaled to at most this, so that their mean is a normal float16 even if most are zero.
_PEAK = 4096.0
# A sum of this many terms of at most 1 fits float16.
MAX_TERMS = 32768


class Formula(View):
    """`output = FORMULAS[name](*operands, *settings)`. No visitor sees it, only its pieces."""

    name: str
    operands: tuple[Value | None, ...]
    settings: tuple[Any, ...]
    output: Value
    mean_output: Value | None = None

    def call(self, origin: Origin) -> Node:
        """A stand-in for the node, equal for formulas that decompose alike. It is never run."""
        types = tuple((value.dtype, value.shape) for value in self._results())
        args = {"operands": self.operands, "rest": (self.name, self.settings, types)}
        return Node("prims.formula.default", args, tuple(self._results()), origin)


def _magnitude(
    x: Tensor, axes: Any, centred: bool, order: float, inner: float, outer: float, floor: float
) -> tuple[Tensor, Tensor, Tensor, float]:
    """`(u, magnitude, peak, ratio)`, with the first two in units of `peak * ratio`."""
    ratio = 1.0
    if centred:
        # Halves cannot overflow when subtracted. The second pass removes the mean's own rounding.
        x, ratio = x * 0.5, 2.0
        for _ in range(2):
            x = x - x.mean(axes, True)
    inner, outer, floor = inner ** (1 / order) / ratio, outer / ratio, floor / ratio
    min_peak, top = max(_HALF.tiny, inner, outer, floor), _PEAK ** (1 / order)
    peak = x.abs().amax(axes, True).clamp(min_peak, max(min_peak, _HALF.max))
    u = x / peak * top

    def scaled(eps: float) -> Tensor:
        result: Tensor = torch.full((), min_peak) / peak * (eps / min_peak * top)
        return result

    def raised(y: Tensor) -> Tensor:
        return y.square() if order == 2 else y.abs() if order == 1 else y.abs() ** order

    norm = raised(u).mean(axes, True)
    norm = norm + raised(scaled(inner)) if inner else norm
    norm = norm if order == 1 else norm ** (1 / order)
    norm = norm + scaled(outer) if outer else norm
    norm = torch.maximum(norm, scaled(floor)) if floor else norm
    return u, norm, peak, ratio / top


def _statistic(x: Tensor, power: float, gain: float, *settings: Any) -> Tensor:
    _, norm, peak, ratio = _magnitude(x, *settings)
    norm = norm * (ratio * gain ** (1 / power))
    root: Tensor = norm * peak if power > 0 else norm.reciprocal() / peak
    return root.square() if abs(power) == 2 else root


def _normalize(
    x: Tensor,
    factor: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    gain: float,
    *settings: Any,
) -> Tensor:
    u, norm, peak, ratio = _magnitude(x, *settings)
    if any(settings[-3:]):
        # An eps that underflows in float16 must still prevent 0 / 0.
        norm = norm.clamp(min=_MIN_SUBNORMAL)
    y: Tensor = u * gain / norm if centred == settings[1] else x / peak * gain / (norm * ratio)
    y = y if factor is None else y * factor
    return y if bias is None else y + bias


def _group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    y = _normalize(rows, None, None, True, 1, (2,), True, 2, eps, 0, 0).reshape(x.shape)
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def _cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    gain = int(a.shape[axis]) ** -0.5
    settings = (axis,), False, 2, 0, 0, eps * gain
    a, b = (_normalize(x, None, None, False, gain, *settings) for x in (a, b))
    return (a * b).sum(axis)


def _cosine(a: Tensor, b: Tensor, axes: Any, gain: float, added: float, floor: float) -> Tensor:
    """`gain * mean(a * b) / max(rms(a) * rms(b) + added, floor)`."""
    (u, norm_u, peak_u, ratio), (v, norm_v, peak_v, _) = (
        _magnitude(x, axes, False, 2, 0, 0, 0) for x in (a, b)
    )
    norm = norm_u * norm_v
    if eps := added or floor:
        root = torch.full((), math.sqrt(eps) / ratio)
        scaled = ((root / peak_u) * (root / peak_v)).clamp(_MIN_SUBNORMAL, _HALF.max - _PEAK)
        norm = norm + scaled if added else torch.maximum(norm, scaled)
    return (u * v).mean(axes, True) / norm * gain


def _hypot(*operands: Any) -> Tensor:
    """`(sum of squares + eps) ** (power / 2)`. The operands are the terms, `eps` and `power`."""
    *terms, eps, power = operands
    min_peak = max(_HALF.tiny, math.sqrt(eps))
    peak = functools.reduce(torch.maximum, [x.abs() for x in terms]).clamp(min_peak, _HALF.max)
    squares = [(x / peak).square() for x in terms]
    if eps:
        squares.append((torch.full((), min_peak) / peak * (math.sqrt(eps) / min_peak)).square())
    norm: Tensor = functools.reduce(torch.add, squares).sqrt()
    result: Tensor = norm * peak if power > 0 else norm.reciprocal() / peak
    return result


def _logsumexp(x: Tensor, axes: Any) -> Tensor:
    count = math.prod(int(x.shape[axis]) for axis in axes)
    if count <= MAX_TERMS:
        return x.logsumexp(axes)
    limit = torch.finfo(x.dtype).max
    top = x.amax(axes, True).clamp(-limit, limit)
    return ((x - top).exp() * _PEAK).mean(axes, True).log() + math.log(count / _PEAK) + top


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "statistic": _statistic,
    "normalize": _normalize,
    "group_norm": _group_norm,
    "cosine_similarity": _cosine_similarity,
    "cosine": _cosine,
    "hypot": _hypot,
    "logsumexp": _logsumexp,
    "softmax": torch.softmax,
    "mean": lambda x, axes, gain: x.mean(axes) * gain,
}


@expands(Formula)
def _expand(node: Any) -> list[Tensor]:
    operands = [None if x is None else x.float() for x in node.operands]
    pairs = [(FORMULAS[node.name](*operands, *node.settings), node.output)]
    if node.mean_output is not None:
        pairs.append((node.operands[0].mean(node.settings[2]), node.mean_output))
    return [result.reshape(wanted.shape).to(wanted.dtype) for result, wanted in pairs]
