"""A cache is updated in its own memory, but only where nothing could tell."""

import copy

import pytest
import torch
from torch import randn

import offramp
from cases import net
from lowering_checks import assert_close, reloaded


def by_index(m, x, position):
    m.cache.index_copy_(0, position, x.tanh())
    return m.cache, (m.cache @ x.T).softmax(0)


def reads_the_old_value(m, x, position):
    before = m.cache.clone()
    m.cache.index_copy_(0, position, x.tanh())
    return m.cache, before + m.cache


@pytest.mark.parametrize(("forward", "in_place"), [(by_index, True), (reads_the_old_value, False)])
def test_cache(forward, in_place):
    model = net(forward, cache=randn(4, 3)).eval()
    calls = [(randn(1, 3), torch.tensor([position])) for position in (2, 0, 3)]
    program = reloaded(offramp.lower(model, calls[0], backends=["xnnpack"]))
    for _ in range(2):
        eager, results, expected, memory = copy.deepcopy(model), [], [], []
        for call in calls:
            results.append(program(*call))
            expected.append(copy.deepcopy(eager(*call)))
            memory.append(next(iter(program._instance.state.values())))
        assert_close(results, expected)
        assert (memory[0] is memory[-1]) == in_place
        program.reset()
