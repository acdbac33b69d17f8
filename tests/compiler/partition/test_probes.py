"""Values that saturate inside a partition of Qualcomm's fp16 emulator, and come back into range."""

import math

import pytest
import torch
from torch import nn

import offramp
from lowering_checks import as_module, assert_close, owners, reloaded

LOWEST = torch.finfo().min


def lowered(function, *args, **options):
    return offramp.lower(as_module(function), args, backends=["qnn"], simulate=True, **options)


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x, y: x * y / y, 1000),
        (lambda x, y: x * -y * 0.001, 1000),
        (lambda x, y: (x + y) / x, 40000),
        (lambda x, y: x.square() - y.square() * 0.5, 400),
        (lambda x, y: (x.exp() + y).log(), 12),
        (lambda x, y: (x[None] @ y[:, None]).sqrt(), 1000),
        (lambda x, y: 1 / (x * y).reshape(2, 2).t(), 1000),
    ],
)
def test_saturation_inside_is_an_error(function, number):
    small, large = torch.tensor([[1.0, 2, 3, 4], [1, 2, number, 4]])
    program = reloaded(lowered(function, small, small + 1, verify=False), simulate=True)
    assert owners(program) == ["qnn"]
    assert_close(program(small, small), function(small, small), 1e-2)
    with pytest.raises(offramp.EngineError, match="value inside it"):
        program(large, large)


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(4),
        nn.RMSNorm(4),
        lambda y: nn.functional.group_norm(y[:, :, None], 1),
        lambda y: nn.functional.instance_norm(y[None]),
        lambda y: y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
        nn.functional.normalize,
        lambda y: y / y.norm(),
        lambda y: (y - y.mean(0)) / y.std(0),
        lambda y: nn.functional.cosine_similarity(y, y.flip(0)),
    ],
)
@pytest.mark.parametrize("residual", [0, -1])
def test_a_layer_that_saturates_on_its_way_to_a_norm_is_an_error(norm, residual):
    weight = torch.diag(torch.tensor([100.0, 50, 20, 10]))

    def function(x):
        return norm(nn.functional.linear(x, weight) + residual * x)

    x = torch.tensor([[1.0, 3, 2, -4], [4, 1, -2, 3]])
    program = lowered(function, x)
    assert owners(program) == ["qnn"]
    assert_close(program(x * 100), function(x * 100), 1e-2)
    with pytest.raises(offramp.EngineError, match="value inside it"):
        program(x * 300)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(4, -0.5), nn.RMSNorm(4, -0.5), nn.GroupNorm(1, 4, -0.5)]
)
def test_a_norm_with_a_negative_eps_leaves_the_engine(norm):
    x = torch.tensor([[1.0, 3, 2, -4], [4, 1, -2, 3]])
    program = offramp.lower(norm.eval(), (x,), backends=["qnn"], simulate=True)
    assert "qnn" not in owners(program)
    assert_close(program(x * 200), norm(x * 200), 1e-5)


def test_nodes_that_saturate_on_the_example_leave_the_engine():
    x = torch.tensor([1.0, 1000])
    program = lowered(lambda x, y: (x * y / y).relu(), x, x.clone())
    assert "qnn" in owners(program)
    assert any("1e+06" in refusal.reason for refusal in program.plan.refusals)
    assert_close(program(x, x), x, 1e-2)


def test_a_gate_needs_no_probe():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, as_module(lambda x: x * x.sigmoid() / 2), layer)
    plan = offramp.partition(model.eval(), (torch.ones(2, 4),), backends=["qnn"])
    (part,) = plan._planned[0].variants[0].region.parts
    assert part.backend == "qnn" and not part.probes


def filled(x, mask):
    return (x * 20).masked_fill(mask < 0, -math.inf).softmax(-1) @ x


def added(x, mask):
    return ((x + mask) / 2).softmax(0)


@pytest.mark.parametrize("excluded", [(), ("softmax",)])
@pytest.mark.parametrize("function", [filled, added])
def test_a_row_of_minus_infinity_is_an_error(function, excluded):
    x, mask = torch.linspace(-1, 2, 9).reshape(3, 3), torch.zeros(3, 3)
    program = lowered(function, x, mask, exclude_ops=excluded)
    assert "qnn" in owners(program)
    mask[1:, 1:] = -math.inf
    assert_close(program(x, mask), function(x, mask), 2e-2)
    mask[2, :] = mask[:, 2] = -math.inf
    with pytest.raises(offramp.EngineError, match="row that is all -inf"):
        program(x, mask)


def test_a_row_of_the_lowest_float_has_equal_weights():
    x, mask = torch.linspace(-1, 2, 9).reshape(3, 3), torch.zeros(3, 3)
    program = lowered(added, x, mask)
    mask[:, 2] = LOWEST
    assert owners(program) == ["qnn"]
    assert_close(program(x, mask), added(x, mask), 1e-2)


@pytest.mark.parametrize("function", [filled, added])
def test_such_a_row_in_the_example_moves_the_softmax(function):
    x, mask = torch.linspace(-1, 2, 9).reshape(3, 3), torch.zeros(3, 3)
    mask[2, :] = mask[:, 2] = -math.inf
    assert_close(lowered(function, x, mask)(x, mask), function(x, mask), 2e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, keep: torch.where(keep, (x.exp() - 1) / 100, x),
        lambda x, keep: torch.where(~keep, x, x.exp().log1p()),
        lambda x, keep: (x * x / (x + 3)).masked_fill(~keep, 0),
        lambda x, keep: torch.where(keep[:, None], x / (300 - x[:, None]) / 100, x),
    ],
)
def test_saturation_counts_only_where_it_is_selected(function):
    x, keep = torch.tensor([1.0, -2, 3]), torch.tensor([True, True, False])
    program = lowered(function, x, keep, verify=False)
    assert owners(program)[-1] == "qnn" and "torch" not in owners(program)
    x[2] = 300
    torch.testing.assert_close(program(x, keep), function(x, keep), rtol=1e-2, atol=1e-3)
    with pytest.raises(offramp.EngineError, match="value inside it"):
        program(x, ~keep)


def test_a_value_that_is_also_read_outside_its_branch_is_probed_whole():
    def function(x, keep):
        square = x * x
        return torch.where(keep, square, x) + square * 1e-3

    x, keep = torch.tensor([1.0, 300]), torch.tensor([True, False])
    with pytest.raises(offramp.EngineError, match="value inside it"):
        lowered(function, x / 100, keep)(x, keep)


def test_a_written_out_sigmoid_may_saturate():
    def function(x):
        return 1 / (1 + torch.exp(-x)), x / (torch.exp(-x) + 1)

    x = torch.tensor([-30.0, -12, 1, 30])
    program = lowered(function, x / 10)
    assert owners(program) == ["qnn"]
    torch.testing.assert_close(program(x), function(x), rtol=1e-2, atol=1e-3)
    with pytest.raises(offramp.EngineError, match="value inside it"):
        lowered(lambda x: x.exp() / (1 + x.exp()) * x, x / 10)(x)


def test_a_row_of_minus_infinity_whose_weights_are_replaced():
    def function(x, hidden, zeroed):
        return x.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(zeroed, 0) @ x

    x, hidden = torch.linspace(-1, 2, 9).reshape(3, 3), torch.eye(3).bool()
    program = lowered(function, x, hidden, hidden.clone())
    assert owners(program) == ["qnn"]
    hidden[2] = True
    assert_close(program(x, hidden, hidden), function(x, hidden, hidden), 1e-2)
    with pytest.raises(offramp.EngineError, match="row that is all -inf"):
        program(x, hidden, torch.eye(3).bool())
