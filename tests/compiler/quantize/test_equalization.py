"""Equalization, bias correction and GPTQ, and their replay in `offramp.check`."""

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import offramp
from cases import net
from lowering_checks import owners, reloaded
from offramp._compiler.exclusions import nothing_excluded
from offramp._compiler.importer.entry import import_model
from offramp._compiler.passes import run_passes
from offramp._compiler.quantize.equalize import equalize, find_groups
from offramp._compiler.quantize.layers import find_layers, views_of
from offramp._compiler.quantize.quantizer import Quantizer
from offramp._compiler.quantize.replay import quantized_layers
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import target_of
from offramp.sdk import Scheme
from quantization_checks import relative_l2


def graph_of(model, x):
    graph = import_model(model, (x,)).graph
    run_passes(graph, nothing_excluded)
    return graph


def residual(m, x):
    y = F.max_pool2d(m.stem(x).relu(), 2)
    y = (y + m.depthwise(F.pad(y, (1, 1, 1, 1)))).relu()
    return m.b(y.mean((2, 3)))


# Each has as many rows as channels, so that a wrong axis would pass unnoticed but for the values.
GRAPHS = {
    "relu": (1, lambda m, x: m.b(m.a(x).relu())),
    "norm": (1, lambda m, x: m.a(y := m.norm(x)) + m.b(y[:, 1:]).sum()),
    "gain": (1, lambda m, x: m.a((x * m.norm.weight).flatten(0, 1))),
    "gate": (1, lambda m, x: m.c(F.silu(m.a(x)) * m.b(x))),
    "last token": (1, lambda m, x: m.a(m.norm(x)[:, -1])),
    "residual": (1, residual),
    "transposed twice": (1, lambda m, x: m.b(m.a(x).transpose(-1, -2).relu().transpose(-1, -2))),
    "transposed": (0, lambda m, x: m.b(m.a(x).transpose(-1, -2))),
    "regrouped": (
        0,
        lambda m, x: m.b(m.a(x).reshape(8, 2, 8, 4, 8).transpose(-1, -2).reshape(8, 8, 8, 8)),
    ),
    "square": (0, lambda m, x: m.b((y := m.a(x)) * y)),
    "relu6": (0, lambda m, x: m.b(F.relu6(m.a(x)))),
    "plus one": (0, lambda m, x: m.b(m.a(x) + 1)),
    "plus input": (0, lambda m, x: m.b(m.a(x) + x)),
    "also returned": (0, lambda m, x: (m.b(y := m.a(x)), y)),
    "also in a softmax": (0, lambda m, x: m.b(y := m.norm(x)) + y.softmax(-1)),
    "weight also reads the input": (0, lambda m, x: m.a(m.a(x).relu())),
    "weight is its own producer": (1, lambda m, x: m.c(m.a(m.a(m.b(x)).relu()))),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_scales_leave_the_results_as_they_were(name):
    count, forward = GRAPHS[name]
    layers = {key: nn.Linear(8, 8) for key in "abc"}
    layers |= {"stem": nn.Conv2d(8, 8, 1), "depthwise": nn.Conv2d(8, 8, 3, groups=4)}
    model, x = net(forward, norm=nn.LayerNorm(8), **layers).eval(), randn(8, 8, 8, 8)
    nn.init.normal_(model.norm.weight), nn.init.normal_(model.norm.bias)
    graph = graph_of(model, x)
    views = views_of([graph], nothing_excluded)
    found = find_layers(views, Scheme(activations="int8"))
    groups = find_groups([graph], views, found)
    assert len(groups) == count
    exponents = {group: np.random.default_rng(0).integers(-9, 9, 8) for group in groups}
    (scaled,), _ = equalize([graph], views, found, exponents)
    assert (scaled.nodes != graph.nodes) == bool(count)
    actual, expected = evaluate(scaled, [x], {}), evaluate(graph, [x], {})
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def language_model():
    """As in GPT-2, the last norm has a few huge gains, and the output layer is the embedding."""
    model = nn.Sequential(
        nn.Embedding(500, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 500, bias=False)
    )
    model[3].weight = model[0].weight
    with torch.no_grad():
        model[2].weight[:2] = 100
        model[0].weight[:, :2] /= 100
    return model.eval(), lambda: torch.randint(500, (4, 32))


def uneven_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))
    with torch.no_grad():
        model[0].weight[:2] *= 100
        model[2].weight[:, :2] /= 100
    return model.eval(), lambda: randn(4, 3, 12, 12)


