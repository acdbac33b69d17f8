"""The core holds any backend to the range that it declares. This one saturates, and drops NaN."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import offramp
import toy_backend
from lowering_checks import as_module, assert_close, owners, reloaded
from offramp._plugin import discovery
from offramp._runtime.float_range import checked
from offramp._runtime.steps import open_step, settings_for
from toy_backend import toy_installed  # noqa: F401


@pytest.fixture
def saturating(monkeypatch):
    plugin, run = discovery.plugin("toy"), toy_backend.Runtime.run
    declared = dataclasses.replace(plugin.backend, propagates_nan=False)
    monkeypatch.setitem(vars(plugin), "backend", declared)
    monkeypatch.setattr(
        toy_backend.Runtime,
        "run",
        lambda *args: [np.nan_to_num(y).clip(-65504, 65504) for y in run(*args)],
    )
    return offramp.backend("toy", largest=65504.0)


def lowered(function, backend, x=None, **options):
    x = torch.ones(2) if x is None else x
    return offramp.lower(as_module(function), (x,), backends=[backend], **options)


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (math.nan, "an input .* holds NaN"),
        (math.inf, "an input .* holds inf"),
        (-math.inf, "an input .* holds -inf"),
        (-1e5, "an input .* holds -100000, .* up to 65504"),
        (-4e4, "a result .* partition 0 on toy overflowed.*exclude_modules"),
    ],
)
def test_a_value_out_of_range_is_an_error(saturating, number, message):
    program = lowered(lambda x: x * 2, saturating)
    assert owners(program) == ["toy"]
    for candidate in (program, reloaded(program)):
        with pytest.raises(offramp.EngineError, match=message):
            candidate(torch.tensor([1, number]))
        assert candidate(torch.tensor([1, 3e4])).tolist() == [2, 6e4]


def test_a_mask_may_be_very_negative_but_not_very_positive(saturating):
    def function(x):
        return (x + 1).softmax(-1)

    program = reloaded(lowered(function, saturating))
    assert owners(program) == ["toy", "torch"]
    for masked in (-math.inf, torch.finfo().min, -1e9):
        assert program(torch.tensor([1, masked])).tolist() == [1, 0]
    for number in (1e9, math.nan):
        with pytest.raises(offramp.EngineError, match="an input"):
            program(torch.tensor([1, number]))


@pytest.mark.parametrize(
    "function", [lambda x: (x + 1).log_softmax(-1), lambda x: (x * 1e-6).softmax(-1)]
)
def test_a_value_whose_size_matters_is_no_mask(saturating, function):
    with pytest.raises(offramp.EngineError, match="an input"):
        lowered(function, saturating)(torch.tensor([1, -1e6]))


def test_verify_moves_the_nodes_that_the_example_takes_out_of_range(saturating):
    def function(x):
        return x[:2] * 2, x[2:].sin()

    x = torch.tensor([math.nan, 1e6, 1, 2])
    program = lowered(function, saturating, x, verify=True)
    assert [r.node.op for r in program.plan.refusals if "slice" not in r.node.op] == [
        "aten.mul.Tensor"
    ]
    assert "toy" in owners(program)
    assert_close(program(x), function(x))


def test_an_engine_that_propagates_nan_is_given_it():
    program = lowered(lambda x: x * 2, offramp.backend("toy", largest=65504.0))
    assert owners(program) == ["toy"]
    x = torch.tensor([math.nan, -math.inf])
    assert_close(program(x), x)
    with pytest.raises(offramp.EngineError, match="holds 100000"):
        program(torch.tensor([math.nan, 1e5]))


def test_a_backend_without_limits_is_called_directly():
    executable = lowered(torch.sin, "toy")._forward._executable
    (step,) = executable.main.steps
    adapter = open_step(
        step, executable.weights, settings_for(discovery.plugin("toy"), 1, False, {})
    )
    assert checked(step, adapter) is adapter
