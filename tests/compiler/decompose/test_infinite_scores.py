"""Attention gives zeros for a row of scores that are all -inf, whatever made them so."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import offramp
from lowering_checks import assert_lowers


@pytest.mark.parametrize("backend", ["xnnpack", "mps", "enn", "openvino"])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "written out"])
def test_rows_of_minus_infinity(backend, kind):
    def forward(q, k, v, mask):
        if kind == "written out":  # This gives NaN.
            return (q @ k.mT + mask).softmax(-1) @ v
        mask = mask if kind == "masked" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")

    (q, k, v), mask = randn(3, 1, 2, 6, 8), torch.zeros(6, 6)
    q[:, :, 1], q[:, :, 2], mask[3], mask[4, 1:] = -math.inf, -3e38, -math.inf, -math.inf
    assert_lowers(forward, q, k.abs() + 9, v, mask, backend=backend)


@pytest.mark.parametrize(("queries", "keys"), [(2, 40000), (1100, 1000)])
def test_in_stages_and_in_blocks(queries, keys):
    q, k, v = randn(1, 1, queries, 2), randn(1, 1, keys, 2).abs() + 1, randn(1, 1, keys, 2)
    q[:, :, 1] = -math.inf
    assert_lowers(F.scaled_dot_product_attention, q, k, v)


@pytest.mark.parametrize("query", [-math.inf, -6e4])
def test_half_precision_cannot_tell_such_a_row_from_an_overflow(query):
    q, k, v = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 4, 4), randn(1, 1, 4, 4)
    backend = offramp.backend("enn", simulate_fp16=True)
    program = assert_lowers(F.scaled_dot_product_attention, q, k, v, backend=backend)
    q[:, :, 1] = query
    with pytest.raises(offramp.OfframpError, match="all -inf in half precision"):
        program(q, k, v)
