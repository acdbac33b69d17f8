"""Pooling and convolution, where Qualcomm's own ops are silently wrong for many shapes."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowering_checks import assert_lowers, assert_refused

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))]
CHANNELS = (1, 2, 3, 4, 5, 8, 31, 32, 40, 64)
# With verify off, nothing can hide a visitor's wrong answer by moving the node elsewhere.
lowers = partial(assert_lowers, backend="qnn", verify=False)


class Branches(nn.Module):
    """Each layer on its own input. Every other one gets it channels-last, with no transpose."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *images):
        pairs = enumerate(zip(self.layers, images, strict=True))
        return [layer(x.movedim(-1, 1) if n % 2 else x) for n, (layer, x) in pairs]


class Draw(random.Random):
    def sizes(self, axes, low, high):
        square = self.random() < 0.5
        return (self.randint(low, high),) * axes if square else self.each([high] * axes, low)

    def each(self, highs, low=0):
        return tuple(self.randint(low, high) for high in highs)

    def flag(self):
        return self.random() < 0.5

    def window(self, axes):
        kernel = self.sizes(axes, 1, 7 if axes < 3 else 3)
        return kernel, self.sizes(axes, 1, 4), self.each([side // 2 for side in kernel])


def average_pool(draw, axes):
    divisor = [draw.choice([None, None, 5])] * (axes > 1)
    kind = getattr(nn, f"AvgPool{axes}d")
    return kind(*draw.window(axes), draw.flag(), draw.flag(), *divisor), draw.choice(CHANNELS)


def max_pool(draw, axes):
    dilation = draw.sizes(axes, 1, draw.choice([1, 1, 2]))
    kind = getattr(nn, f"MaxPool{axes}d")
    return kind(*draw.window(axes), dilation, ceil_mode=draw.flag()), draw.choice(CHANNELS)


def convolution(draw, axes, transposed=False):
    wide = draw.choice(CHANNELS)
    groups, inputs, outputs = draw.choice([(1, wide, 5), (1, 3, wide), (wide, 1, 1), (3, 2, 4)])
    kernel, stride, _ = draw.window(axes)
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(
        groups * inputs,
        groups * outputs,
        kernel,
        stride,
        padding=draw.sizes(axes, 0, draw.choice([0, 3])),
        dilation=draw.sizes(axes, 1, draw.choice([1, 1, 2]) if axes < 3 else 1),
        groups=groups,
        **({"output_padding": draw.each([step - 1 for step in stride])} if transposed else {}),
    )
    return layer, groups * inputs


@pytest.mark.parametrize("long", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "make",
    [average_pool, max_pool, convolution, partial(convolution, transposed=True)],
    ids=["average", "max", "conv", "transposed"],
)
def test_random_shapes(make, seed, long):
    draw, layers, images = Draw(seed), [], []
    torch.manual_seed(seed)
    while len(layers) < 24:
        axes = draw.choice([1, 2, 2, 2, 2, 3])
        layer, channels = make(draw, axes)
        sizes = list(draw.each([20 if axes < 3 else 6] * axes, 1))
        if long:
            # The library cuts an axis into tiles, and folds a thin image into a thicker one.
            sizes = list(draw.each([3] * axes, 1))
            sizes[draw.randrange(axes)] = draw.randint(33, 150)
        # Below zero, so that a padded zero would win a maximum.
        x = torch.randn(draw.randint(1, 2), channels, *sizes) - 1
        try:
            expected = layer(x)
        except RuntimeError:  # The window does not fit.
            continue
        if expected.numel() and expected.isfinite().all():
            images.append(x.movedim(1, -1).contiguous() if len(layers) % 2 else x)
            layers.append(layer)
    lowers(Branches(layers).eval(), *images)


def test_every_way_to_spell_an_average_pool():
    kernels, strides, flags = (3, [2], [3, 2]), ([], [1], [2, 3]), (False, True)
    grid = list(itertools.product(kernels, strides, (0, 1), flags, flags, (None, 4)))
    lowers(lambda x: [F.avg_pool2d(x, *arguments) for arguments in grid], torch.randn(1, 3, 8, 9))


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize(
    ("kernel", "height"),
    [
        *[(4, 12), (8, 16)],
        *(
            pytest.param(k, 2 * k + more, marks=pytest.mark.slow)
            for k in range(2, 9)
            for more in (0, 1, 2)
        ),
    ],
)
def test_cells_past_the_last_window(pool, kernel, height):
    images = [torch.randn(1, height, width, 3) for width in (8, 9, 10, 11, 12, 17, 18, 19, 22, 34)]
    lowers(lambda *rows: [pool(x.movedim(-1, 1), kernel) for x in rows], *images)


def test_adaptive_and_global_pools():
    def pools(x):
        adaptive = [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 7), (None, 2), 13)]
        return *adaptive, F.avg_pool2d(x, (9, 10)), F.max_pool2d(x, (9, 10))

    lowers(pools, torch.randn(2, 3, 9, 10))


def test_pools_that_pad_natively():
    def pools(x):
        means = [F.avg_pool2d(x, 3, s, 1, False, count) for s in (1, 2) for count in (False, True)]
        return *means, F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 1, 1)

    lowers(pools, torch.randn(1, 40, 7, 10) - 2)


def test_the_models_own_padding_is_not_merged_into_a_pool():
    def pools(x):
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2), F.max_pool2d(F.pad(x, (1, 0, 1, 0)), 2)

    lowers(pools, torch.randn(1, 3, 8, 9) - 2)


def test_strided_stems_and_weights_computed_at_run_time():
    stem = nn.Conv2d(3, 8, 7, 2).requires_grad_(False)

    def convolutions(x, weight, bias):
        return (
            stem(x.permute(0, 3, 1, 2)),
            F.conv2d(x, weight, bias, stride=2),
            F.conv_transpose2d(x, weight.transpose(0, 1), bias, stride=2, output_padding=1),
        )

    lowers(convolutions, torch.randn(1, 12, 13, 3), torch.randn(5, 12, 3, 2), torch.randn(5))


def test_pointwise_convolutions_of_one_long_row():
    shapes = [(1, 1, 50, 1), (2, 1, 97, 3), (1, 1, 133, 2), (1, 1, 55, 4), (1, 1, 55, 5)]
    weights = [torch.randn(4, shape[-1], 1, 1) for shape in shapes]

    def convolutions(*rows):
        return [F.conv2d(x.movedim(-1, 1), w) for x, w in zip(rows, weights, strict=True)]

    lowers(convolutions, *map(torch.randn, shapes))


def test_an_outer_product_after_a_convolution():
    weight, x, y = torch.ones(1, 1, 1, 1), torch.randn(1, 1, 50, 1), torch.randn(1, 1, 3, 1)
    lowers(lambda x, y: F.conv2d(x, weight) @ y.mT, x, y)


def test_the_validators_reason_is_passed_on():
    layer, x = nn.Conv3d(2, 2, 2, dilation=2), torch.randn(1, 2, 4, 4, 4)
    assert_refused(
        layer, x, backend="qnn", reason="validator rejects Conv3d: .*expected equal to 1"
    )
