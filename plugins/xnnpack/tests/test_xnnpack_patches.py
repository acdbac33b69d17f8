"""On some CPUs, convolutions run as pointwise ones on copied patches."""

import random

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from lowering_checks import assert_close, assert_lowers, reloaded
from offramp_xnnpack.rewrites import patches
from offramp_xnnpack.runtime import packing


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(patches, "suits_this_cpu", lambda: True)


def count(kind, program, x):
    return sum(operator.type == kind for operator in program.profile(x).operators)


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry_equals_eager(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(patches, "_BLOCK", rng.choice([1, 300, 1 << 20]))
    kernel, stride, padding, dilation = (
        (rng.choice(choices), rng.choice(choices))
        for choices in ([1, 2, 3, 7], [1, 2, 3, 5], [0, 1, 4], [1, 2])
    )
    layer = nn.Conv2d(3, 49, kernel, stride, padding, dilation, bias=rng.random() < 0.5)
    module = nn.Sequential(layer, nn.ReLU6()).eval()
    x = 5 * randn(rng.choice([1, 3]), 3, rng.randint(13, 19), rng.randint(13, 19))
    program = reloaded(assert_lowers(module, x))
    assert count("static_reshape", program, x) >= 3
    x[0, 1, 4, 6], x[-1, 0, -1, -1] = torch.nan, torch.inf
    assert_close(program(x), module(x), 1e-5)


def test_a_long_signal_runs_in_blocks():
    x = randn(1, 16, 30_000)
    assert count("convolution_2d", assert_lowers(nn.Conv1d(16, 48, 5), x), x) == 5


def test_each_size_shares_the_packed_weights(monkeypatch):
    module = nn.Conv2d(4, 48, 3, stride=2, padding=1).eval()
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = assert_lowers(module, randn(2, 4, 8, 10), dynamic_shapes=shapes)
    reserved, allocate = [], packing.padded_bytes
    monkeypatch.setattr(packing, "padded_bytes", lambda n: reserved.append(n) or allocate(n))
    for size in [(1, 4, 7, 4), (3, 4, 5, 5), (2, 4, 300, 301)]:
        x = randn(size)
        assert_close(program(x), module(x), 1e-5)
    assert not reserved
