"""Payloads, options, dynamic sizes, faults at run time, and native packages."""

import dataclasses
import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import lowering_checks
import offramp
from offramp.sdk import EngineError, FormatError, InputError, Serializer, Value
from offramp_mps import binding, offramp_describe_machine, simulator

NATIVE = binding.availability().native
FP16 = offramp.backend("mps", fp16=True)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def lower(model, *args, backend="mps", **options):
    module = model if isinstance(model, nn.Module) else Function(model)
    program = offramp.lower(module.eval(), args, backends=[backend], simulate=True, **options)
    assert [partition.backend for partition in program.plan.partitions] == ["mps"]
    return program


@pytest.fixture
def edit(monkeypatch):
    """`edit(change)` passes every operation through `change` on its way into a payload."""
    serialize = Serializer.serialize

    def install(change):
        def edited(self, graph, weights):
            ops = tuple(map(change, graph.ops))
            return serialize(self, dataclasses.replace(graph, ops=ops), weights)

        monkeypatch.setattr(Serializer, "serialize", edited)

    return install


def with_attributes(**changes):
    return lambda op: dataclasses.replace(op, attributes={**op.attributes, **changes})


@pytest.fixture(scope="module")
def pool():
    return torch.export.export(nn.AvgPool2d(3, 1, 1), (randn(1, 2, 4, 4),))


def test_the_payload_is_what_runs(edit, pool, tmp_path):
    x = randn(1, 2, 4, 4)
    lowering_checks.assert_close(
        offramp.lower(pool, backends=["mps"], simulate=True)(x), pool.module()(x)
    )
    edit(with_attributes(includeZeroPad=False))
    offramp.lower(pool, backends=["mps"]).save(tmp_path / "edited.offramp")
    edited = offramp.load(tmp_path / "edited.offramp", simulate=True)
    lowering_checks.assert_close(edited(x), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: dataclasses.replace(op, type="dealloc"), "no such operation"),
        (lambda op: dataclasses.replace(op, type="addition", attributes={}), "takes 2 operands"),
        (lambda op: dataclasses.replace(op, attributes={}), "includeZeroPad"),
        (with_attributes(kernel=(2, 2)), r"it gives.*5, 5"),
        (with_attributes(kernel=(3, 3, 3)), "damaged"),
        (with_attributes(strides=(0, 1)), "strides="),
        (with_attributes(padding=(2**40, 0, 0, 0)), "padding="),
        (with_attributes(includeZeroPad="yes"), "includeZeroPad="),
        (with_attributes(mode="Set:"), "mode="),
        (
            lambda op: dataclasses.replace(
                op,
                type="addition",
                attributes={},
                inputs=(*op.inputs, Value.of(tensor([1]).numpy())),
            ),
            "differ in dtype",
        ),
    ],
)
def test_an_edited_payload_never_reaches_mpsgraph(edit, pool, change, message):
    edit(change)
    program = offramp.lower(pool, backends=["mps"], simulate=True)
    with pytest.raises(FormatError, match=message):
        program(randn(1, 2, 4, 4))


def test_depthwise_is_told_from_grouped(edit):
    seen = []
    edit(lambda op: seen.append(op.type) or op)
    layers = [
        nn.Conv2d(4, n, 1, groups=groups, bias=False) for n, groups in ((4, 4), (4, 2), (8, 4))
    ]
    lower(nn.Sequential(*layers), randn(1, 4, 2, 2))
    assert seen == ["depthwiseConvolution", "convolution", "convolution"]


@pytest.mark.skipif(NATIVE, reason="MPSGraph is here")
def test_without_a_mac_only_the_simulator_runs(pool, tmp_path):
    program = offramp.lower(pool, backends=["mps"])
    with pytest.raises(EngineError, match=r"macOS 14.*simulate=True"):
        program(randn(1, 2, 4, 4))
    with pytest.raises(EngineError, match="needs a Mac"):
        program.export_native(tmp_path)
    assert "simulator" in str(offramp.lower(pool, backends=["mps"], simulate=True).plan)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), [-1, 4, 2**32]),
        (lambda x, i: x[i], [-5, 4]),
        (lambda x, i: x[i, i], [3]),
        (lambda x, i: x.gather(0, i[None]), [-1, 4]),
        (lambda x, i: x.index_put([i], x[0]), [4]),
    ],
)
def test_an_index_out_of_range_is_an_error(function, bad):
    x, good = randn(4, 3), tensor([1, 2])
    program = lowering_checks.assert_lowers(function, x, good, backend="mps")
    for index in bad:
        with pytest.raises(InputError, match="index is out of range"):
            program(x, tensor([0, index]))
    lowering_checks.assert_close(program(x, good), function(x, good))


