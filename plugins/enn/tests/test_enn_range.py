"""The ends of the float range, on the simulator."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import offramp
from lowering_checks import assert_lowers, assert_refused
from norm_spellings import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_in_half_precision(check):
    check(offramp.backend("enn", simulate_fp16=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_positive_input_passes_whatever_the_slope(dtype):
    numbers = torch.tensor([math.nan, math.inf, -math.inf, 0, 2, -0.5], dtype=dtype)

    def function(x, slope):
        return F.prelu(x, slope), F.prelu(x, numbers), F.leaky_relu(x, math.inf)

    assert_lowers(function, numbers[:, None].repeat(1, 6), numbers, backend="enn")


def test_a_positive_input_passes_whatever_alpha():
    x = torch.tensor([math.inf, 2, 1e-20, -1])
    assert_lowers(lambda x: (F.elu(x, math.inf), F.elu(x, math.nan)), x, backend="enn")


def test_the_float32_simulator_has_float32s_range():
    assert_lowers(lambda x: (x * 2, F.normalize(x, dim=0)), torch.randn(8) * 1e9, backend="enn")


def test_a_nan_in_a_later_key_reaches_no_earlier_query():
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    key[0, 0, 3, 0] = math.nan
    attention = partial(F.scaled_dot_product_attention, is_causal=True)
    assert_lowers(attention, query, key, value, backend="enn")


def test_a_constant_beyond_half_precision_is_refused():
    backend = offramp.backend("enn", simulate_fp16=True)
    assert_refused(lambda x: x / 1e6, torch.randn(3) * 1e4, backend=backend, reason="65504")
