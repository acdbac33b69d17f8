"""The ends of fp16's range, on inputs other than the example."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import offramp
from lowering_checks import as_module, assert_close, owners, reloaded
from norm_spellings import CHECKS

LOWEST = torch.finfo().min


def lowered(function, *args, **options):
    return offramp.lower(as_module(function), args, backends=["qnn"], simulate=True, **options)


@pytest.mark.parametrize("check", CHECKS)
def test_in_half_precision(check):
    check(offramp.backend("qnn"))


def test_nan_and_overflow_are_errors():
    program = lowered(lambda x: (x.relu(), x.clamp(-1, 1), x.amax(0, True), x * x), randn(2))
    assert owners(program) == ["qnn"]
    for number in (math.nan, math.inf, -math.inf, 1e5, 300):
        with pytest.raises(offramp.EngineError, match=r"NaN|65504"):
            program(torch.tensor([number, 0.5]))


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (torch.log, 0),
        (torch.log10, -1),
        (torch.rsqrt, 0),
        (torch.sqrt, -1),
        (lambda x: x / x.abs(), 0),
        (lambda x: x**1.5, -1),
    ],
)
def test_a_result_outside_the_domain_is_an_error(function, number):
    program = lowered(function, torch.ones(2))
    assert owners(program) == ["qnn"]
    with pytest.raises(offramp.EngineError, match="undefined"):
        program(torch.tensor([number, 0.5]))


def test_a_tiny_eps_still_guards_a_division():
    def function(x):
        return x / (x.abs() + 1e-12), x / x.abs().clamp(min=1e-9)

    program, x = lowered(function, randn(2)), torch.tensor([0, -0.5])
    assert owners(program) == ["qnn"]
    assert_close(program(x), function(x), 2e-3)


@pytest.mark.parametrize("masked", [-math.inf, LOWEST])
@pytest.mark.parametrize("excluded", [(), ("softmax",)])
def test_additive_masks_cross_partitions(masked, excluded):
    def function(x, mask):
        return ((x @ x.mT + mask[:, None]) / 2).softmax(-1) @ x

    x, mask = randn(2, 3, 4), torch.zeros(2, 3)
    program = reloaded(lowered(function, x, mask, exclude_ops=excluded), simulate=True)
    assert owners(program) == ["qnn", "torch", "qnn"][: 3 if excluded else 1]
    mask[1, 1:] = masked
    assert_close(program(x, mask), function(x, mask), 1e-2)


def test_a_row_with_nothing_to_attend_to():
    def function(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    x, mask = randn(1, 2, 4, 8), torch.zeros(4, 4)
    program = lowered(function, x, mask)
    assert owners(program) == ["host", "qnn"]
    mask[0], mask[1, :2], mask[2, 1:] = -math.inf, -math.inf, LOWEST
    assert_close(program(x, mask), function(x, mask), 1e-2)


def test_masked_scores_that_the_model_returns_are_not_saturated():
    def function(x, keep):
        return x.sin().masked_fill(~keep, -math.inf)

    args = randn(2), torch.tensor([True, False])
    program = lowered(function, *args)
    assert "qnn" in owners(program)
    assert_close(program(*args), function(*args), 1e-2)


def test_verifying_a_concatenation_with_an_empty_tensor():
    def function(empty, x):
        return torch.cat([empty, x]).sin(), x.cos() + empty.sum(0), x.tanh()[:0]

    args = torch.zeros(0, 3), randn(2, 3)
    program = lowered(function, *args)
    assert "qnn" in owners(program)
    assert_close(program(*args), function(*args), 1e-2)


def test_a_huge_factor_is_taken_for_a_mask_only_before_a_softmax():
    def function(x, small, keep):
        masked = (x + (1 - keep) * -1e9).softmax(0)
        return masked, x.sin() / 1e10 + small, small.sin() * -1e10

    args = randn(4), torch.full((4,), 1e-3), torch.tensor([1.0, 0, 1, 1])
    program = lowered(function, *args)
    on_npu = [n.name for p in program.plan.partitions if p.backend == "qnn" for n in p.nodes]
    assert "mul" in on_npu and not {"div", "mul_1"} & set(on_npu)
    for actual, expected in zip(program(*args), function(*args), strict=True):
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0)
