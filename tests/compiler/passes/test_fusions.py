"""Layers that a model spells out are recognized, and near misses are left alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from call_sequences import assert_behaves
from lowering_checks import as_module
from norm_spellings import LAYER_NORMS, RMS_NORMS, mean, sample
from offramp._compiler.importer.export import export
from offramp._compiler.importer.model import import_program
from offramp._compiler.passes import run_passes

SCALE = math.sqrt(2 / math.pi)


def fused(function, *args, excluded=lambda node: False):
    assert_behaves(function, args, tolerance=1e-5)
    graph = import_program(export(as_module(function), args)).graph
    run_passes(graph, excluded)
    return graph.nodes


def gpt2(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(SCALE * (x + cubic * torch.pow(x, 3.0))))


def bloom(x):
    return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


@pytest.mark.parametrize("gelu", [gpt2, bloom])
def test_gelu(gelu):
    nodes = fused(lambda x: gelu(x * 3 + 1), randn(9))
    assert [node.op.split(".")[1] for node in nodes] == ["mul", "add", "gelu"]
    assert "aten.tanh.default" in [origin.op for origin in nodes[-1].absorbed]


def test_what_only_looks_like_gelu():
    def function(x, y):
        return gpt2(x, 0.0447), 0.5 * y * (1 + torch.tanh(SCALE * (x + 0.044715 * x**3)))

    assert not any("gelu" in node.op for node in fused(function, randn(9), randn(9)))


def test_an_excluded_node_is_not_absorbed():
    nodes = fused(gpt2, randn(9), excluded=lambda node: "tanh" in node.op)
    assert not any("gelu" in node.op for node in nodes)


@pytest.mark.parametrize(("axis", "shared"), [(2, True), (1, False)])
def test_repeated_heads(axis, shared):
    def function(query, key, value):
        key, value = (
            x.unsqueeze(axis).expand(1, 2, 2, 5, 4).reshape(1, 4, 5, 4) for x in (key, value)
        )
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    nodes = fused(function, randn(1, 4, 5, 4), randn(1, 2, 5, 4), randn(1, 2, 5, 4))
    assert nodes[-1].args["enable_gqa"] == shared
    assert (len(nodes) == 1) == shared


@pytest.mark.parametrize(
    ("spellings", "op"), [(RMS_NORMS, "rms_norm"), (LAYER_NORMS, "layer_norm")]
)
def test_written_out_norms(spellings, op):
    def function(x):
        return [norm(x[i]) for i, norm in enumerate(spellings.values())]

    names = [node.op.split(".")[1] for node in fused(function, randn(len(spellings), 2, 6, 64))]
    assert names.count(op) == len(spellings)
    assert set(names) <= {op, "select", "mul"}


def test_what_only_looks_like_a_norm():
    def function(x, y):
        return (
            y * mean(x * x).rsqrt(),
            x * mean(x * y).abs().rsqrt(),
            x * (x * x).mean(-1).rsqrt(),
            x * (mean(x * x, 0) + 1e-6).rsqrt(),
            x / (mean(x * x).sqrt() + 0.1),
            x * (mean(x**4) + 1e-6).rsqrt(),
            x * (mean(x * x) - 1e-3).rsqrt(),
            (x - mean(x)) / x.std(-1, keepdim=True),
            (x - mean(x, 0)) * (mean((x - mean(x)) ** 2) + 1e-6).rsqrt(),
        )

    assert not any("norm" in node.op for node in fused(function, randn(5, 5), randn(5, 5)))


def test_a_norm_whose_statistic_is_returned_is_not_computed_twice():
    def function(x):
        scale = (mean(x * x) + 1e-6).rsqrt()
        return x * scale, scale

    assert not any("norm" in node.op for node in fused(function, sample(1)))
