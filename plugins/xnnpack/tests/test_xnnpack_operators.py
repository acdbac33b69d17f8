"""One row per operator. The rows of a table share a model, since exporting is what takes time."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import offramp
from cases import net
from lowering_checks import assert_close, assert_lowers, assert_refused

INF, NAN = math.inf, math.nan
CONSTANTS = torch.randn(40_000, generator=torch.Generator().manual_seed(0))


def w(*shape):
    """A constant weight."""
    return CONSTANTS[: math.prod(shape)].reshape(shape)


def live(x, *shape):
    """A weight that is computed at run time."""
    return x.flatten()[-math.prod(shape) :].reshape(shape)


# Each takes a (2, 6, 9, 11) image.
CONVOLUTIONS = {
    "plain": lambda x: F.conv2d(x, w(4, 6, 3, 2), w(4), (2, 1), (1, 2)),
    "pointwise": lambda x: F.conv2d(x, w(5, 6, 1, 1)).relu(),
    "grouped": lambda x: F.conv2d(x, w(9, 2, 2, 3), w(9), dilation=(3, 2), groups=3),
    "same": lambda x: F.conv2d(x, w(4, 6, 4, 2), padding="same"),
    "padded_first": lambda x: F.conv2d(F.pad(x, (1, 0, 3, 2)), w(4, 6, 3, 3), padding=1),
    "padded_with_ones": lambda x: F.conv2d(F.pad(x, (1, 0, 3, 2), value=1), w(4, 6, 3, 3)),
    "two_clamps": lambda x: F.conv2d(x, w(3, 6, 2, 2)).clamp(-1, 2).clamp(0, 3),
    "clamp_and_another_reader": lambda x: (y := F.conv2d(x, w(2, 6, 2, 2))).relu() - y,
    "depthwise": lambda x: F.conv2d(x, w(6, 1, 3, 3), w(6), padding=1, groups=6),
    "depth_multiplier": lambda x: F.conv2d(x, w(12, 1, 3, 3), groups=6),
    "depthwise_7x7": lambda x: F.relu6(F.conv2d(x, w(6, 1, 7, 7), w(6), padding=3, groups=6)),
    "depthwise_strided": lambda x: F.conv2d(x, w(6, 1, 8, 6), None, (3, 2), (1, 2), groups=6),
    "depthwise_dilated": lambda x: F.conv2d(x, w(6, 1, 6, 6), None, 2, 5, (2, 3), groups=6),
    "depthwise_31": lambda x: F.conv1d(x.flatten(2), w(6, 1, 31), w(6), 2, 15, groups=6),
    "1d": lambda x: F.conv1d(x.flatten(2), w(4, 6, 5), w(4), 3, 2),
    "3d": lambda x: F.conv3d(x[None], w(4, 1, 3, 2, 3), w(4), (2, 1, 3), (1, 0, 2), (2, 1, 1), 2),
    "live_weight": lambda x: F.conv2d(x, live(x, 4, 3, 3, 2), live(x, 4), 2, 1, (1, 2), 2),
    "live_bias": lambda x: F.conv2d(x, w(4, 6, 3, 3), live(x, 4)),
    "live_3d": lambda x: F.conv3d(x[None], live(x, 3, 2, 2, 3, 2), None, 2, 1),
    "transposed": lambda x: F.conv_transpose2d(x, w(6, 2, 3, 4), w(4), (2, 3), 1, (1, 2), 2).relu(),
    "transposed_sparse": lambda x: F.conv_transpose2d(x, w(6, 2, 2, 1), w(2), 3, (3, 0)),
    "transposed_dilated": lambda x: F.conv_transpose2d(x, w(6, 2, 2, 3), None, 1, 1, 2, 1, 3),
    "transposed_1d": lambda x: F.conv_transpose1d(x.flatten(2), w(6, 3, 4), w(3), 2, 1),
    "transposed_3d": lambda x: F.conv_transpose3d(x[None], w(2, 3, 2, 3, 2), w(3), 2, (0, 3, 1)),
    "transposed_live": lambda x: F.conv_transpose2d(x, live(x, 6, 2, 3, 2), None, 2, 1, 1, 3),
    # XNNPACK's cache key cannot tell these apart, and their bytes are stored once.
    "same_bytes_wide": lambda x: F.conv2d(x[:, :2], torch.ones(3, 2, 2, 2)),
    "same_bytes_tall": lambda x: F.conv2d(x[:, :3], torch.ones(2, 3, 2, 2)),
}
POOLING = {
    "max": lambda x: F.max_pool2d(x, (3, 2), 2, 1),
    "max_ceil": lambda x: F.max_pool2d(x, 2, (3, 2), ceil_mode=True),
    "max_dilated": lambda x: F.max_pool2d(x, 3, 2, 1, (4, 2), ceil_mode=True),
    "max_single_cell": lambda x: F.max_pool2d(x, 1, 2),
    "max_1d": lambda x: F.max_pool1d(x.flatten(2), 4, 3, 2),
    "max_3d": lambda x: F.max_pool3d(x[None], (2, 3, 2), 2, 1, (2, 1, 1)),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average_uncounted": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "average_ceil": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    "average_divisor": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, divisor_override=5),
    "average_whole": lambda x: F.avg_pool2d(x, (9, 11)),
    "average_1d": lambda x: F.avg_pool1d(x.flatten(2), 4, 3, 2),
    "average_3d": lambda x: F.avg_pool3d(x[None], 3, 2, 1, True, False),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "maximum": lambda x: x.amax((1, 3)),
    "minimum": lambda x: x.amin(2, keepdim=True),
    "sum": lambda x: x.sum((0, 2)),
    "mean_square": lambda x: x.pow(2).mean(-1),
    "product": lambda x: x.prod(2),
    "any": lambda x: (x > 2).any(1),
    "all": lambda x: (x > -1).all(3),
    "cumsum": lambda x: x.cumsum(3),
    "softmax": lambda x: x.softmax(-1),
    "softmax_inner": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(2),
}
MOVEMENT = {
    "permute": lambda x: x.permute(2, -1, 0, 1),
    "reshape": lambda x: x.reshape(3, -1),
    "slice": lambda x: x[:, 1:4, :, -3:],
    "strided": lambda x: x[:, 1::2, 2::3, 1:8:2],
    "select": lambda x: x[1, :, -2],
    "split": lambda x: torch.cat(x.split([2, 5, 4], 3)[::-1], 3),
    "cat_many": lambda x: torch.cat([x[:, : i % 5 + 1] for i in range(27)], 1),
    "stack": lambda x: torch.stack([x, -x], 2),
    "expand": lambda x: x[:, :1].expand(3, 2, 5, 9, 11),
    "expand_large": lambda x: x[0, 0, 0, :1].expand(100, 50),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "roll": lambda x: x.roll((2, -3), (1, 3)),
    "flip": lambda x: x.flip(0, 2, 3),
    "flip_long": lambda x: x.flatten().flip(0),
    "pad": lambda x: F.pad(x, (1, 2, 0, 0, 3, 0), value=-INF),
    "reflect": lambda x: F.pad(x, (7, 1, 0, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (3, 1, 0, 2), "replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x[:, :4], 2),
    "index": lambda x: x[:, :, :, [0, 2, 4, 3, 3, 3, -1, 9, 8, 1]],
    "scatter": lambda x: x.slice_scatter(-x[:, :, :3], 2, 4, 7),
    "scatter_strided": lambda x: x.slice_scatter(-x[..., :4], 3, 1, None, 3),
    "mask_moved": lambda x: x.masked_fill((x[:, :1] > 0).flip(2), 7),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 3)),
}
LAYERS = {
    "linear": lambda x: F.linear(x, w(5, 11), w(5)).relu(),
    "linear_vector": lambda x: F.linear(x[0, 0, 0], w(5, 11)),
    "linear_live": lambda x: F.linear(x, live(x, 5, 11), live(x, 5)),
    "linear_same_bytes": lambda x: F.linear(x[..., :5], w(11, 5)) + F.linear(x, w(5, 11)).sum(),
    "matmul_broadcast": lambda x: x[:, :1] @ x[:1].transpose(2, 3),
    "matmul_constant": lambda x: w(4, 9) @ x @ w(6, 11, 3),
    "batch_norm": lambda x: F.batch_norm(x, w(6), w(6).abs(), w(6) + 1, w(6) - 1),
    "layer_norm": lambda x: F.layer_norm(x + 100, (9, 11), w(9, 11), w(9, 11)),
    "layer_statistics": lambda x: torch.native_layer_norm(x, (11,), None, None, 1e-5),
    "rms_norm": lambda x: F.rms_norm(x, (11,), w(11)),
    "group_norm": lambda x: F.group_norm(x, 2, w(6), w(6)),
    "instance_norm": F.instance_norm,
    "prelu": lambda x: F.prelu(x, w(6)),
    "attention": lambda x: F.scaled_dot_product_attention(x, -x, x, is_causal=True),
    "grouped_queries": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:4], enable_gqa=True
    ),
    "bilinear": lambda x: F.interpolate(x, (14, 5), mode="bilinear"),
    "bilinear_corners": lambda x: F.interpolate(x, (1, 30), mode="bilinear", align_corners=True),
    "adaptive_average": lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
}
TABLES = {"conv": CONVOLUTIONS, "pool": POOLING, "move": MOVEMENT, "layer": LAYERS}


def image():
    return torch.randn(2, 6, 9, 11, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def programs():
    """Each table as one program, lowered when it is first needed."""

    @functools.cache
    def lowered(table):
        module = net(lambda _, x: {name: row(x) for name, row in TABLES[table].items()})
        program = offramp.lower(module.eval(), (image(),), backends=["xnnpack"])
        assert [part.backend for part in program.plan.partitions] == ["xnnpack"], str(program.plan)
        return program

    return lowered


@pytest.mark.parametrize(("table", "name"), [(t, name) for t in TABLES for name in TABLES[t]])
def test_operator(programs, table, name):
    assert_close(programs(table)(image())[name], TABLES[table][name](image()))


@pytest.mark.parametrize(("table", "name"), [(t, n) for t in ("pool", "move") for n in TABLES[t]])
def test_nan_reaches_the_same_places(programs, table, name):
    x = image()
    x[0, 1, 2, 3] = x[1, 2, 8, 0] = NAN
    assert_close(programs(table)(x)[name], TABLES[table][name](x))


def test_long_sums_do_not_drift():
    x = torch.full((1_000_003, 2), 0.1)
    assert_lowers(lambda x: (x.sum(), x.mean(0), x.square().mean()), x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "indices|int64"),
        (lambda x: x.flatten()[torch.arange(200) ** 2 % 97], "evenly spaced runs"),
    ],
)
def test_refusal(function, reason):
    assert_refused(function, image(), reason=reason)
