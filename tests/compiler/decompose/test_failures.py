"""A bug in a rule is reported as a bug, and a refusal states the true obstacle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import offramp
from lowering_checks import as_module, assert_close, owners
from offramp._compiler.decompose import decomposer
from offramp._compiler.decompose.rules import VIEW_RULES
from offramp._ir.views.layers import Attention

attend = F.scaled_dot_product_attention
X = randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))


def plan_of(function, *args, axis=None, backend="xnnpack", **options):
    module, shapes = as_module(function), None if axis is None else ({axis: Dim.DYNAMIC},)
    shapes = (shapes,) if shapes and module is not function else shapes
    return offramp.partition(module, args, backends=[backend], dynamic_shapes=shapes, **options)


BUGS = {
    "NameError": lambda node: misspelt,  # noqa: F821
    "instead of": lambda node: node.query.sum(-1),
    "RuntimeError": lambda node: node.query.reshape(7, 11),
}


@pytest.mark.parametrize("axis", [None, 2])
@pytest.mark.parametrize("symptom", BUGS)
def test_a_bug_in_our_rule_is_an_error(symptom, axis, monkeypatch):
    monkeypatch.setitem(VIEW_RULES, Attention, BUGS[symptom])
    message = f"(?s)bug in Offramp.*scaled_dot_product_attention.*{symptom}.*exclude_ops="
    with pytest.raises(offramp.OfframpError, match=message):
        plan_of(lambda x: attend(x, x, x), X, axis=axis)


def test_excluding_the_op_avoids_the_bug(monkeypatch):
    monkeypatch.setitem(VIEW_RULES, Attention, BUGS["NameError"])
    excluded = ["aten.scaled_dot_product_attention.default"]
    plan = plan_of(lambda x: attend(x, x, x), X, exclude_ops=excluded)
    assert_close(plan.lower()(X), attend(X, X, X))


def test_a_failure_of_pytorchs_rule_leaves_the_node_to_pytorch(monkeypatch):
    monkeypatch.setattr(decomposer, "pytorch_rules", lambda op: [lambda *args: 1 / 0])
    plan = plan_of(F.mish, X)
    assert owners(plan) == ["torch"]
    assert "cannot be traced" in plan.refusals[0].reason


def test_a_trace_is_not_reused_for_other_constants():
    """One slope is finite and one is not, and the two gathers differ only in their indices."""
    slopes = torch.full((4,), 0.5), torch.full((4,), torch.inf)
    indices = torch.tensor([0, 1, 4]), torch.tensor([3, 4, 1])

    def function(x):
        return [F.prelu(x, s) for s in slopes], [x[:, :, i] * 2 for i in indices]

    assert_close(plan_of(function, X).lower(verify=False)(X), function(X))


# The call, its input, the dynamic axis, and a part of the reason.
OBSTACLES = {
    "dropout": (lambda x: attend(x, x, x, dropout_p=0.1), X, None, "dropout_p=0.1"),
    "head size": (lambda x: attend(x, x, x), X, 3, "fixed size on axis 3"),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 4), X, 2, "fixed size on axis 2"),
    "bicubic": (lambda x: F.interpolate(x, (9, 9), mode="bicubic"), X, 3, "fixed size on axis 3"),
    "odd scale": (lambda x: F.interpolate(x, scale_factor=1.5), X, 2, "fixed size on axis 2"),
    "dynamic kernel": (lambda x: F.conv2d(x, x), X, 2, "weight has a dynamic size"),
    "float64 conv": (nn.Conv2d(4, 4, 3).double(), X.double(), None, "float64"),
    "bfloat16 norm": (lambda x: F.layer_norm(x, (8,)), X.bfloat16(), None, "bfloat16"),
    "training": (lambda x: F.batch_norm(x, None, None, training=True), X, None, "statistics"),
}


@pytest.mark.parametrize("backend", ["xnnpack", "qnn"])
@pytest.mark.parametrize("name", OBSTACLES)
def test_a_refusal_states_the_obstacle(name, backend):
    function, x, axis, reason = OBSTACLES[name]
    refusals = plan_of(function, x, axis=axis, backend=backend).refusals
    assert any(reason in refusal.reason for refusal in refusals), refusals
    assert all(refusal.kind != "no_visitor" for refusal in refusals), refusals


# Calls on which a rule would raise if it did not decline.
UNUSUAL = {
    "negative eps": lambda x: F.layer_norm(x, (8,), eps=-0.01),
    "0-d cosine": lambda x: F.cosine_similarity(x[0, 0, 0, 0], x[0, 0, 0, 1], 0),
    "integer pool": lambda x: F.avg_pool2d((x * 9).long(), 3, 1, 1, divisor_override=2),
    "empty roll": lambda x: x[:, :0].roll(1, 1),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_call_is_not_taken_for_a_bug(name):
    assert owners(plan_of(UNUSUAL[name], X, backend="qnn"))
