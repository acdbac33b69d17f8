"""`offramp.check` names the first wrong node, and tells a fault from rounding."""

import copy
import functools
import json

import pytest
import torch
from importlib_metadata import EntryPoint
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import as_module, assert_close, reloaded
from offramp._plugin import discovery
from toy_backend import toy_installed  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(1)


class Wave(nn.Module):
    def forward(self, x):
        return x.cos()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Wave(), nn.Linear(8, 4)).eval()


def on_toy(module, x, **options):
    return reloaded(offramp.lower(module, (x,), backends=[offramp.backend("toy", **options)]))


def test_a_right_program_is_ok():
    x = randn(2, 8)
    report = offramp.check(model(), on_toy(model(), x), (x,))
    assert report.ok and report.node is None and str(report).startswith("OK")


@pytest.mark.parametrize("exported", [False, True])
def test_a_wrong_op_is_named_with_its_reproducer_and_exclusion(exported, tmp_path):
    x = randn(2, 8)
    source = torch.export.export(model(), (x,)) if exported else model()
    report = offramp.check(
        source, on_toy(model(), x, wrong="cos"), (x,), reproducer=tmp_path / "é x.pt2"
    )
    assert (report.ok, report.cause, report.backend) == (False, "wrong op", "toy")
    assert (report.node.op, report.node.module) == ("aten.cos.default", "2")
    assert "exclude_modules=['2']" in str(report) and "test_check.py:" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["node"]["name"] == "cos"

    faulty = [offramp.backend("toy", wrong="cos")]
    assert offramp.check(
        model(), offramp.lower(model(), (x,), backends=faulty, **report.exclusion), (x,)
    ).ok
    alone = torch.export.load(report.reproducer)
    program = offramp.lower(alone, backends=faulty)
    assert [node.op for node in program.plan.partitions[0].nodes] == ["aten.cos.default"]
    assert not offramp.check(
        alone, program, *alone.example_inputs, reproducer=tmp_path / "again.pt2"
    ).ok


def test_rounding_that_builds_up_is_told_from_a_wrong_op():
    def scaled(x):
        for _ in range(10):
            x = x * 1.5
        return x

    module, x = as_module(scaled), randn(5)
    report = offramp.check(module, on_toy(module, x, drift=3e-4), (x,))
    assert (report.cause, report.node.name, report.reproducer) == ("rounding", "mul_3", None)


def test_a_program_of_other_weights_is_said_to_be_so():
    x, changed = randn(2, 8), model()
    changed[0].weight.data += 1
    assert offramp.check(changed, on_toy(model(), x), (x,)).cause == "another model"


def test_a_dynamic_program_is_checked_at_another_size():
    shapes, backends = ({0: torch.export.Dim("n")},), ["xnnpack"]
    program = offramp.lower(model(), (randn(2, 8),), backends=backends, dynamic_shapes=shapes)
    assert offramp.check(model(), program, (randn(5, 8),)).ok
    report = offramp.check(model(), program, (randn(500, 8),), tolerance=0)
    assert report.cause == "rounding" and "amplifies" in report.detail


def test_other_weights_are_not_put_down_to_quantization_in_a_dynamic_program():
    options = {"dynamic_shapes": ({0: torch.export.Dim("n")},), "quantize": "int8-dynamic"}
    module, x = model(), randn(5, 8)
    program = offramp.lower(module, (x[:2],), backends=["xnnpack"], **options)
    assert offramp.check(module, program, (x,), tolerance=1e-5).cause == "quantization"
    module[3].bias.data += 1
    assert offramp.check(module, program, (x,)).cause == "another model"


def accumulator():
    def forward(m, x):
        result = m.fc(x) + m.total
        m.total.copy_(x.cos())
        return result

    torch.manual_seed(0)
    return net(forward, fc=nn.Linear(4, 4), total=torch.zeros(4)).eval()


def test_state_that_has_moved_on_is_told_from_other_weights():
    module, x = accumulator(), randn(4)
    program = offramp.lower(module, (x,), backends=["xnnpack"])
    program(x)
    report = offramp.check(module, program, (x,))
    assert report.cause == "state" and "(total)" in report.detail
    with torch.no_grad():
        module(x)
    assert offramp.check(module, program, (x,)).ok
    assert offramp.check(torch.export.export(module, (x,)), program, (x,)).ok
    module.fc.bias.data += 1
    assert offramp.check(module, program, (x,)).cause == "another model"


def test_a_wrong_op_is_found_if_only_the_new_state_shows_it(tmp_path):
    module, x = accumulator(), randn(4)
    program = on_toy(module, x, wrong="cos")
    report = offramp.check(module, program, (x,), reproducer=tmp_path / "node.pt2")
    assert (report.cause, report.node.op) == ("wrong op", "aten.cos.default")


