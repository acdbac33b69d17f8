"""A slice of a slice becomes one slice, and slices read a large input where it is."""

import mmap

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers `quantized_decomposed`.
from torch import randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, assert_close, assert_lowers, owners
from offramp_xnnpack.runtime.network import Network
from pte_files import assert_runs

ROWS = (({0: Dim.DYNAMIC(min=8, max=64)},),)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def slices(monkeypatch):
    """The slices of the latest network."""
    found, build = [], Network.__init__

    def record(network, engine, graph, *arguments, **options):
        found[:] = [op for op in graph.ops if op.type == "static_slice"]
        build(network, engine, graph, *arguments, **options)

    monkeypatch.setattr(Network, "__init__", record)
    return found


def nested(x):
    """The outer slice is also a result, and an operand of another operator."""
    outer = x[1:, 2:]
    return outer, outer * 2, outer[2:][1:3, 1:-1, 3:] + 1, outer[:, 1:][1:] + 1


def from_the_end(x):
    return x[-6:][1:-2] + 1, x[2:-1][-3:, 1:] + 1, x[x.shape[0] // 2 :][1:][:, 2:] + 1


@pytest.mark.parametrize("function", [nested, from_the_end])
@pytest.mark.parametrize("dynamic", [None, ROWS])
def test_nested_slices_read_the_input(function, dynamic, slices):
    program = assert_lowers(function, randn(12, 7, 6), dynamic_shapes=dynamic)
    for rows in (8, 9, 64) if dynamic else (12,):
        x = randn(rows, 7, 6)
        assert_close(program(x), function(x), 0)
    assert len(slices) == 3
    assert len({op.inputs[0] for op in slices}) == 1


def test_nested_slices_in_fp16_and_in_its_float32_rerun():
    model = net(lambda m, x: m.layer(x[1:, 2:][2:, :32]), layer=torch.nn.Linear(32, 32)).eval()
    x = randn(9, 40)
    program = offramp.lower(model, (x,), backends=[offramp.backend("xnnpack", fp16=True)])
    assert owners(program) == ["xnnpack"]
    for scale in 1, 1e9:
        assert_close(program(x * scale), model(x * scale), 5e-3)


def rounded(x, step):
    encoding = step, 3, -128, 127, torch.int8
    ops = torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding)


@pytest.mark.parametrize(("step", "count"), [(0.125, 1), (0.375, 2)])
def test_quantized_slices_merge_unless_they_are_requantized(step, count, slices):
    def forward(x):
        outer = rounded(rounded(x, 0.125)[1:], step)
        return rounded(outer[2:7], step)

    x = randn(9, 32)
    assert_close(assert_lowers(forward, x)(x), forward(x), 0)
    assert len(slices) == count
    assert slices[-1].outputs[0].quantization


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, ROWS])
def test_nested_slices_in_a_pte(dynamic):
    more = [(randn(rows, 7, 6),) for rows in (8, 64) if dynamic]
    plan = assert_runs(nested, randn(12, 7, 6), dynamic_shapes=dynamic, more=more)
    assert owners(plan) == ["xnnpack"], plan


def test_a_sliced_input_is_read_in_place_up_to_the_end_of_its_page(monkeypatch):
    x = np.frombuffer(mmap.mmap(-1, 1 << 18), np.float32).reshape(64, 1024)
    x[...] = randn(64, 1024)
    module = as_module(lambda x: x[60:][1:, -3:] * 2)
    program, bound, bind = assert_lowers(module, torch.from_numpy(x)), [], Network._bind
    monkeypatch.setattr(Network, "_bind", lambda *a: bound.append(a[1][0]) or bind(*a))
    assert np.array_equal(program(x), x[61:, -3:] * 2)
    assert bound[0] is x