def test_integer_division_by_zero_is_an_error():
    program = lowering_checks.assert_lowers(
        lambda a, b: a // b, tensor([4]), tensor([2]), backend="mps"
    )
    with pytest.raises(InputError, match="division by zero"):
        program(tensor([4]), tensor([0]))


def test_dynamic_sizes_beyond_the_cache_of_graphs():
    def step(past, new):
        keys = torch.cat([past.sin(), new], 1)
        keys = keys + torch.arange(keys.shape[1])[:, None] / keys.shape[1]
        return F.scaled_dot_product_attention(keys, keys, keys, is_causal=True)[:, -1]

    shapes = (({1: Dim("past", min=0)}, None),)
    program = lowering_checks.assert_lowers(
        step, randn(2, 3, 4), randn(2, 2, 4), backend="mps", dynamic_shapes=shapes
    )
    calls = [(randn(2, length, 4), randn(2, 2, 4)) for length in (5, 0, 1, 2, 9, 5, 5)]
    results = [program(*args) for args in calls]
    lowering_checks.assert_close(results, [step(*args) for args in calls])


def test_a_dynamic_batch_may_be_large_but_not_empty():
    shapes = (({0: Dim("batch", min=0)}, None),)
    weight = randn(1, 1, 1, 1)
    program = lower(
        lambda x, w: F.conv2d(x, w).sum(), randn(2, 1, 1, 1), weight, dynamic_shapes=shapes
    )
    lowering_checks.assert_close(program(torch.ones(65536, 1, 1, 1), weight), weight.sum() * 65536)
    with pytest.raises(InputError, match="empty tensor"):
        program(randn(0, 1, 1, 1), weight)


def test_fp16_halves_the_weights_and_keeps_tied_ones_once(tmp_path):
    model = nn.Sequential(nn.Embedding(512, 64), nn.LayerNorm(64), nn.Linear(64, 512, bias=False))
    model[2].weight = model[0].weight
    tokens = tensor([[1, 5, 511]])
    program = lowering_checks.assert_lowers(model, tokens, backend=FP16)
    program.save(tmp_path / "half.offramp")
    assert (tmp_path / "half.offramp").stat().st_size < 0.6 * model[0].weight.nbytes
    assert (program(tokens) - model(tokens)).abs().max() > 1e-3


def test_fp16_leaves_what_needs_float32s_range():
    layers = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Linear(3, 3), nn.LayerNorm(3))
    with torch.no_grad():
        layers[1].weight *= 1e6
    lowering_checks.assert_lowers(layers, randn(1, 2, 4, 3), backend=FP16)


def test_the_machine_is_described_with_or_without_a_gpu(monkeypatch):
    assert (binding.describe_machine()["GPU"] != "not found") == NATIVE
    monkeypatch.setattr(binding, "native", simulator.frameworks)
    monkeypatch.setattr(binding.platform, "mac_ver", lambda: ("15.2", ("", "", ""), "arm64"))
    expected = {"macOS": "15.2", "GPU": "simulator", "Largest Metal buffer": "8.0 GiB"}
    assert offramp_describe_machine() == expected


@pytest.fixture
def mac(monkeypatch):
    if not NATIVE:
        monkeypatch.setattr(binding, "native", simulator.frameworks)


def test_export_native(mac, tmp_path):
    program = lower(lambda x, i: (x @ x.t())[i], randn(4, 3), tensor([1]))
    for _ in range(2):
        package, order = program.export_native(tmp_path / "mes modèles")
    assert package.suffix == ".mpsgraphpackage"
    assert any(package.iterdir())
    assert set(package.parent.iterdir()) == {package, order}
    arguments = json.loads(order.read_text())
    assert sorted(entry["dtype"] for entry in arguments["inputsArray"]) == ["float32", "int64"]
    assert {"output": 0, "dtype": "float32", "shape": [1, 4]} in arguments["resultsArray"]
    assert sum("fault" in entry for entry in arguments["resultsArray"]) == 1


@pytest.mark.skipif(NATIVE, reason="reads what the simulator was asked for")
def test_export_native_for_ios(mac, pool, tmp_path):
    program = offramp.lower(pool, backends=[offramp.backend("mps", package_platform="iOS")])
    package, _ = program.export_native(tmp_path)
    assert re.search(r"PlatformIOS.*17\.0\.0", (package / "simulator.txt").read_text())


def test_export_native_needs_fixed_sizes(mac, tmp_path):
    program = lower(nn.Linear(3, 2), randn(4, 3), dynamic_shapes=({0: Dim("batch")},))
    with pytest.raises(offramp.OfframpError, match="fixed sizes"):
        program.export_native(tmp_path)