def test_what_the_export_got_wrong_is_not_put_down_to_a_backend():
    module, x = as_module(lambda x: x.sin() + (type(x) is torch.Tensor)), randn(3)
    assert offramp.check(module, on_toy(module, x), (x,)).cause == "export"


def test_a_mismatch_is_reported_even_if_the_model_no_longer_exports():
    x = randn(3)
    program = on_toy(as_module(torch.sin), x)
    report = offramp.check(as_module(lambda x: x + 2 if x.sum() < 99 else x), program, (x,))
    assert report.cause == "unknown" and "does not export" in str(report)


def test_checking_keeps_parameters_and_attributes_that_the_model_changes():
    def forward(m, x):
        m.calls += 1
        with torch.no_grad():
            m.scale.mul_(2)
        return x * m.scale

    module, x = net(forward, scale=nn.Parameter(torch.ones(3))).eval(), randn(3)
    module.calls = 0
    program = offramp.lower(module, (x,), backends=["xnnpack"])
    module.calls = 0
    assert offramp.check(module, program, (x,)).ok
    assert (module.calls, module.scale.tolist()) == (0, [1, 1, 1])


def test_checking_changes_no_state_input_or_generator():
    def forward(m, x):
        m.total.add_(x.mul_(2))
        return m.total.sin() + torch.rand(3)

    module, x = net(forward, total=torch.ones(3)).eval(), randn(3)
    program = offramp.lower(module, (x,), backends=["xnnpack"])
    before = copy.deepcopy((module.total, x, torch.get_rng_state()))
    assert offramp.check(module, program, (x,)).ok and offramp.check(module, program, (x,)).ok
    assert_close((module.total, x, torch.get_rng_state()), before, 0)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_a_quantized_program_gets_the_error_of_each_layer(scheme):
    module, x = model(), randn(64, 8)
    program = reloaded(
        offramp.lower(module, (x,), backends=["xnnpack"], quantize=scheme, calibration=[(x,)])
    )
    report = offramp.check(module, program, (x,))
    assert report.ok and [layer.node.module for layer in report.layers] == ["0", "3"]
    assert all(1e-4 < layer.alone < 0.03 for layer in report.layers)
    first, last = report.layers
    assert first.alone == first.cumulative and last.alone != last.cumulative
    strict = offramp.check(module, program, (x,), tolerance=1e-5)
    assert strict.cause == "quantization" and "2 quantized layers" in str(strict)


def test_a_python_number_may_be_nan_in_both():
    module, x = as_module(lambda x: x.sum().item()), randn(3)
    assert offramp.check(module, offramp.lower(module, (x,)), (x * torch.nan,)).ok


def test_other_weights_are_not_put_down_to_quantization():
    module, x = model(), randn(2, 8)
    program = offramp.lower(module, (x,), backends=["xnnpack"], quantize="int8-dynamic")
    module[3].bias.data[0] = 9
    assert offramp.check(module, program, (x,)).cause == "another model"
    module[3].bias.data[0] = torch.nan
    assert not offramp.check(module, program, (x,)).ok


def test_bad_arguments():
    x = randn(2, 8)
    program = on_toy(model(), x)
    with pytest.raises(offramp.OfframpError, match="model, then its Program"):
        offramp.check(program, model(), (x,))
    with pytest.raises(offramp.OfframpError, match="tuple"):
        offramp.check(model(), program, x)
    for name, value in (
        ("kwargs", 3),
        ("tolerance", "a"),
        ("tolerance", torch.nan),
        ("reproducer", 3),
    ):
        with pytest.raises(offramp.OfframpError, match=f"{name} must be"):
            offramp.check(model(), program, (x,), **{name: value})
    with pytest.raises(offramp.OfframpError, match="cannot write "):
        offramp.check(
            model(), on_toy(model(), x, wrong="cos"), (x,), reproducer="no/such/folder.pt2"
        )


@pytest.mark.slow
def test_a_planted_bug_is_found_in_resnet50(monkeypatch, tmp_path):
    from benchmarks.reference_models import MODELS

    planted = EntryPoint("xnnpack", "benchmarks.planted_bug", discovery.EXTENSIONS)
    entries = [*discovery._entry_points(), planted]
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    monkeypatch.setattr(discovery, "plugin", functools.cache(discovery.plugin.__wrapped__))
    module, args = MODELS["resnet50"]()
    program = offramp.lower(module, args, backends=["xnnpack"])
    report = offramp.check(module, program, args, reproducer=tmp_path / "node.pt2")
    assert report.cause == "wrong op"
    assert report.node.module.endswith("stages.2.layers.0.layer.1.convolution")
    assert offramp.check(
        module, offramp.lower(module, args, backends=["xnnpack"], **report.exclusion), args
    ).ok
