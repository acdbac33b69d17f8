"""Calls that ExecuTorch's MPS delegate got wrong, one test for each fault."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import lowering_checks

assert_lowers = functools.partial(lowering_checks.assert_lowers, backend="mps")


def test_transposed_and_3d_convolutions_are_not_plain_ones():
    assert_lowers(nn.ConvTranspose2d(2, 2, 3, 2, 1, output_padding=1), randn(1, 2, 4, 4))
    assert_lowers(nn.Conv3d(2, 2, 2), randn(1, 2, 3, 3, 3))


def test_casts_are_kept_and_scalars_take_the_tensors_dtype():
    assert_lowers(lambda x: (x.to(torch.int32), x.half() * 2, x.bool()), tensor([-1.7, 0.0, 0.4]))


def test_addmm_scales():
    def addmm(b, x, w):
        return torch.addmm(b, x, w, beta=0.5, alpha=-2)

    assert_lowers(addmm, randn(2), randn(3, 4), randn(4, 2))


def test_max_pool_without_a_stride():
    assert_lowers(lambda x: F.max_pool2d(x, 2), randn(1, 2, 4, 6))


def test_norms_without_weight_and_bias():
    norms = nn.Sequential(
        nn.BatchNorm2d(2, affine=False), nn.LayerNorm(3, elementwise_affine=False)
    )
    norms[0].running_mean.normal_()
    assert_lowers(norms.eval(), randn(2, 2, 3, 3))


def test_batch_norms_other_two_outputs_are_empty():
    def norm(x, mean, variance):
        call = torch.ops.aten._native_batch_norm_legit_no_training
        return call(x, variance, mean, mean, variance, 0.1, 1e-3)

    assert_lowers(norm, randn(2, 3, 4), randn(3), torch.rand(3))


def test_layer_norms_third_output_is_the_reciprocal_deviation():
    x = tensor([[0.0, 8.0]])
    program = assert_lowers(lambda x: torch.native_layer_norm(x, (2,), None, None, 9.0), x)
    assert program(x)[2].item() == pytest.approx(1 / 5)


def test_tanh_gelu():
    assert_lowers(lambda x: F.gelu(x, approximate="tanh"), torch.linspace(-3, -1, 9))


def test_ceil_mode_with_and_without_padding():
    def pools(x):
        padded = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        return F.avg_pool2d(x, 4, ceil_mode=True), padded

    assert_lowers(pools, randn(1, 2, 6, 7))


def test_expand_that_adds_axes():
    assert_lowers(lambda x: x.expand(2, 4, 3, 5), randn(3, 1))


def test_embedding_returns_the_stored_padding_row():
    embedding = nn.Embedding.from_pretrained(randn(4, 3), padding_idx=1)
    assert_lowers(embedding, tensor([[1, 0, 3]]))


def test_round_sends_ties_to_even():
    assert_lowers(lambda x: x.round(), tensor([-2.5, -0.5, 0.5, 1.5, 2.5]))


def test_log_softmax_does_not_underflow():
    assert_lowers(lambda x: x.log_softmax(-1), tensor([[0.0, -200.0, 150.0]]))


def test_integer_division():
    def divisions(a, b):
        return a / b, a.div(b, rounding_mode="floor"), a.div(b, rounding_mode="trunc")

    assert_lowers(divisions, tensor([7, -7, 2**40 + 3]), tensor([2, 2, -2]))
    assert_lowers(divisions, tensor([7, -7]), tensor([2, 2]))


def test_negative_axes_and_int64_pooling_indices():
    def calls(x):
        pooled = F.max_pool2d(x, 2, return_indices=True)
        return torch.ops.aten.slice(x, -2, 1, 3), x.permute(0, -1, -3, -2), pooled

    assert_lowers(calls, randn(1, 2, 4, 6))


def test_equal_scalars_of_different_dtypes_stay_apart_across_lowerings():
    n = tensor([2**40 + 1])
    assert_lowers(lambda n, x: (n + 1, x + 1.0), n, randn(2))
    assert_lowers(lambda n, x: (x + 1, n + 1), n, randn(2))