def correlated_inputs():
    mixing = randn(8, 128)
    return nn.Linear(128, 64).eval(), lambda: randn(128, 8) @ mixing + 0.1 * randn(128, 128)


@pytest.mark.parametrize(
    ("make", "scheme", "calibrated"),
    [
        (language_model, "int8-dynamic", False),
        (language_model, "int8-dynamic", True),
        (uneven_convolutions, "int8", True),
        (correlated_inputs, "int4", True),
    ],
)
def test_hard_models_are_accurate_and_check_replays_them(make, scheme, calibrated, monkeypatch):
    model, sample = make()
    x, calibration = sample(), [(sample(),) for _ in range(4)] if calibrated else None
    program = reloaded(
        offramp.lower(model, (x,), backends=["xnnpack"], quantize=scheme, calibration=calibration)
    )
    assert set(owners(program)) - {"host"} == {"xnnpack"}
    error = relative_l2(program(x), model(x).detach())
    with monkeypatch.context() as patch:
        patch.setattr(Quantizer, "_equalize", lambda *args: None)
        patch.setattr(Quantizer, "_correct", lambda *args: None)
        options = {"backends": ["xnnpack"], "quantize": scheme, "calibration": calibration}
        nearest = offramp.lower(model, (x,), **options)
    assert error < relative_l2(nearest(x), model(x).detach()) / 2

    report, stored = program.plan.quantization, program._instance.weights
    targets = [target_of("xnnpack")]
    replayed = quantized_layers(graph_of(model, x), report, targets, nothing_excluded, stored)
    assert relative_l2(evaluate(replayed.graph(), [x], {})[0], program(x)) < error / 3
    assert offramp.check(model, program, (x,), tolerance=1e-4).cause == "quantization"
    with torch.no_grad():
        next(model.parameters()).neg_()
    assert offramp.check(model, program, (x,), tolerance=1e-4).cause == "another model"


def outliers_after_a_gelu():
    """No scale passes through a GELU. Two layers read its result, and so does the output."""
    layers = {"a": nn.Linear(32, 64), "b": nn.Linear(64, 64), "c": nn.Linear(64, 64)}
    model = net(lambda m, x: m.b(y := F.gelu(m.a(x))) + m.c(y) + y / 1000, **layers)
    with torch.no_grad():
        model.a.bias[:2] = 100
        model.b.weight[:, :2] /= 100
        model.c.weight[:, :2] /= 100
    return model.eval()


