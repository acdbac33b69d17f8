"""Branches, loops, and sizes and numbers that depend on data."""

import pytest
import torch
from torch import nn, randn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import offramp
from call_sequences import assert_behaves
from cases import net
from lowering_checks import as_module, assert_close, owners


def test_a_cond_in_a_loop_is_delegated():
    def forward(self, x, limit):
        def body(i, x):
            return i + 1, torch.cond(i % 2 == 0, self.even, lambda x: x.tanh() * 2, (x,))

        return while_loop(lambda i, x: i < limit, body, (tensor(0), x))

    calls = [(randn(2, 3), tensor(limit)) for limit in (3, 0, 4)]
    module = net(forward, even=nn.Linear(3, 3)).eval()
    program = assert_behaves(module, *calls, fallback=False, verify=True)
    assert owners(program).count("xnnpack") == 2


def test_a_loop_that_counts_in_python_ints():
    def function(x):
        return while_loop(lambda i, x: x.sum() < 50, lambda i, x: (i + 1, x * 2 + i), (0, x))[1]

    assert_behaves(function, torch.ones(3), torch.rand(3), torch.full((3,), 20.0))


def test_map_and_scan():
    def forward(self, xs, start):
        def step(state, x):
            state = self.cell(x + state).tanh()
            return state, state * 2

        squares = map_rows(lambda x, other: (x * other).square(), xs, start)
        return scan(step, start, squares, reverse=True)

    module = net(forward, cell=nn.Linear(3, 3)).eval().requires_grad_(False)
    assert_behaves(module, (randn(4, 3), randn(3)), fallback=False, verify=True)


def test_branches_that_differ_in_shape_or_give_constants():
    def function(x):
        y, z = torch.cond(
            x.sum() > 0, lambda: (x[:2] * 2, torch.ones(2)), lambda: (x + 1, torch.zeros(2))
        )
        return y.sin(), z + 1

    assert_behaves(function, torch.ones(5), -torch.ones(5))


def test_mutation_and_random_numbers_in_a_branch():
    def overwrite(x):
        y = x + torch.rand(3)
        y[0] = 1
        return y

    def function(x):
        return torch.cond(x.sum() > 0, overwrite, torch.sin, (x,)), torch.rand(2)

    assert_behaves(function, torch.ones(3), -torch.ones(3))


def test_shapes_that_depend_on_data():
    def function(x):
        kept = x.sin()[x > 0]
        grid = torch.zeros(kept.shape[0], 2) + kept.unsqueeze(1).view_as(kept[:, None])
        return grid, kept.new_ones(kept.shape), x.nonzero(), kept.sum().cos(), kept.shape[0]

    assert_behaves(function, randn(6), -torch.ones(6), torch.ones(6))


def test_an_item_as_a_size():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x.narrow(0, 0, n).relu(), n + 1

    program = assert_behaves(function, *[(randn(5), tensor(n)) for n in (2, 0, 5)])
    with pytest.raises(offramp.OfframpError, match="assertion"):
        program(randn(5), tensor(6))


def test_an_item_as_a_number_needs_no_torch():
    def forward(self, x, n):
        top, count = x.max().item(), n.item()
        scaled = x / (top * top + 1) * self.scale.item() + count // 2
        return (
            scaled,
            n * top,
            x > top / 2,
            torch.full((2,), count % 3),
            n * (count - 1),
            x[n[0] // 2],
        )

    calls = [(randn(5), tensor([n], dtype=torch.int32)) for n in (7, -3)]
    assert_behaves(net(forward, scale=tensor(0.3)).eval(), *calls, fallback=False)


def test_assertions_need_no_torch_and_still_fail():
    def function(x, n):
        torch._assert_async((x > 0).all(), "x must be positive")
        torch._check(n.item() < 4)
        return x.log()

    program = assert_behaves(function, (torch.rand(3) + 1, tensor(3)), fallback=False)
    with pytest.raises(offramp.OfframpError, match="x must be positive"):
        program(-torch.ones(3), tensor(3))
    with pytest.raises(offramp.OfframpError, match="assertion"):
        program(torch.ones(3), tensor(4))


def test_a_checked_size_that_turns_out_otherwise():
    def function(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] == 2)
        return kept.sin()

    program = assert_behaves(function, tensor([1.0, -1, 2]))
    with pytest.raises(offramp.OfframpError, match=r"assertion|torch\._check"):
        program(torch.ones(3))


def test_unique_along_the_last_axis():
    x = torch.tensor([[1.0, 1.0, 2.0], [3.0, 3.0, 4.0]])
    module = as_module(lambda x: torch.unique_consecutive(x, return_counts=True, dim=-1))
    assert_close(offramp.lower(module, (x,), backends=["xnnpack"])(x), module(x))
