"""The simulator runs the payload, and nothing but a valid one."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import offramp
from offramp.sdk import FormatError, RunSettings, Serializer, Value
from offramp_enn import simulator, vocabulary
from offramp_enn.runtime import EnnRuntime


def edited(delegate, position, **changes):
    graph = delegate.graph()
    ops = list(graph.ops)
    ops[position] = replace(ops[position], **changes)
    payload = Serializer(None).serialize(replace(graph, ops=tuple(ops)), delegate.weights)
    return replace(delegate, payload=payload)


def with_parameters(delegate, position=0, **changes):
    merged = {**delegate.graph().ops[position].attributes, **changes}
    return edited(delegate, position, attributes={k: v for k, v in merged.items() if v is not ...})


def run(delegate, *inputs):
    runtime = EnnRuntime(delegate, RunSettings(threads=1, simulate=True, shared={}))
    return runtime.run([x.numpy() for x in inputs], {})


@pytest.fixture
def pool(lower, delegates):
    lower(lambda x: F.avg_pool2d(x, 3, 2, 1), randn(1, 2, 5, 5))
    return delegates[-1]


def test_every_operator_has_a_kernel():
    assert simulator._KERNELS.keys() == vocabulary.OPERATORS.keys()


def test_a_changed_parameter_changes_the_result(pool):
    x = torch.rand(1, 2, 5, 5) + 1
    (before,), (after,) = run(pool, x), run(with_parameters(pool, count_include_pad=False), x)
    np.testing.assert_allclose(before, F.avg_pool2d(x, 3, 2, 1), 1e-5)
    np.testing.assert_allclose(after, F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), 1e-5)
    assert not np.allclose(before, after)


def test_a_convolution_applies_its_activation(delegates):
    conv, x = nn.Conv2d(2, 2, 1).eval(), randn(1, 2, 3, 3) * 100
    offramp.lower(conv, (x,), backends=["enn"])
    (result,) = run(with_parameters(delegates[-1], activation="RELU6"), x)
    np.testing.assert_allclose(result, F.relu6(conv(x)).detach(), atol=1e-4)


def test_an_activation_is_marked_only_if_nothing_else_reads_the_convolution(lower, recorded):
    weight = randn(2, 2, 1, 1)

    def forward(x):
        shared = F.conv2d(F.relu6(F.conv2d(x, weight)), weight)
        return shared.relu(), shared

    lower(forward, randn(1, 2, 3, 3))
    assert [op.attributes.get("activation") for op in recorded("CONV2D")] == ["RELU6", None]


def test_what_is_outside_the_vocabulary_is_a_format_error(pool):
    (x,) = pool.graph().inputs
    faults = {
        "no such operator": edited(pool, 0, type="AvgPool"),
        "no parameter 'ceil_mode'": with_parameters(pool, ceil_mode=True),
        "stride_h is missing": with_parameters(pool, stride_h=...),
        "padding cannot be 'SAME'": with_parameters(pool, padding="SAME"),
        "kernel_h cannot be 3.0": with_parameters(pool, kernel_h=3.0),
        "kernel_h cannot be 4294967299": with_parameters(pool, kernel_h=2**32 + 3),
        "must be positive": with_parameters(pool, stride_w=0),
        r"gives \[\(1, 2, 5, 3\)\]": with_parameters(pool, stride_h=1),
        "does not take 2 operands": edited(pool, 0, inputs=(Value.of(np.ones(x.shape, "f")),) * 2),
        "not NCHW": edited(pool, 0, inputs=(Value.of(np.ones(3, "f")),)),
        "one float dtype": edited(pool, 0, inputs=(Value.of(np.ones(x.shape, "i")),)),
    }
    for message, delegate in faults.items():
        with pytest.raises(FormatError, match=message):
            run(delegate, randn(1, 2, 5, 5))


def test_any_edit_runs_or_is_a_format_error(lower, delegates):
    weight, vector = randn(4, 4, 2, 2), randn(4)

    def forward(x):
        y = F.conv_transpose2d(F.conv2d(x, weight, vector), weight)
        y = F.group_norm(F.max_pool2d(F.pad(y, (1, 1)), (1, 3), 1), 2, vector).clamp(-1, 1)
        y = F.interpolate(F.pixel_shuffle(y, 2), (4, 4), mode="bilinear")
        left, right = F.rms_norm(y, [4], vector).softmax(2).flip(3).split(2, 3)
        y = F.conv_transpose2d(left.expand(1, 4, 4, 2), weight[:, :1], None, 2, 1, groups=4)
        y = F.pixel_unshuffle(F.leaky_relu(F.pad(y, (1, 1), value=1.0)), 2)
        left = left + y.amax((1, 2, 3))
        return torch.cat([left, right], 2).transpose(1, 2)[0, 1:].mean(1).flatten().topk(2)

    x = randn(1, 4, 4, 4)
    lower(forward, x)
    delegate, ops, choose = delegates[-1], delegates[-1].graph().ops, random.Random(0).choice
    numbers = [-(2**31), -1, 0, 1, 2, 3, 2**31 - 1]
    others = [None, True, "", -1.0, float("nan"), (), ((1,),), (float("inf"), 1.0)]
    outcomes = set()
    for _ in range(300):
        position = choose(range(len(ops)))
        name, old = choose([*ops[position].attributes.items()] or [("axis", 0)])
        like = (
            tuple(choose([n, n, *numbers]) for n in old) if type(old) is tuple else choose(numbers)
        )
        changed = choose(
            [with_parameters] * 4
            + [lambda d, i, **_: edited(d, i, type=choose([*vocabulary.OPERATORS]))]
        )(delegate, position, **{name: choose([like, like, choose(others)])})
        try:
            assert [result.shape for result in run(changed, x)] == [(2,), (2,)]
            outcomes.add("ran")
        except FormatError:
            outcomes.add("rejected")
    assert outcomes == {"ran", "rejected"}


def test_a_payload_of_the_first_release_runs_and_compiles_in_todays_forms(sdk, compiled_ops):
    """The first release saved it, with each operator whose form has changed since."""
    path = Path(__file__).with_name("payload1.offramp")
    x, ids, *expected = np.load(path.with_suffix(".npz")).values()
    program = offramp.load(path, simulate=True)
    for actual, wanted in zip(program(x, ids), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
    told = compiled_ops(program)
    parameters = {op["type"]: op["parameters"] for op in told}
    assert "DWCONV2D" in parameters and "DWDECONV2D" not in parameters
    assert parameters["RMSNORM"]["axis"] == [3]
    assert parameters["STRIDEDSLICE"]["quant_dtype"] == "AINT8"
    outputs = {op["parameters"]["output"] for op in told if op["type"] == "TopK"}
    assert outputs == {"both", "value", "index"}
    assert {op["inputs"][1]["dtype"] for op in told if op["type"] == "GATHER"} == {"INT32"}


def test_half_precision_is_simulated_on_request(lower):
    x = torch.tensor([1 + 2**-12, 300.0])
    backend = offramp.backend("enn", simulate_fp16=True)
    program = lower(torch.square, x, backend=backend, simulate=True)
    assert program(x / 2).tolist() == [0.25, 22496]
    with pytest.raises(offramp.EngineError, match="overflowed"):
        program(x)
    assert torch.equal(lower(torch.square, x, simulate=True)(x), x * x)


def test_the_simulator_runs_only_when_asked_for_and_is_named(lower):
    with pytest.raises(offramp.OfframpError, match="simulate=True"):
        lower(torch.relu, randn(3))(randn(3))
    assert "simulator" in str(lower(torch.relu, randn(3), simulate=True).plan)
