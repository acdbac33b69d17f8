"""The simulators' kernels against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from offramp.sdk import kernels


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def same(actual, expected, atol=1e-5):
    torch.testing.assert_close(
        torch.from_numpy(np.array(actual)), expected, rtol=1e-5, atol=atol, equal_nan=True
    )


def torch_pad(x, padding, value=0.0):
    return F.pad(x, [n for pair in reversed(padding) for n in pair], value=value)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions(axes, groups):
    x = randn(2, 4, *(7, 8, 6)[:axes])
    window = {"stride": (2, 1, 3)[:axes], "dilation": (1, 2, 2)[:axes], "groups": groups}
    padding = ((1, 2), (0, 1), (2, 0))[:axes]
    weight = randn(8, 4 // groups, *(3, 2, 2)[:axes])
    expected = getattr(F, f"conv{axes}d")(torch_pad(x, padding), weight, **window)
    same(kernels.conv(x.numpy(), weight.numpy(), padding=padding, **window), expected)

    weight = randn(4, 3, *(3, 2, 2)[:axes])
    window["output_padding"] = (1, 1, 2)[:axes]
    full = getattr(F, f"conv_transpose{axes}d")(x, weight, **window)
    expected = torch_pad(full, [(-before, -after) for before, after in padding])
    same(kernels.conv_transpose(x.numpy(), weight.numpy(), padding=padding, **window), expected)


@pytest.mark.parametrize("count_padding", [False, True])
def test_avg_pool(count_padding):
    x = randn(2, 3, 7, 8)
    actual = kernels.avg_pool(
        x.numpy(), (3, 4), stride=(2, 1), padding=((1, 1), (2, 2)), count_padding=count_padding
    )
    same(actual, F.avg_pool2d(x, (3, 4), (2, 1), (1, 2), count_include_pad=count_padding))


def test_trailing_padding_gives_ceil_mode():
    x = randn(1, 2, 7)
    window = {"stride": (2,), "padding": ((0, 1),)}
    same(kernels.avg_pool(x.numpy(), (2,), **window), F.avg_pool1d(x, 2, ceil_mode=True))
    same(kernels.max_pool(x.numpy(), (2,), **window), F.max_pool1d(x, 2, ceil_mode=True))


def test_max_pool_with_ties_and_non_finite_cells():
    x = randn(2, 3, 7, 8).round()
    x[0, 0], x[1, 1, 3, 3] = -torch.inf, torch.nan
    values, indices = F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), return_indices=True)
    window = {"stride": (2, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 2)}
    same(kernels.max_pool(x.numpy(), (3, 2), **window), values)
    same(kernels.max_pool_indices(x.numpy(), (3, 2), **window), indices)


@pytest.mark.parametrize("size", [(10, 14), (3, 4), (1, 9)])
def test_resize(size):
    x = randn(2, 3, 5, 7)
    same(kernels.resize_nearest(x.numpy(), size), F.interpolate(x, size))
    same(
        kernels.resize_nearest(x.numpy(), size, half_pixel=True),
        F.interpolate(x, size, mode="nearest-exact"),
    )
    for corners in (False, True):
        same(
            kernels.resize_linear(x.numpy(), size, align_corners=corners, half_pixel=True),
            F.interpolate(x, size, mode="bilinear", align_corners=corners),
        )


def test_resize_in_the_conventions_that_pytorch_lacks():
    x = np.array([[[0, 10]]], np.float32)
    assert kernels.resize_linear(x, (4,)).tolist() == [[[0, 5, 10, 10]]]
    assert kernels.resize_nearest(x, (3,), align_corners=True).tolist() == [[[0, 10, 10]]]


@pytest.mark.parametrize(
    ("kernel", "exact"),
    [
        (kernels.erf, torch.erf),
        (kernels.sigmoid, torch.sigmoid),
        (kernels.gelu, lambda x: x * torch.erfc(-x / 2**0.5) / 2),
    ],
)
def test_functions_are_accurate_to_float32_in_their_tails_too(kernel, exact):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.logspace(-30, 30, 601)])
    np.testing.assert_allclose(kernel(x.numpy()), exact(x.double()), rtol=2e-7)
    assert kernel(np.array(0.5, np.float16)).dtype == np.float16
    assert np.isnan(kernel(np.array([np.nan], np.float32)))


def test_erf_of_infinity_and_the_tanh_gelu():
    assert kernels.erf(np.array([-np.inf, np.inf], np.float32)).tolist() == [-1, 1]
    x = randn(100) * 3
    same(kernels.gelu(x.numpy(), tanh=True), F.gelu(x, approximate="tanh"))


def test_softmax_and_normalize():
    x = randn(3, 4, 5) * 100
    same(kernels.softmax(x.numpy(), 1), x.softmax(1))
    same(kernels.log_softmax(x.numpy(), 1), x.log_softmax(1))
    same(kernels.normalize(x.numpy(), (1, 2), 0.1), F.layer_norm(x, (4, 5), eps=0.1))
    same(kernels.normalize(x.numpy(), (2,), 0.1, center=False), F.rms_norm(x, (5,), eps=0.1))


def test_depth_to_space():
    x = randn(2, 12, 3, 5)
    same(kernels.depth_to_space(x.numpy(), 2, pixel_shuffle=True), F.pixel_shuffle(x, 2))
    same(kernels.depth_to_space(x.numpy(), 2), F.pixel_shuffle(F.channel_shuffle(x, 4), 2))


@pytest.mark.parametrize("largest", [False, True])
def test_top_k_is_stable(largest):
    x = randn(4, 9, 2).round()
    x[0, 3, 0] = torch.nan
    expected = x.sort(dim=1, descending=largest, stable=True)
    values, positions = kernels.top_k(x.numpy(), 3, 1, largest=largest)
    same(values, expected.values[:, :3])
    same(positions, expected.indices[:, :3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.conv(x, np.ones((2, 3, 1))), "does not fit input"),
        (lambda x: kernels.conv_transpose(x, np.ones((2, 1, 1)), padding=[(2, 2)]), "nothing"),
        (lambda x: kernels.max_pool(x, (5,)), "does not fit"),
        (lambda x: kernels.avg_pool(x, (2,), stride=(0,)), "positive"),
        (lambda x: kernels.top_k(x, 5, 2), "out of range"),
    ],
)
def test_arguments_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 2, 4), np.float32))
