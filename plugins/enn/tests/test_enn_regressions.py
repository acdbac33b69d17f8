"""Models that ExecuTorch's Samsung visitors fail on or get wrong."""

import torch
import torch.nn.functional as F
from torch import nn, randn

import lowering_checks


def lowers(function, *args):
    return lowering_checks.assert_lowers(function, *args, backend="enn")


def test_average_pool_with_ceil_mode(recorded):
    lowers(lambda x: F.avg_pool2d(x, 2, ceil_mode=True), randn(1, 2, 5, 6))
    (pool,) = recorded()
    assert pool.attributes["explicit_padding"] == (0, 0, 1, 0)
    assert pool.attributes["count_include_pad"] is False


def test_average_pool_with_padding_and_no_stride(recorded):
    lowers(lambda x: F.avg_pool2d(x, 2, padding=1), randn(1, 2, 5, 6))
    (pool,) = recorded()
    assert pool.type == "AVGPOOL2D"
    assert pool.attributes == {
        **dict.fromkeys(["kernel_h", "kernel_w", "stride_h", "stride_w"], 2),
        "padding": "EXPLICIT",
        "explicit_padding": (1, 1, 1, 1),
        "count_include_pad": True,
    }


def test_out_channels_do_not_depend_on_the_batch(recorded):
    lowers(nn.Conv2d(3, 6, 1), randn(2, 3, 4, 4))
    assert recorded("CONV2D")[0].attributes["out_channels"] == 6


def test_alpha_is_kept():
    lowers(lambda x, y: x.add(y, alpha=3), randn(4), randn(4))


def test_tanh_gelu_is_not_the_exact_one(recorded):
    x = torch.linspace(-3, -2, 9)
    program = lowers(lambda x: F.gelu(x, approximate="tanh"), x)
    torch.testing.assert_close(program(x), F.gelu(x, approximate="tanh"), atol=1e-6, rtol=0)
    assert not recorded("GELU")


def test_resize_by_scale_factor(recorded):
    lowers(lambda x: F.interpolate(x, scale_factor=2), randn(1, 2, 3, 4))
    assert recorded("RESIZE_NEAREST_NEIGHBOR")[0].attributes["upsampling_factor"] == (2.0, 2.0)


def test_layer_norm_without_weights(recorded):
    lowers(nn.LayerNorm(4, elementwise_affine=False), randn(2, 4))
    assert len(recorded("LAYERNORM")[0].inputs) == 3


def test_outputs_keep_their_order_on_the_device(sdk, phone, lower):
    def forward(x, y):
        first, second = x * y, x + y
        return second - first, first, second

    x, y = randn(4), randn(4)
    lowering_checks.assert_close(lower(forward, x, y)(x, y), forward(x, y))
    assert "EnnExecuteModel" in phone.calls


def test_grouped_transposed_weights_never_reach_the_compiler(recorded):
    lowers(nn.ConvTranspose2d(4, 6, 3, groups=2), randn(1, 4, 3, 3))
    assert [op.attributes["groups"] for op in recorded("DECONV2D")] == [1, 1]


def test_nearest_resizes_that_half_pixel_centres_would_get_wrong(recorded):
    lowers(lambda x: (F.interpolate(x, (5, 6)), F.interpolate(x, (1, 2))), randn(1, 2, 3, 4))
    assert not recorded("RESIZE_NEAREST_NEIGHBOR")
