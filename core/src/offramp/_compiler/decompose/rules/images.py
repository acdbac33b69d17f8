"""Rules for convolution and pooling: other ranks, explicit padding and odd divisors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp._backends.torch.operators import find_op
from offramp._compiler.decompose.rules.movement import MAX_PIECES
from offramp._compiler.decompose.rules.table import (
    expands,
    piece,
    require,
    require_fixed,
    rewrites,
)
from offramp._compiler.importer.readers import layers as readers
from offramp._ir.graph import Node
from offramp._ir.views import layers as views
from offramp._torch_internals.fake_tracing import untraced


def _layer(name: str, x: Tensor) -> Any:
    return getattr(F, name.format(x.dim() - 2))


def _padded(x: Tensor, padding: Any, value: float = 0) -> Tensor:
    return F.pad(x, [amount for pair in reversed(padding) for amount in pair], value=value)


@rewrites(
    *readers.CONVOLUTIONS, *readers.AVERAGE_POOLS, *readers.MAX_POOLS, *readers.ADAPTIVE_POOLS
)
def add_batch_axis(node: Node, args: dict[str, Any], out: Tensor) -> Any:
    x, *rest = args.values()
    if x.dim() != readers.spatial_axes(node) + 1:
        return None
    results = find_op(node.op)(x.unsqueeze(0), *rest)
    return [item.squeeze(0) for item in (results if isinstance(results, tuple) else [results])]


@expands(views.Conv)
def convolution(node: Any) -> Any:
    x, weight = node.input, node.weight
    if any(before != after for before, after in node.padding):
        plain = _layer("conv{}d", x)
        return plain(
            _padded(x, node.padding), weight, node.bias, node.stride, 0, node.dilation, node.groups
        )
    if x.dim() != 3:
        return None
    window = (1, *node.stride), (0, node.padding[0][0]), (1, *node.dilation)
    return F.conv2d(x.unsqueeze(2), weight.unsqueeze(2), node.bias, *window, node.groups).squeeze(2)


@expands(views.ConvTranspose)
def transposed_convolution(node: Any) -> Any:
    x, weight = node.input, node.weight
    if x.dim() == 3:
        window = (1, *node.stride), (0, node.padding[0][0]), (0, *node.output_padding)
        lifted = x.unsqueeze(2), weight.unsqueeze(2), node.bias
        return F.conv_transpose2d(*lifted, *window, node.groups, (1, *node.dilation)).squeeze(2)
    if not any(node.output_padding) and not any(map(any, node.padding)):
        return None
    whole = _layer("conv_transpose{}d", x)(
        x, weight, None, node.stride, 0, 0, node.groups, node.dilation
    )
    ends = [
        (-a, extra - b) for (a, b), extra in zip(node.padding, node.output_padding, strict=True)
    ]
    # Zeros are appended first, since the crop at the start may reach into them.
    result = _padded(whole, [(0, max(end, 0)) for _, end in ends])
    result = _padded(result, [(start, min(end, 0)) for start, end in ends])
    return result if node.bias is None else result + node.bias.reshape(-1, *[1] * len(ends))


@expands(views.AvgPool)
def average_pool(node: Any) -> Any:
    x = node.input
    options = node.ceil_mode, node.count_include_pad
    if x.dim() == 3:
        window = (1, *node.kernel), (1, *node.stride), (0, *node.padding)
        return F.avg_pool2d(x.unsqueeze(2), *window, *options).squeeze(2)
    if not (any(node.padding) or node.ceil_mode or node.divisor):
        return None
    pool, padding = _layer("avg_pool{}d", x), node.explicit_padding
    averaged = pool(_padded(x, padding), node.kernel, node.stride)
    if not node.ceil_mode and node.count_include_pad:
        return averaged
    require(x.is_floating_point(), "a float input")
    if node.divisor:
        return averaged * (math.prod(node.kernel) / node.divisor)
    require_fixed(x, *range(2, x.dim()))
    # Correct each window for the padded cells that do not count.
    with untraced():
        counted = torch.ones(1, 1, *x.shape[2:], dtype=torch.float64)
        counted = _padded(counted, [(p, p) for p in node.padding], float(node.count_include_pad))
        counted = _padded(counted, [(0, end - start) for start, end in padding])
        correction = pool(counted, node.kernel, node.stride).reciprocal().to(x.dtype)
    return averaged * correction


@expands(views.MaxPool)
def max_pool(node: Any) -> Any:
    x, indices = node.input, node.indices_output is not None
    if x.dim() == 3:
        window = (1, *node.kernel), (1, *node.stride), (0, *node.padding), (1, *node.dilation)
        lifted = x.unsqueeze(2)
        results = _layer("max_pool{}d", lifted)(lifted, *window, node.ceil_mode, indices)
        return [item.squeeze(2) for item in (results if indices else [results])]
    if indices or not (any(node.padding) or node.ceil_mode) or not x.is_floating_point():
        return None
    padded = _padded(x, node.explicit_padding, -math.inf)
    return _layer("max_pool{}d", x)(padded, node.kernel, node.stride, 0, node.dilation)


@rewrites("im2col")
def patches(node: Node, args: dict[str, Any], out: Tensor) -> Tensor:
    """One strided slice for each cell of the kernel."""
    kernel, dilation, padding, stride = (
        args[name] for name in ("kernel_size", "dilation", "padding", "stride")
    )
    require(math.prod(kernel) <= MAX_PIECES, f"a kernel of at most {MAX_PIECES} cells")

    def shifted(x: Tensor, axis: int) -> list[Tensor]:
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        span = x.shape[axis] - starts[-1]
        return [piece(x, axis, start, start + span, stride[axis]) for start in starts]

    padded = _padded(args["self"], [(amount, amount) for amount in padding])
    cells = [cell for rows in shifted(padded, -2) for cell in shifted(rows, -1)]
    return torch.cat(cells, -2).reshape(out.shape)
