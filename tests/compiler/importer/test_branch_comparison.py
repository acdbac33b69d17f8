"""Comparing a module with its graph at size 1 reads each large weight once, and misses nothing."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch.export import Dim

import offramp
from offramp._compiler.importer.assumptions import comparison
from offramp._compiler.importer.entry import import_model


class Branching(torch.nn.Module):
    def __init__(self, one_row):
        super().__init__()
        self.first, self.second = torch.nn.Linear(512, 512), torch.nn.Linear(512, 512)
        self.one_row = one_row

    def forward(self, x):
        return self.one_row(self, x) if x.shape[0] == 1 else self.first(x)


def branches(module, x=None):
    x = torch.randn(3, 512) if x is None else x
    return import_model(module.eval(), (x,), None, ({0: Dim.AUTO},)).branches


def write_after_use(self, x):
    y = self.first(x)
    self.first.weight.data.mul_(2)
    return y


@pytest.mark.parametrize(
    "one_row",
    [
        lambda self, x: self.first(x * 2),
        lambda self, x: self.second(x),
        lambda self, x: self.first(x).add_(1),
        lambda self, x: torch.nn.functional.linear(x, self.first.weight),
        lambda self, x: torch.nn.functional.linear(x, self.first.weight.t(), self.first.bias),
        write_after_use,
    ],
    ids=["input", "weight", "result", "bias", "transposed", "write_after_use"],
)
def test_another_matmul_is_noticed(one_row):
    torch.manual_seed(0)
    assert branches(Branching(one_row))


def test_an_equal_matmul_runs_once(monkeypatch):
    def matmuls():
        with torch.profiler.profile(record_shapes=True) as profile:
            assert not branches(Branching(lambda self, x: self.first(x)))
        events = (event for event in profile.events() if event.name == "aten::addmm")
        return sum(event.input_shapes[1] == [1, 512] for event in events)

    torch.manual_seed(0)
    shared = matmuls()
    monkeypatch.setattr(comparison, "large_weights", lambda model: set())
    assert matmuls() - shared == len(comparison._SCALES)  # One for each trial on random data.


@pytest.mark.slow
def test_a_map_over_no_rows():
    class Mapping(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] == 0 else map_rows(lambda row: row + 1, x)

    program = offramp.lower(Mapping().eval(), (torch.ones(3, 2),), dynamic_shapes=({0: Dim.AUTO},))
    assert program(torch.ones(1, 2)).tolist() == [[2, 2]]
    with pytest.raises(offramp.InputError, match="takes another branch"):
        program(torch.ones(0, 2))
