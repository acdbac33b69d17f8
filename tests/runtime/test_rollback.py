"""A call that fails changes no state, even a KV cache that `host` updates in place."""

import copy

import numpy as np
import pytest
import torch

import offramp
from cases import net
from offramp._runtime import undo
from offramp._runtime.calling import Convention


def by_index(cache, x, position):
    cache.index_copy_(0, position, x)


def by_accumulation(cache, x, position):
    cache.index_put_((position // 4,), x, accumulate=True)  # The indices repeat.


def by_slice(cache, x, position):
    cache[1:4:2] = x


def arguments(number, row=0):
    return (
        torch.full((2, 3), float(number)),
        torch.tensor([number % 4, 3 - number % 4]),
        torch.tensor([row]),
    )


@pytest.fixture(scope="module", params=[by_index, by_accumulation, by_slice])
def lowered(request):
    def forward(m, x, position, row):
        request.param(m.keys, x, position)
        request.param(m.values, x + 1, position)
        x.neg_()
        return m.keys[row], m.values[row]

    model = net(forward, keys=torch.zeros(4, 3), values=torch.ones(4, 3)).eval()
    return model, offramp.lower(copy.deepcopy(model), arguments(0), backends=["host"])


@pytest.fixture
def pair(lowered):
    """The model and its program after one call, since the first works on a copy of the cache."""
    model, program = map(copy.deepcopy, lowered)
    torch.testing.assert_close(program(*arguments(1)), model(*arguments(1)))
    return model, program


def assert_same_state(model, program):
    caches = list(program._instance.state.values())
    np.testing.assert_equal(caches, [model.keys.numpy(), model.values.numpy()])
    torch.testing.assert_close(program(*arguments(3)), model(*arguments(3)))
    assert all(
        old is new for old, new in zip(caches, list(program._instance.state.values()), strict=True)
    )


def test_a_bad_index_after_the_update(pair):
    x, *others = arguments(4, row=9)
    with pytest.raises(offramp.InputError, match="index 9"):
        pair[1](x, *others)
    assert (x == 4).all()
    assert_same_state(*pair)


def test_ctrl_c_after_the_update(pair, monkeypatch):
    saved = []

    def interrupt(*args):
        saved.extend(entries.shape for _, _, entries in undo.active_log.get())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Convention, "results", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pair[1](*arguments(4))
    assert saved == [(2, 3), (2, 3)]  # Only the overwritten rows.
    assert undo.active_log.get() is None
    assert_same_state(*pair)


def test_ctrl_c_while_inputs_are_written_back_completes_the_update(pair, monkeypatch):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model, program = pair
    x, *others = arguments(4)
    monkeypatch.setattr(Convention, "write_back", interrupt)
    with pytest.raises(KeyboardInterrupt):
        program(x, *others)
    model(*arguments(4))
    assert (x == -4).all()
    assert_same_state(model, program)
