"""The kit excuses rounding where PyTorch itself is sensitive to it, and nothing else."""

import math

import pytest
import torch

from offramp.testing._judge import Precision, is_identity, judge
from offramp.testing._sample import Sample

SINGLE = Precision(1e-4)
HALF = Precision(5e-3, largest=65504, propagates_nan=False)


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
    assert verdict(function, in_half(function), values, HALF) == ("", "ill-conditioned")
    assert verdict(function, in_half(function), values, Precision(1e-6)).fault


@pytest.mark.parametrize("values", [[math.nan, 1.0], [-1.0, 4.0]])
def test_nan_counts_unless_the_backend_declares_otherwise(values):
    def backend(x):
        return x.sqrt().nan_to_num()

    assert verdict(torch.sqrt, backend, values).fault
    assert verdict(torch.sqrt, backend, values, HALF) == ("", "beyond the declared range")


def test_a_convolution_before_the_op_may_break_ties_but_not_move_elements():
    x = torch.arange(12.0).reshape(1, 2, 2, 3) % 3
    plain, after_conv = (Sample(torch.eq, (x, 1), after_conv=flag) for flag in (False, True))
    inexact, misplaced = [x * 1.0001 == 1, x], [x.roll(1, -1) == 1, x]
    assert judge(after_conv, inexact, after_conv.eager(), HALF) == ("", "ill-conditioned")
    assert judge(after_conv, misplaced, after_conv.eager(), HALF).fault
    assert judge(plain, inexact, plain.eager(), HALF).fault


def test_a_no_op_is_told_from_an_op_that_happens_to_change_nothing():
    x = torch.tensor([0.5, 2.0])
    assert is_identity(Sample(torch.clone, (x,)))
    assert not is_identity(Sample(torch.relu, (x,)))
    assert not is_identity(Sample(torch.clamp, (x, -5, 5)))
