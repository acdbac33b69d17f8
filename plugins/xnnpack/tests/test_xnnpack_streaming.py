"""Linear layers on few rows run with their operands swapped."""

from collections import Counter

import pytest
import torch
from torch import nn, randn

from cases import net
from lowering_checks import assert_close, assert_lowers, reloaded


def operators(program, x):
    return Counter(operator.type for operator in program.profile(x).operators)


def gated():
    def forward(m, x):
        hidden = nn.functional.gelu(m.gate(x)) * m.up(x).relu()
        return x + m.down(hidden)

    up = nn.Linear(256, 300, bias=False)
    return net(forward, gate=nn.Linear(256, 300), up=up, down=nn.Linear(300, 256)).eval()


@pytest.mark.parametrize("shape", [(32, 256), (1, 61, 256), (1, 1, 128, 256)])
def test_only_the_last_of_a_run_is_transposed_back(shape):
    module, x = gated(), randn(shape)
    program = reloaded(assert_lowers(module, x))
    found = operators(program, x)
    assert (found["batch_matrix_multiply"], found["static_transpose"]) == (3, 1)
    x[..., 3, 5], x[..., 7, 0] = torch.nan, torch.inf
    assert_close(program(x), module(x), 1e-5)


@pytest.mark.parametrize("shape", [(256,), (33, 256), (2, 32, 256), (160, 256)])
def test_other_shapes_keep_their_packed_weights(shape):
    x = randn(shape)
    assert operators(assert_lowers(gated(), x), x)["fully_connected"] == 3


def test_a_result_may_be_needed_both_ways():
    def forward(m, x):
        y = m.first(x)
        return y, m.second(y.tanh()) * y, y + x[:1], y.softmax(-1)

    assert_lowers(
        net(forward, first=nn.Linear(256, 256), second=nn.Linear(256, 256)), randn(64, 256)
    )


def test_a_dynamic_program_chooses_at_each_size():
    module, shapes = gated(), ({1: torch.export.Dim.DYNAMIC},)
    program = assert_lowers(module, randn(1, 5, 256), dynamic_shapes=shapes)
    for rows, packed in [(64, 0), (65, 3), (31, 0), (1, 3)]:
        x = randn(1, rows, 256)
        assert_close(program(x), module(x), 1e-5)
        assert operators(program, x)["fully_connected"] == packed
