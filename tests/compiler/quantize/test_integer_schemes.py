"""The fields of `Scheme` for integer NPUs, on the simulator in examples/offramp-int8."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from importlib_metadata import EntryPoint
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import owners, reloaded
from offramp._compiler.exclusions import nothing_excluded
from offramp._compiler.quantize.replay import quantized_layers
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import target_of
from offramp._plugin import discovery
from quantization_checks import ran_in_float, relative_l2

WHOLE = ["host", "int8", "host"]
SCHEMES = ["int8", "int8-symmetric"]


@pytest.fixture(autouse=True)
def npu(monkeypatch):
    """The example's module. Its `ran` has the ops that the simulator ran."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/offramp-int8/src")
    module = importlib.import_module("offramp_int8")
    entries = [*discovery._entry_points(), EntryPoint("int8", "offramp_int8", discovery.BACKENDS)]
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    compute, ran = module.compute, []
    monkeypatch.setattr(module, "compute", lambda op, xs: ran.append(op) or compute(op, xs))
    monkeypatch.setattr(module, "ran", ran, raising=False)
    torch.manual_seed(0)
    yield module
    discovery.plugin.cache_clear()


def lowered(model, x, scheme="int8", within=0.05, **options):
    options = {"quantize": scheme, "calibration": [(x,)], "simulate": True, **options}
    program = reloaded(offramp.lower(model, (x,), backends=["int8"], **options), simulate=True)
    assert relative_l2(program(x), model(x).detach()) < within
    return program


def branches(m, x):
    a, b = m.a(x), m.b(x)
    return m.c(torch.cat([a + 4 * b, a.sigmoid(), b.tanh()], 1)).softmax(1)


def branching_net(forward=branches):
    return net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(24, 4)).eval()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scales_that_the_backend_sees(npu, scheme):
    program = lowered(branching_net(), randn(16, 8), scheme, verify=True)
    assert owners(program) == WHOLE and not ran_in_float(program)
    ran, is_symmetric = {op.type: op for op in npu.ran}, scheme == "int8-symmetric"
    assert ran["linear"].inputs[1].quantization.scale.size == 1
    for kind in ("add", "concat"):
        assert len({npu.qparams(v) for v in (*ran[kind].inputs, *ran[kind].outputs)}) == 1
    for kind in ("sigmoid", "softmax"):
        expected = (1 / 128, 0) if is_symmetric else (1 / 256, -128)
        assert npu.qparams(ran[kind].outputs[0]) == expected
    assert npu.qparams(ran["tanh"].outputs[0]) == (1 / 128, 0)
    zero_points = {npu.qparams(v)[1] for op in npu.ran for v in (*op.inputs, *op.outputs)}
    assert (zero_points == {0}) == is_symmetric


@pytest.mark.parametrize("per_tensor", [False, True])
def test_linear_layers_need_per_tensor_weights(npu, monkeypatch, per_tensor):
    scheme = offramp.sdk.Scheme(activations="int8", per_tensor_weights=per_tensor)
    monkeypatch.setitem(npu.SCHEMES, "int8", scheme)
    program = lowered(
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval(), randn(16, 8)
    )
    assert ("int8" in owners(program)) == per_tensor
    assert [op.type for op in npu.ran] == ["linear", "linear"] * per_tensor


def test_shared_and_fixed_scales_hold_between_layers_without_integer_only(npu, monkeypatch):
    def forward(m, x):
        a, b = m.a(x), m.b(x)
        return m.c(torch.cat([a + b, a.sigmoid(), b], 1))

    monkeypatch.setitem(npu.SCHEMES, "int8", replace(npu.INT8, integer_only=False))
    assert owners(lowered(branching_net(forward), randn(16, 8))) == WHOLE


OPS = {
    "clamp on the input": lambda m, x: m.a(x.relu()),
    "clamp of a shared value": lambda m, x: (y := m.a(x)).relu() + y,
    "two clamps": lambda m, x: m.a(x).relu().clamp(max=0.5),
    "clamp beyond a kept scale": lambda m, x: m.a(x).t().clamp(min=9),
    "clamp beyond a fixed range": lambda m, x: m.a(x).sigmoid().clamp(min=2),
    "reshape that changes nothing": lambda m, x: m.b(m.a(x).reshape(16, 8).relu()),
    "numbers": lambda m, x: 1 - m.a((x - 0.5) * 2) + 3,
    "constants": lambda m, x: torch.cat([m.a(x) * m.b.bias + m.a.bias, 9 * m.b.weight]),
    "reshaped fixed range": lambda m, x: m.a(x).sigmoid().reshape(8, 16).t() + x,
    "gate": lambda m, x: (y := m.a(x)) * nn.functional.hardswish(y.mean(0, True)).sigmoid(),
}


@pytest.mark.parametrize("name", OPS)
def test_every_op_is_offered_on_integers(name):
    assert owners(lowered(branching_net(OPS[name]), randn(16, 8))) == WHOLE


@pytest.mark.parametrize("low", [-1e4, -torch.inf])
@pytest.mark.parametrize("is_constant", [False, True])
def test_masked_scores_stay_in_float(npu, low, is_constant):
    def forward(m, x):
        mask = torch.full((16, 8), low).triu(1) if is_constant else torch.where(x > 1, low, 0.0)
        return m.b((m.a(x) + mask).softmax(1))

    lowered(branching_net(forward), randn(16, 8))
    assert [op.type for op in npu.ran] == ["linear", "linear"]


def test_a_budget_takes_the_ops_after_a_layer_to_float_with_it():
    program = lowered(branching_net(), randn(16, 8), within=1e-5, max_error=1e-5)
    assert program.plan.quantization.layers == 0


def test_a_half_precision_model_is_one_partition():
    model, x = branching_net().half(), randn(16, 8).half()
    assert owners(lowered(model, x)) == WHOLE


def test_a_saved_report_replays_the_same_graph():
    model, x = branching_net(), randn(16, 8)
    program = lowered(model, x)
    graph = offramp.partition(model, (x,), backends=["xnnpack"])._planned[0].variants[0].model.graph
    report = program.plan.quantization
    replayed = quantized_layers(graph, report, [target_of("int8")], nothing_excluded)
    assert relative_l2(evaluate(replayed.graph(), [x], {})[0], program(x)) < report.error / 2
    assert offramp.check(model, program, (x,)).ok


def test_equalization_evens_out_a_weight_that_has_one_scale():
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
    with torch.no_grad():
        model[0].weight[:2] *= 100
        model[2].weight[:, :2] /= 100
    assert owners(lowered(model.eval(), randn(64, 16))) == WHOLE


def test_mobilenet_v2_is_one_partition(npu):
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(depth_multiplier=0.25, num_labels=10, output_stride=8)
    model = net(lambda m, x: m.net(x).logits, net=MobileNetV2ForImageClassification(config))
    x = randn(4, 3, 32, 32)
    # With random weights, each ReLU6 that clips and each residual branch amplifies any rounding.
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.constant_(norm.bias, 0.0 if "reduce" in name else 3.0)
    for block in model.net.mobilenet_v2.layer:
        if block.use_residual:
            nn.init.constant_(block.reduce_1x1.normalization.weight, 0.2)
    with torch.no_grad():
        model.train()(randn(16, 3, 32, 32))
    program = lowered(model.eval(), x, within=0.1)
    assert owners(program) == WHOLE and not ran_in_float(program)
    kinds = [op.type for op in npu.ran]
    assert (kinds.count("conv"), kinds.count("add"), kinds.count("linear")) == (52, 10, 1)