def test_a_budget_multiplies_an_input_to_keep_its_layers_on_integers():
    model, x = outliers_after_a_gelu(), randn(4, 16, 32)
    options = {"backends": ["xnnpack"], "quantize": "int8-dynamic"}
    options["calibration"] = [(randn(4, 16, 32),) for _ in range(4)]
    assert offramp.lower(model, (x,), **options).plan.quantization.error > 0.1
    program = reloaded(offramp.lower(model, (x,), max_error=0.04, **options))
    report = program.plan.quantization
    assert (owners(program), report.float_layers) == (["xnnpack"], ())
    assert relative_l2(program(x), model(x).detach()) < 0.04

    targets = [target_of("xnnpack")]
    replayed = quantized_layers(graph_of(model, x), report, targets, nothing_excluded).graph()
    assert sum(node.origin.name.endswith(".unscale") for node in replayed.nodes) == 1
    assert relative_l2(evaluate(replayed, [x], {})[0], program(x)) < 0.005
    assert offramp.check(model, program, (x,), tolerance=1e-4).cause == "quantization"


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"max_error": 0.04, "exclude_ops": ["aten.mul.Tensor"]}, 1),
        ({"max_error": 0.04, "keep_float": ["b"]}, 1),
        ({"max_error": 1e-4}, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*matches no node")
def test_only_a_quantized_layer_has_its_input_multiplied(options, count):
    model, x = outliers_after_a_gelu(), randn(64, 32)
    options = options | {"quantize": "int8-dynamic", "calibration": [(x,)], "fallback": False}
    program = offramp.lower(model, (x,), backends=["xnnpack"], **options)
    (partition,) = program.plan.partitions
    assert partition.backend == "xnnpack"
    assert sum(node.name.endswith(".unscale") for node in partition.nodes) == count
    assert relative_l2(program(x), model(x).detach()) < options["max_error"]


def test_no_input_is_multiplied_if_that_would_raise_a_layers_error():
    """The large channel meets the largest weights, which its scale would make larger still."""
    model = net(lambda m, x: m.a(x), a=nn.Linear(64, 64)).eval()
    x = randn(64, 64)
    x[:, 0] = 20
    with torch.no_grad():
        model.a.weight[1, 0] = 1000
    options = {"quantize": "int8-dynamic", "calibration": [(x,)], "max_error": 0.5}
    report = offramp.partition(model, (x,), backends=["xnnpack"], **options).quantization
    targets = [target_of("xnnpack")]
    replayed = quantized_layers(graph_of(model, x), report, targets, nothing_excluded).graph()
    assert not any(node.origin.name.endswith(".unscale") for node in replayed.nodes)


def test_bias_correction_removes_the_mean_error():
    model, x = nn.Linear(256, 16, bias=False).eval(), 1 + 0.01 * randn(64, 256)
    with torch.no_grad():
        # All but the first of each row round to zero.
        model.weight.fill_(0.003)[:, 0] = 1
    program = offramp.lower(model, (x,), backends=["xnnpack"], quantize="int8", calibration=[(x,)])
    assert relative_l2(program(x), model(x).detach()) < 0.01


@pytest.mark.parametrize("rank", [1, 2])
def test_gptq_corrects_the_first_convolution_and_check_replays_it(rank):
    convolution = (nn.Conv1d, nn.Conv2d)[rank - 1]
    first = convolution(2, 8, 7, stride=2, padding=3, dilation=2)
    # A large second layer leaves room in the report for the first one's corrections.
    model = net(
        lambda m, x: (m.first(x), m.large(x.flatten(1)[:, :64])),
        first=first,
        large=nn.Linear(64, 512),
    ).eval()
    smooth = ("linear", "bilinear")[rank - 1]
    x = F.interpolate(randn(16, 2, *[3] * rank), [64] * rank, mode=smooth)
    program = offramp.lower(model, (x,), backends=["xnnpack"], quantize="int8", calibration=[(x,)])
    report, targets = reloaded(program).plan.quantization, [target_of("xnnpack")]
    graph = quantized_layers(graph_of(model, x), report, targets, nothing_excluded).graph()
    weights = (v for node in graph.nodes for v in node.values() if v.quantization and v.is_constant)
    integers = next(weights)
    actual = torch.from_numpy(integers.quantization.dequantize(integers.data))
    scale = torch.from_numpy(integers.quantization.scale)
    real = first.weight.detach()
    errors = [
        first._conv_forward(x, w - real, None) for w in (actual, (real / scale).round() * scale)
    ]
    assert errors[0].norm() < 0.8 * errors[1].norm()


def test_a_budget_is_not_met_by_overfitting_a_few_rows():
    model, x = nn.Linear(256, 64).eval(), randn(8, 256)
    options = {"quantize": "int4", "calibration": [(x,)], "max_error": 0.05}
    program, unseen = offramp.lower(model, (x,), backends=["xnnpack"], **options), randn(8, 256)
    assert relative_l2(program(unseen), model(unseen).detach()) < 0.05


def test_a_deep_feature_map_has_room_for_larger_inputs():
    model, x = nn.Conv2d(128, 128, 1).eval(), torch.rand(2, 128, 4, 4)
    program = offramp.lower(model, (x,), backends=["xnnpack"], quantize="int8", calibration=[(x,)])
    assert relative_l2(program(1.4 * x), model(1.4 * x).detach()) < 0.03
