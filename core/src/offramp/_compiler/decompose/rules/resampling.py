"""Rules for resizing and adaptive pooling, one axis at a time.

Each cell of the result is a weighted sum of a few cells that are gathered: the same ones that
PyTorch reads. A product with a matrix of the weights would spread one NaN over a whole row.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._compiler.decompose.rules.movement import MAX_PIECES, join
from offramp._compiler.decompose.rules.table import (
    expands,
    is_fixed,
    piece,
    require,
    require_fixed,
    rewrites,
    wide,
)
from offramp._compiler.importer.readers import layers as readers
from offramp._compiler.importer.readers.table import name_of
from offramp._ir.graph import Node
from offramp._ir.views import layers as views
from offramp._torch_internals.fake_tracing import untraced

# For each cell of the result along one axis: the position that it reads, and the weight.
Tap = tuple[Tensor, Tensor]
# Positions up to this are exact in float32.
_MAX_SIZE = 1 << 24
# The maximum number of nodes for pooling one axis, and how many a gather counts as.
_MAX_STEPS = 512
_TAP_STEPS = 8
# PyTorch has another kernel for results whose sides add up to at most this.
_SMALL_IMAGE = 128
_CUBIC = -0.75


def _weighted_sum(x: Tensor, axis: int, taps: Sequence[Tap]) -> Tensor:
    with untraced():
        shape = (-1,) + (1,) * (x.dim() - axis - 1)
        taps = [(positions, weights.to(x.dtype).reshape(shape)) for positions, weights in taps]
    terms = (_gathered(x, axis, positions) * weights for positions, weights in taps)
    return functools.reduce(torch.add, terms)


def _gathered(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    with untraced():
        unchanged = torch.equal(positions, torch.arange(x.shape[axis]))
    return x if unchanged else x.index_select(axis, positions)


def _sources(x: Tensor, axis: int, resized: int, corners: bool, scale: float | None) -> Tensor:
    """Where the centre of each cell of the result lies in `x`, rounded as PyTorch rounds it."""
    size, cells = x.shape[axis], torch.arange(resized, dtype=x.dtype)
    if corners:
        return cells * ((size - 1) / max(resized - 1, 1))
    ratio = torch.tensor(1 / scale if scale else size / resized, dtype=x.dtype)
    # One rounding, as in a fused multiply-add.
    return ((cells.double() + 0.5) * ratio.double() - 0.5).to(x.dtype)


def _linear_taps(sources: Tensor, size: int) -> list[Tap]:
    if len(sources) == size:  # PyTorch then ignores the scale factor.
        cells = torch.arange(size)
        return [(cells, torch.ones(size)), (cells, torch.zeros(size))]
    sources = sources.clamp(min=0)
    left = sources.long().clamp(max=size - 1)
    share = (sources - left).clamp(0, 1)
    return [(left, 1 - share), ((left + 1).clamp(max=size - 1), share)]


def _cubic_taps(sources: Tensor, size: int) -> list[Tap]:
    left = sources.floor().long().clamp(max=size - 1)
    share = (sources - left).clamp(0, 1)
    taps = []
    for offset in (-1, 0, 1, 2):
        distance = (share - offset).abs()
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
        taps.append(((left + offset).clamp(0, size - 1), near if offset in (0, 1) else far))
    return taps


def _nearest(x: Tensor, out: Tensor, axis: int, exact: bool, scale: float | None) -> Tensor:
    """PyTorch's kernels round in different ways, so the one it would choose is asked."""
    axes = range(2, x.dim())
    name = f"{'_upsample_nearest_exact' if exact else 'upsample_nearest'}{len(axes)}d"
    sizes = [out.shape[a] if a == axis else min(out.shape[a], _SMALL_IMAGE) for a in axes]
    with untraced():
        cells = torch.arange(x.shape[axis], dtype=torch.promote_types(x.dtype, torch.float32))
        cells = cells.reshape(1, 1, *(-1 if a == axis else 1 for a in axes))
        kernel = getattr(torch.ops.aten, name).default
        picked = kernel(cells, sizes, *(scale if a == axis else None for a in axes))
        positions = picked[0, 0, *(slice(None) if a == axis else 0 for a in axes)].long()
    return _gathered(x, axis, positions)


