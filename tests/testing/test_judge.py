"""The kit excuses rounding where PyTorch itself is sensitive to it, and nothing else."""

import math

import pytest
import torch

from offramp.testing._judge import Precision, Verdict, is_identity, judge
from offramp.testing._sample import Sample

SINGLE = Precision(1e-4)
HALF = Precision(5e-3, largest=65504, propagates_nan=False)
ILL_CONDITIONED = Verdict(leniency="ill-conditioned")
BEYOND = Verdict(leniency="beyond the declared range")


def verdict(function, backend, values, precision=SINGLE):
    x = torch.tensor(values)
    sample = Sample(function, (x,))
    given = x.clone()
    return judge(sample, [backend(given), given], sample.eager(), precision)


def in_half(function):
    return lambda x: function(x.half().float())


@pytest.mark.parametrize("precision", [SINGLE, HALF])
@pytest.mark.parametrize(
    ("function", "backend", "values"),
    [
        (torch.round, lambda x: (x + 0.5).floor(), [0.5, 1.5, 2.5]),
        (torch.argmax, lambda x: len(x) - 1 - x.flip(0).argmax(), [0.3, 0.7123, 0.7123]),
        (torch.exp, lambda x: x.exp() * 1.02, [0.1, 0.7]),
        (torch.floor, torch.trunc, [-0.3, 1.7]),
        (torch.neg, lambda x: -x.double(), [1.0]),
        (torch.neg, lambda x: -x[None], [1.0]),
        (torch.neg, lambda x: x.neg_(), [1.0]),
        (torch.sqrt, lambda x: x * math.nan, [1.0]),
        (torch.sqrt, torch.abs, [-1.0, 4.0]),
        # Just past the tolerance, where the result moves no further than the input.
        (torch.neg, lambda x: x * -1.006, [0.3, 0.7123]),
        # Beside an input that is beyond the declared range.
        (torch.neg, torch.abs, [math.nan, 2.0]),
        (torch.relu, torch.abs, [-math.inf, -2.0]),
        (lambda x: x.view(2, 2).sum(1), lambda x: x[::2], [math.inf, 1.0, 2.0, 3.0]),
    ],
)
def test_faults_are_not_put_down_to_rounding(function, backend, values, precision):
    assert verdict(function, backend, values, precision).fault


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.floor, [2.9999, 0.4]),
        (torch.sum, [100.01, -100.02]),
        (torch.argmax, [1.2345, 1.23451]),
        (lambda x: x[0] == x[1], [1.2345, 1.23451]),
    ],
)
def test_rounding_is_excused_only_at_the_declared_precision(function, values):
    assert verdict(function, in_half(function), values, HALF) == ILL_CONDITIONED
    assert verdict(function, in_half(function), values, Precision(1e-6)).fault


@pytest.mark.parametrize("values", [[math.nan, 1.0], [-1.0, 4.0]])
def test_nan_counts_unless_the_backend_declares_otherwise(values):
    def backend(x):
        return x.sqrt().nan_to_num()

    assert verdict(torch.sqrt, backend, values).fault
    assert verdict(torch.sqrt, backend, values, HALF) == BEYOND


def test_a_result_beyond_the_range_does_not_widen_the_tolerance_of_the_others():
    def saturated(x):
        return x.exp().clamp(max=65504)

    assert verdict(torch.exp, saturated, [20.0, 1.0], HALF) == BEYOND
    assert verdict(torch.exp, lambda x: saturated(x) + 9, [20.0, 1.0], HALF).fault


def test_a_result_is_unstable_only_if_half_precision_ruins_it_in_pytorch():
    def inverse(x):
        return torch.linalg.pinv(x[:, None] * x)

    values = [0.3123, 0.7123, 1.9]
    assert verdict(inverse, lambda x: inverse(x) + 1, values, HALF).unstable
    assert not verdict(inverse, lambda x: inverse(x) + 1, values, SINGLE).unstable
    assert not verdict(inverse, lambda x: inverse(x).double(), values, HALF).unstable
    assert not verdict(torch.lgamma, torch.exp, values, HALF).unstable


def test_a_convolution_before_the_op_may_break_ties_but_not_move_elements():
    x = torch.arange(12.0).reshape(1, 2, 2, 3) % 3
    plain, after_conv = (Sample(torch.eq, (x, 1), after_conv=flag) for flag in (False, True))
    inexact, misplaced = [x * 1.0001 == 1, x], [x.roll(1, -1) == 1, x]
    assert judge(after_conv, inexact, after_conv.eager(), HALF) == ILL_CONDITIONED
    assert judge(after_conv, misplaced, after_conv.eager(), HALF).fault
    assert judge(plain, inexact, plain.eager(), HALF).fault


def test_a_no_op_is_told_from_an_op_that_happens_to_change_nothing():
    x = torch.tensor([0.5, 2.0])
    assert is_identity(Sample(torch.clone, (x,)))
    assert not is_identity(Sample(torch.relu, (x,)))
    assert not is_identity(Sample(torch.clamp, (x, -5, 5)))
