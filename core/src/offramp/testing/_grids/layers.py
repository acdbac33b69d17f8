"""Grids for the views of neural network layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from offramp.testing._grids.base import (
    IMAGE,
    Samples,
    call,
    constant,
    mask,
    non_finite,
    positive,
    product,
    weight,
    x,
)

_PICTURE = (2, 4, 7, 6)


def _conv_relu(image: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """The convolution's result is used too, so the activation cannot simply be fused."""
    result = F.conv2d(image, kernel)
    return result, result.relu()


def conv() -> Samples:
    for options in product(stride=(1, (2, 1)), padding=(0, (1, 2)), dilation=(1, (1, 2))):
        yield call(F.conv2d, x(*_PICTURE), weight(3, 4, 3, 2), weight(3), **options)
        yield call(F.conv2d, x(*_PICTURE), weight(4, 1, 3, 3), None, groups=4, **options)
    for groups, outputs in [(2, 6), (4, 8), (1, 1)]:
        kernel = weight(outputs, 4 // groups, 2, 3)
        yield call(F.conv2d, x(*_PICTURE), kernel, weight(outputs), groups=groups)
    for size in [(1, 1), (2, 4), (7, 6)]:
        yield call(F.conv2d, x(*_PICTURE), weight(2, 4, *size), padding="same")
    yield call(F.conv2d, x(*_PICTURE), weight(5, 4, 1, 1), stride=2, padding=2)
    yield call(F.conv2d, x(*_PICTURE), weight(2, 4, 2, 2), stride=3)
    yield call(F.conv2d, x(4, 7, 6), weight(3, 4, 3, 3))
    yield call(F.conv2d, x(*_PICTURE), x(3, 4, 3, 3), x(3))
    yield call(F.conv2d, x(*_PICTURE), weight(3, 4, 3, 3), x(3))
    yield call(_conv_relu, x(*_PICTURE), weight(3, 4, 3, 3))
    for stride, padding, dilation in [(1, 0, 1), (2, 1, 1), (1, "same", 2)]:
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        yield call(F.conv1d, x(2, 4, 9), weight(6, 2, 4), weight(6), groups=2, **options)
        yield call(F.conv3d, x(1, 2, 4, 5, 6), weight(3, 2, 2, 3, 2), weight(3), **options)


def conv_transpose() -> Samples:
    function, image = F.conv_transpose2d, (2, 4, 3, 5)
    for options in product(stride=(1, 2, (3, 2)), padding=(0, (1, 2)), dilation=(1, (1, 2))):
        yield call(function, x(*image), weight(4, 3, 3, 2), weight(3), **options)
    for options in product(padding=(0, 1), output_padding=(1, (0, 1))):
        yield call(function, x(*image), weight(4, 3, 3, 3), weight(3), stride=2, **options)
    yield call(function, x(*image), weight(4, 3, 2, 2), dilation=2, output_padding=1)
    yield call(function, x(*image), weight(4, 3, 1, 1), weight(3), stride=3)
    for groups, each in [(2, 3), (4, 1), (4, 2)]:
        yield call(function, x(*image), weight(4, each, 2, 2), stride=2, groups=groups)
    yield call(function, x(*image), x(4, 3, 2, 2))
    yield call(F.conv_transpose1d, x(2, 4, 5), weight(4, 3, 4), weight(3), 2, 1, 1)
    yield call(F.conv_transpose3d, x(1, 2, 2, 3, 4), weight(2, 3, 2, 2, 3), stride=2)


def avg_pool() -> Samples:
    both = (False, True)
    for options in product(
        stride=(1, 2, (3, 2)), padding=(0, 1), ceil_mode=both, count_include_pad=both
    ):
        yield call(F.avg_pool2d, x(*_PICTURE), (2, 3), **options)
    for kernel in (1, 2, (1, 3), (7, 6)):
        yield call(F.avg_pool2d, x(*_PICTURE), kernel)
    yield call(F.avg_pool2d, x(*_PICTURE), 1, stride=2)
    yield call(F.avg_pool2d, x(4, 7, 6), 3, 2)
    for options in product(padding=(0, 1), ceil_mode=both):
        yield call(F.avg_pool2d, x(*_PICTURE), 3, 2, divisor_override=5, **options)
        yield call(F.avg_pool1d, x(2, 3, 8), 3, 2, **options)
        yield call(F.avg_pool3d, x(1, 2, 4, 5, 6), 3, 2, **options)


def max_pool() -> Samples:
    both = (False, True)
    # The inputs are negative, so that padding with zeros would show.
    for options in product(stride=(1, 2, (3, 2)), padding=(0, 1), dilation=(1, 2), ceil_mode=both):
        yield call(F.max_pool2d, x(*_PICTURE) - 9, (2, 3), **options)
    for kernel in (1, 2, (1, 3), (7, 6)):
        yield call(F.max_pool2d, x(*_PICTURE), kernel)
    yield call(F.max_pool2d, x(*_PICTURE), 1, stride=2)
    yield call(F.max_pool2d, x(4, 7, 6), 3, 2)
    yield call(F.max_pool2d, non_finite()[None, None], 2, 1)
    for options in product(padding=(0, 1), ceil_mode=both):
        yield call(F.max_pool2d, x(*_PICTURE), 3, 2, return_indices=True, **options)
        yield call(F.max_pool1d, x(2, 3, 8) - 9, 3, 2, **options)
        yield call(F.max_pool3d, x(1, 2, 4, 5, 6) - 9, 3, 2, **options)


def adaptive_avg_pool() -> Samples:
    for size in (1, (1, 3), (7, 2), (3, 4), (9, 8), (None, 1)):
        yield call(F.adaptive_avg_pool2d, x(*_PICTURE), size)
    for size in (1, 2, 3):
        yield call(F.adaptive_avg_pool1d, x(2, 3, 8), size)
        yield call(F.adaptive_avg_pool3d, x(1, 2, 4, 4, 6), size)


def resize() -> Samples:
    sizes = [(8, 10), (7, 6), (2, 3), (1, 1), (4, 9)]
    for target in [*product(size=sizes), *product(scale_factor=(3.0, 1.7))]:
        yield call(F.interpolate, x(*IMAGE), mode="nearest", **target)
        for align in (False, True):
            yield call(F.interpolate, x(*IMAGE), mode="bilinear", align_corners=align, **target)
    for mode in ("nearest-exact", "bicubic"):
        yield call(F.interpolate, x(*IMAGE), (7, 6), mode=mode)
    yield call(F.interpolate, x(2, 3, 1, 1), (3, 4), mode="bilinear")
    for shape, linear in [((2, 3, 5), "linear"), ((1, 2, 2, 3, 4), "trilinear")]:
        for mode in ("nearest", linear):
            yield call(F.interpolate, x(*shape), scale_factor=2.0, mode=mode)


def linear() -> Samples:
    for shape in [(5,), (3, 5), (2, 3, 5), IMAGE, (2, 1, 3, 2, 5)]:
        yield call(F.linear, x(*shape), weight(6, 5), weight(6))
        yield call(F.linear, x(*shape), weight(1, 5))
    yield call(F.linear, x(3, 70), weight(19, 70), weight(19))
    yield call(F.linear, x(3, 5), x(6, 5), x(6))
    yield call(F.linear, x(3, 5), weight(6, 5), x(6))
    yield call(torch.matmul, x(*IMAGE), weight(5, 6))
    for bias in [(6,), (3, 1), (3, 6)]:
        yield call(torch.addmm, weight(*bias), x(3, 5), weight(5, 6), beta=0.5, alpha=2)


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return left @ right.mT


def mat_mul() -> Samples:
    for left, right in [
        ((3, 5), (5, 4)),
        ((2, 3, 5), (2, 5, 4)),
        (IMAGE, (2, 3, 5, 6)),
        (IMAGE, (5, 6)),
        ((4, 5), (2, 3, 5, 6)),
        ((2, 1, 4, 5), (1, 3, 5, 2)),
        ((2, 1, 3, 4, 5), (2, 1, 5, 2)),
        ((3, 1), (1, 4)),
    ]:
        yield call(torch.matmul, x(*left), x(*right))
        yield call(torch.matmul, weight(*left), x(*right))
        yield call(_times_transposed, x(*left), x(*right).mT.contiguous())
    yield call(torch.matmul, x(*IMAGE), weight(3, 5, 2))
    for left, right in [((5,), (5,)), ((3, 5), (5,)), ((5,), (2, 5, 3))]:
        yield call(torch.matmul, x(*left), x(*right))


def batch_norm() -> Samples:
    for shape in [(4, 3), (2, 3, 5), IMAGE, (2, 3, 2, 4, 5)]:
        statistics = (weight(3), constant(positive(3)))
        yield call(F.batch_norm, x(*shape), *statistics, weight(3), weight(3))
        yield call(F.batch_norm, x(*shape), *statistics, eps=0.5)
    yield call(F.batch_norm, x(*IMAGE), x(3), positive(3), x(3), x(3))


def layer_norm() -> Samples:
    for shape, count in [((7,), 1), ((2, 3, 5), 1), (IMAGE, 1), (IMAGE, 2), (IMAGE, 3)]:
        tail = shape[-count:]
        yield call(F.layer_norm, x(*shape), tail, weight(*tail), weight(*tail))
        yield call(F.layer_norm, x(*shape), tail, eps=0.5)
    yield call(F.layer_norm, x(3, 5), (5,), None, weight(5))
    yield call(F.layer_norm, x(3, 5), (5,), x(5), x(5))
    # A variance computed as E[x^2] - E[x]^2 suffers cancellation here.
    yield call(F.layer_norm, x(3, 16) + 100, (16,))
    yield call(torch.native_layer_norm, x(*IMAGE), (5,), weight(5), weight(5), 1e-5)


def rms_norm() -> Samples:
    for shape, count in [((7,), 1), ((2, 3, 5), 1), (IMAGE, 1), (IMAGE, 2)]:
        tail = shape[-count:]
        yield call(F.rms_norm, x(*shape), tail, weight(*tail))
        yield call(F.rms_norm, x(*shape), tail, eps=0.5)
    yield call(F.rms_norm, x(3, 5), (5,), x(5))


def group_norm() -> Samples:
    for shape in [(2, 6, 5), (2, 6, 3, 4), (1, 6, 2, 3, 4)]:
        for groups in (1, 2, 6):
            yield call(F.group_norm, x(*shape), groups, weight(6), weight(6))
        yield call(F.group_norm, x(*shape), 3, eps=0.5)
        yield call(F.instance_norm, x(*shape), weight=weight(6), bias=weight(6))
    yield call(F.group_norm, x(4, 6), 2)


def attention() -> Samples:
    function, query = F.scaled_dot_product_attention, (2, 4, 3, 6)
    allowed = mask(3, 5).index_fill(1, torch.tensor([0]), True)
    shut_row = allowed.index_fill(0, torch.tensor([1]), False)
    additive = x(3, 5).masked_fill(~shut_row, -math.inf)
    masks = [allowed, constant(allowed), shut_row, x(2, 1, 3, 5), weight(4, 1, 5), additive]
    for options in [
        *product(is_causal=(False, True), scale=(None, 0.3)),
        *product(attn_mask=masks),
    ]:
        yield call(function, x(*query) / 2, x(2, 4, 5, 6) / 2, x(2, 4, 5, 7), **options)
    for heads in (1, 2):
        key, value = x(2, heads, 3, 6) / 2, x(2, heads, 3, 6)
        yield call(function, x(*query) / 2, key, value, is_causal=True, enable_gqa=True)
    yield call(function, x(2, 3, 6) / 2, x(2, 5, 6) / 2, x(2, 5, 6))


def _rotate_halves(values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = values.chunk(2, -1)
    return values * cos + torch.cat([-b, a], -1) * sin


def _rotate_pairs(values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = values[..., ::2], values[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def rotary() -> Samples:
    for lead in [(5,), (2, 1, 5), (1, 3, 1)]:
        shared = (constant(x(*lead, 4).tile(2)) for _ in range(2))
        yield call(_rotate_halves, x(2, 3, 5, 8), x(*lead, 8), x(*lead, 8))
        yield call(_rotate_halves, x(2, 3, 5, 8), *shared)
        yield call(_rotate_pairs, x(2, 3, 5, 8), x(*lead, 4), x(*lead, 4))


GRIDS = {
    "AdaptiveAvgPool": adaptive_avg_pool,
    "Attention": attention,
    "AvgPool": avg_pool,
    "BatchNorm": batch_norm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GroupNorm": group_norm,
    "LayerNorm": layer_norm,
    "Linear": linear,
    "MatMul": mat_mul,
    "MaxPool": max_pool,
    "Resize": resize,
    "RmsNorm": rms_norm,
    "Rotary": rotary,
}
