"""A visitor's target that no node can match is an error that suggests the right one."""

import re
import subprocess
import sys

import pytest
import torch

import offramp
from offramp._compiler.visitor_targets import check_visitor_targets
from offramp._ir.views.chain import Chain
from offramp._plugin import discovery
from offramp.sdk import NodeVisitor, ops
from toy_backend import toy_installed  # noqa: F401


@torch.library.custom_op("targets_test::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


@pytest.fixture
def extend(monkeypatch):
    """Gives the toy backend a visitor from an extension."""

    def add(*targets, pattern=()):
        plugin, visitor = discovery.plugin("toy"), NodeVisitor()
        visitor.pattern = pattern
        added = {target: [(visitor, "offramp-extra")] for target in targets}
        monkeypatch.setattr(plugin, "visitors", plugin.visitors | added)

    return add


def partition(backends=("toy",)):
    return offramp.partition(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),), backends=backends)


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("aten.hypot", '"aten.hypot.default"?'),
        ("aten::erfinv", '"aten.erfinv.default"?'),
        ("aten::add.Tensor", '"aten.add.Tensor"?'),
        ("aten.hypto.default", '"aten.hypot.default"?'),
        ("aten.hypot.Tensor", '"aten.hypot.default"?'),
        ("aten.add.default", '"aten.add.Tensor"'),
        ("atn.hypot.default", '"aten.hypot.default"?'),
        ("torch.ops.aten.hypot.default", '"aten.hypot.default"?'),
        ("torch.hypot", '"aten.hypot.default"?'),
        ("hypot", '"aten.hypot.default"?'),
        ("hypot.default", '"aten.hypot.default"?'),
        ("aten.hypot.default ", '"aten.hypot.default"?'),
        ("prims.offramp_causalmask.default", '"prims.offramp_causal_mask.default"?'),
        ("", "namespace.op.overload"),
        ("elsewhere::gate", '"elsewhere.gate.default"?'),
        ("elsewhere.gate", '"elsewhere.gate.default"?'),
        ("targets_test.swish.defualt", '"targets_test.swish.default"?'),
        (torch.ops.aten.hypot.default, '"aten.hypot.default"?'),
        (torch.ops.aten.hypot, '"aten.hypot.default"?'),
        ("Linear", "target=ops.Linear"),
        ("ops.MaxPool", "target=ops.MaxPool"),
        ("ops.Sofmax", "did you mean ops.Softmax?"),
        (torch.nn.Conv2d, "did you mean ops.Conv?"),
        (None, "neither a class of offramp.sdk.ops nor an op's name"),
        (ops.Call, "a base class"),
        (Chain, "no pattern"),
        (torch.hypot, '"aten.hypot.default"?'),
        ("python.mul", "no backend is offered"),
        ("control.cond", "no backend is offered"),
        ("aten.hypot_.default", 'functional form; did you mean "aten.hypot.default"?'),
        ("aten.hypot.out", 'functional form; did you mean "aten.hypot.default"?'),
        ("aten.view.default", '"aten.reshape.default"?'),
        ("aten.to.dtype", '"aten._to_copy.default"?'),
        ("aten.clone.default", "the importer removes it"),
    ],
    ids=lambda item: str(item).partition(" at 0x")[0],
)
def test_a_target_that_matches_nothing_is_an_error(extend, target, advice):
    extend(target)
    with pytest.raises(offramp.PluginError, match=f"offramp-extra: .* toy .*{re.escape(advice)}"):
        partition()


def test_each_step_of_a_pattern_is_checked(extend):
    extend(Chain, pattern=[ops.Linear, "aten.erfinv_.default"])
    with pytest.raises(offramp.PluginError, match=re.escape('"aten.erfinv.default"')):
        partition()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "targets",
    [
        ["aten.hypot.default"],
        ["aten.view.dtype"],
        ["aten.hypot.default", "aten.hypot_.default"],
        ["targets_test.swish.default"],
        ["targets_test.not_imported.default"],
        ["not_imported.hypot.default"],
        ["python.value"],
    ],
    ids=str,
)
def test_a_target_that_can_match_is_accepted(extend, targets):
    extend(*targets)
    assert [each.backend for each in partition().partitions] == ["toy"]


def test_a_near_miss_of_a_custom_op_only_warns_since_it_may_be_imported_later(extend):
    extend("targets_test.swsh.default")
    with pytest.warns(UserWarning, match=re.escape('"targets_test.swish.default"')):
        partition()


def test_the_default_backends_leave_out_one_with_such_a_target(extend):
    extend("aten.hypot")
    with pytest.warns(UserWarning, match="leaving out the backend 'toy'.*aten.hypot.default"):
        assert all(each.backend != "toy" for each in partition(None).partitions)


def test_every_installed_backend_passes():
    for name in discovery.names():
        check_visitor_targets(discovery.plugin(name))


def test_listing_backends_still_imports_no_torch():
    script = "import sys, offramp; offramp.backends(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
