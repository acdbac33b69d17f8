"""Models that can tell an export from an eager call, or one order of keywords from another."""

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling, is_exporting
from torch.testing import assert_close
from transformers.utils import is_torchdynamo_compiling

import offramp
from lowering_checks import as_module, reloaded
from offramp import InputError, OfframpError
from offramp._compiler.importer.assumptions.comparison import Comparison

A, B, C = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.compiler.is_exporting(),
        lambda x: x if is_exporting() else x.softmax(0),
        lambda x: x if is_compiling() is True else (x, x),
        lambda x: x * 2 if is_torchdynamo_compiling() else x,
        lambda x: x + 1 if is_compiling() else x.clamp(max=1000) + 1,
    ],
    ids=["number", "by name", "structure", "wrapper", "only for large inputs"],
)
def test_another_result_under_export_is_an_error(function):
    with pytest.raises(OfframpError, match=r"test_eager_differences.py:\d+\) asks whether"):
        offramp.lower(as_module(function), (A,), backends=[])
    assert not is_exporting() and not is_compiling()


def test_the_exported_branch_can_be_asked_for():
    exported = torch.export.export(as_module(lambda x: x + is_exporting()), (A,))
    assert_close(offramp.lower(exported, backends=[])(B), B + 1)


def checked_if_eager(x):
    if not is_compiling() and x.abs().max() > 10:
        raise ValueError("out of range")
    return x * x.sigmoid() if is_exporting() else nn.functional.silu(x)


@pytest.mark.parametrize("function", [checked_if_eager, lambda x: x + torch.jit.is_tracing()])
def test_equal_branches_lower(function):
    assert_close(offramp.lower(as_module(function), (A,), backends=[])(B), function(B))


def test_an_ordinary_model_is_not_run(monkeypatch):
    monkeypatch.delattr(Comparison, "_outcome")
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    program = offramp.lower(model, (), {"src": A[None, None], "is_causal": False}, backends=[])
    assert_close(program(src=B[None, None], is_causal=False), model(B[None, None]))


class Keywords(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x, **features):
        return x + self.function(features)


class Unpacks(Keywords):
    def forward(self, batch):
        return super().forward(A, **batch)


ORDERED = {
    "all": lambda given: torch.cat(list(given.values())).cumsum(0)[4:8],
    "middle": lambda given: given[list(given)[1]],
    "some": lambda given: torch.sub(*(x for key, x in given.items() if key != "a")),
}
SAME = {key: A.clone() for key in "abc"}


@pytest.mark.parametrize("name", ORDERED)
def test_keywords_keep_an_order_that_matters(name):
    model = Keywords(ORDERED[name])
    program = reloaded(offramp.lower(model, (A,), SAME, backends=[]))
    assert_close(program(a=A, x=C, b=B, c=C), model(C, a=A, b=B, c=C))
    with pytest.raises(InputError, match=r"pass them as \['a', 'b', 'c'\]"):
        program(A, a=A, c=C, b=B)


def test_so_does_a_dict_that_becomes_keywords():
    model, batch = Unpacks(ORDERED["all"]), {"a": A, "b": B, "c": C}
    program = offramp.lower(model, (SAME,), backends=[])
    assert_close(program(batch), model(batch))
    with pytest.raises(InputError, match="exported order"):
        program({"b": B, "a": A, "c": C})


def test_an_order_that_does_not_matter_is_free():
    def function(given):
        return sum(given.values()) * given["b"]

    batch = {"c": C, "a": A, "b": B}
    program = offramp.lower(Keywords(function), (A,), SAME, backends=[])
    assert_close(program(A, **batch), A + function(batch))
    assert_close(offramp.lower(Unpacks(function), (SAME,), backends=[])(batch), A + function(batch))