def _resized(
    x: Tensor, out: Tensor, mode: str, corners: bool, scales: Sequence[float | None]
) -> Tensor:
    require(x.is_floating_point(), "a float input")
    require_fixed(x, *range(2, x.dim()))
    require(is_fixed(*out.shape[2:]), "a fixed output size")
    require(max(*x.shape[2:], *out.shape[2:]) <= _MAX_SIZE, f"sizes up to {_MAX_SIZE}")
    # The last axis first, as in PyTorch: the order decides between NaN and an infinity.
    for axis, scale in reversed(list(enumerate(scales, 2))):
        size, resized = x.shape[axis], out.shape[axis]
        if "nearest" in mode:
            x = _nearest(x, out, axis, "exact" in mode, scale)
        elif (size, resized) != (1, 1):
            x = wide(x)
            with untraced():
                sources = _sources(x, axis, resized, corners, scale)
                taps = (_cubic_taps if "cubic" in mode else _linear_taps)(sources, size)
            x = _weighted_sum(x, axis, taps)
    return x.to(out.dtype)


@expands(views.Resize)
def resize(node: Any) -> Any:
    x, out = node.input, node.output
    linear = node.mode == "linear"
    sizes = list(zip(x.shape[2:], out.shape[2:], strict=True))
    factors = [resized // size for size, resized in sizes]
    if not linear and is_fixed(*factors) and all(resized % size == 0 for size, resized in sizes):
        for axis, factor in enumerate(factors, 2):
            x = x.repeat_interleave(factor, axis)
        return x
    if x.dim() == 3:
        options = {"mode": "bilinear", "align_corners": node.align_corners} if linear else {}
        return F.interpolate(x.unsqueeze(2), (1, out.shape[2]), **options).squeeze(2)
    return _resized(x, out, node.mode, node.align_corners, [None] * len(sizes))


@rewrites(
    *readers.RESIZES, "upsample_bicubic2d", *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3))
)
def resample(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    """Other kernels, and scale factors that differ from the ratio of the sizes."""
    x, corners = next(iter(args.values())), bool(args.get("align_corners"))
    return _resized(x, out, name_of(node), corners, readers.scale_factors(node))


def _window_means(x: Tensor, axis: int, count: int) -> Tensor:
    """A mean for each window, or a gather for each place in a window, whichever is less work."""
    size = x.shape[axis]
    longest = -(-size // count) + 1
    by_window = count <= max(MAX_PIECES, _TAP_STEPS * longest)
    steps = count if by_window else _TAP_STEPS * longest
    require(steps <= _MAX_STEPS, f"fewer or shorter windows on axis {axis}")
    spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    if by_window:
        return join([piece(x, axis, *span).mean(axis, keepdim=True) for span in spans], axis)
    with untraced():
        starts, ends = torch.tensor(spans).unbind(1)
        lengths = (ends - starts).double()
        longest = int(lengths.max())
        # A shorter window reads its last cell several times, and those reads share its weight.
        reads = longest - lengths + 1
        taps = [
            (
                (starts + place).clamp(max=ends - 1),
                1 / (lengths * reads.where(place >= lengths - 1, 1)),
            )
            for place in range(longest)
        ]
    return _weighted_sum(wide(x), axis, taps).to(x.dtype)


@expands(views.AdaptiveAvgPool)
def adaptive_average_pool(node: Any) -> Any:
    x, out = node.input, node.output
    if is_fixed(*out.shape[2:]) and math.prod(out.shape[2:]) == 1:
        return x.mean(list(range(2, x.dim())), keepdim=True)
    require_fixed(x, *range(2, x.dim()))
    require(is_fixed(*out.shape[2:]), "a fixed output size")
    sizes = list(zip(x.shape[2:], out.shape[2:], strict=True))
    if all(size % count == 0 for size, count in sizes) and x.dim() < 5:
        return getattr(F, f"avg_pool{len(sizes)}d")(x, [size // count for size, count in sizes])
    for axis, (size, count) in enumerate(sizes, 2):
        x = x if size == count else _window_means(x, axis, count)
    return x
