"""Denormals, signed zeros, huge numbers and NaN give eager's results. Other calls stay fast."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn, tensor
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners
from offramp_xnnpack.runtime import hazards, reference
from offramp_xnnpack.validation.shapes import NODES

INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def reruns(monkeypatch):
    """Grows by one for each call that runs in NumPy."""
    torch.manual_seed(0)
    calls, run = [], reference.run_reference
    monkeypatch.setattr(reference, "run_reference", lambda *a: calls.append(1) or run(*a))
    return calls


def lowered(function, *args, **options):
    program = offramp.lower(as_module(function), args, backends=["xnnpack"], threads=1, **options)
    assert set(owners(program)) - {"host"} == {"xnnpack"}, program.plan
    assert not program.plan.refusals, program.plan
    return program


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def assert_each_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-44, equal_nan=True)


DENORMAL = [1, 0, 1e-40, -3e-42, 1.4e-45, 2e-38, 0.5]
FAR = [0, -90, -95, -200, 1]


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda p: p * (p + 1e-40).log(), [0, 1]),
        (lambda p: p.clamp(min=1e-42).log(), [0, 1]),
        (lambda p: p / (p + 1e-40), [0, 1]),
        (lambda p: (p * p + 1e-40).rsqrt(), [0, 1]),
        (lambda p: p < 1e-40, [0, 1]),
        (lambda x: x * 1e-40, [1e30, 1]),
        (lambda x: x / 1e-40, [1e-10, 0]),
        (lambda x: x.log().clamp(min=-100), DENORMAL),
        (torch.sqrt, DENORMAL),
        (lambda x: x**0.1, DENORMAL),
        (lambda x: x.abs() ** x.flip(0).abs().clamp(0.2, 0.3), DENORMAL),
        (lambda x: x / x.flip(0), DENORMAL),
        (lambda x: (x > 0, x == 0, x.bool(), x.sign(), x.ceil()), DENORMAL),
        (lambda x: x * 1e30, DENORMAL),
        (lambda x: x * 2, [1e-40, 3e-41]),
        (lambda x: x / x.norm(), [1e-20, 3e-20]),
        (lambda x: x * x > 0, [1, 1e-20, 0]),
        (lambda x: x.softmax(0).log(), FAR),
        (lambda x: x.exp() > 0, FAR),
        (lambda x: x.exp() / x.exp()[1], FAR),
        (lambda x: (x.sin(), x.cos(), x.tan()), [1, 1e13, -7e20, 3e38]),
    ],
)
def test_ends_of_the_range(function, numbers, reruns):
    x = tensor(numbers, dtype=torch.float32)
    usual = rand(len(x)) + 0.5
    program = lowered(function, usual)
    assert_each_close(program(x), function(x))
    assert reruns


def test_usual_values_stay_on_xnnpack(reruns):
    def forward(m, x):
        y = m.conv(x).relu()
        heat = y.sigmoid()
        masked = y.masked_fill((y == 0) | (heat == heat.amax()), -INF)
        return (
            masked,
            F.normalize(y),
            F.max_pool2d(masked, 2),
            (y + 1e-40).softmax(1).log(),
            y.sin(),
        )

    module, x = net(forward, conv=nn.Conv2d(128, 128, 3, padding=1)), randn(1, 128, 12, 12)
    program = lowered(module, x)
    for each in (x, x * 0, x.relu()):
        assert_close(program(each), module(each))
    assert not reruns


def test_a_norm_of_a_tiny_input_needs_no_check(reruns):
    module, x = nn.LayerNorm(3), tensor([1.0, 1e-40, 0])
    assert_close(lowered(module, x)(x), module(x))
    assert not reruns


def test_signs_of_zeros():
    def forward(x, other):
        results = [f(x) for f in (torch.neg, torch.sqrt, torch.sin, torch.tan, torch.tanh)]
        results += [f(x) for f in (torch.expm1, torch.log1p, torch.erf, torch.sinh, torch.asin)]
        results += [torch.where(other < 0, -x, x), torch.where(other < 0, x, -0.0), x[None].amax(0)]
        results += [
            torch.maximum(x, other),
            torch.minimum(x, -other),
            x.fmod(other),
            x.fmod(-other),
        ]
        results.append(torch.stack([x, x]).cumsum(0))
        return [torch.atan2(result, other) for result in results]

    x, other = tensor([0.0, -0.0]), -torch.ones(2)
    assert_each_close(lowered(forward, x, other)(x, other), forward(x, other))


@pytest.mark.parametrize("dynamic", [False, True])
def test_winograd(dynamic):
    module = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())
    x = randn(1, 128, 12, 12)
    program = lowered(module, x, dynamic_shapes=({2: Dim.DYNAMIC},) if dynamic else None)
    lowest = put(x, (0, 0, slice(4, 6), slice(4, 6)), torch.finfo().min)
    for each in (put(x, (0, 0, 5, 5), INF), lowest, put(x, (0, 3, 0, 11), NAN), x):
        assert_close(program(each), module(each))


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv2d(4, 4, 7, padding=3, groups=4),
        nn.Conv2d(4, 4, (2, 3), groups=4),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.AvgPool2d(3, 2, 1),
    ],
    ids=lambda module: type(module).__name__,
)
def test_nan_and_infinity_stay_in_their_windows(module):
    x = randn(1, 4, 12, 12)
    program = lowered(module, x)
    for value in (NAN, INF):
        each = put(put(x, (0, 1, 5, 4), value), (0, 1, 5, 5), -value)
        assert_close(program(each), module(each))


@pytest.mark.parametrize(("length", "heads"), [(5, 2), (5, 1), (760, 2)])
def test_causal_attention(length, heads, reruns):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    q, (k, v) = randn(1, 2, length, 4), randn(2, 1, heads, length, 4)
    program = lowered(attend, q, k.clone(), v.clone())
    assert_close(program(q, k, v), attend(q, k, v))
    assert not reruns
    for value in (NAN, INF):
        for args in ((q, put(k, (0, 0, -1, 0), value), v), (q, k, put(v, (0, 0, -1, 0), value))):
            assert_close(program(*args), attend(*args))


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4"])
def test_quantized_layers_refuse_nan_and_infinity(scheme):
    module, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), randn(4, 64)
    program = lowered(module, x, quantize=scheme, calibration=[(x,)])
    expected = program(x)
    for value in (NAN, -INF):
        with pytest.raises(offramp.InputError, match="reached the quantized node"):
            program(put(x, (1, 2), value))
    assert torch.equal(program(x), expected)


@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
def test_the_reference_equals_xnnpack(scheme, monkeypatch, reruns):
    def forward(m, x):
        y = F.max_pool2d(m.conv(x).relu(), 3, 2, 1, ceil_mode=True)
        y = F.interpolate(F.avg_pool2d(m.up(y), 2, padding=1), (4, 8), mode="bilinear")
        z = F.layer_norm(m.fc(F.pad(y.flatten(2), (1, 31))), (8,))
        functions = F.gelu, F.elu, F.leaky_relu, F.hardswish, F.silu, torch.erf, torch.asinh
        return *(f(z) for f in functions), (z @ z.mT).softmax(1), z.amin(1), z.cumsum(2), z > 9

    layers = {"conv": nn.Conv2d(8, 16, 3, dilation=2), "up": nn.ConvTranspose2d(16, 4, 3, 2)}
    module, x = net(forward, **layers, fc=nn.Linear(64, 8)).eval(), randn(2, 8, 11, 12)
    options = {"quantize": scheme, "calibration": [(x,)]} if scheme else {}
    program = offramp.lower(module, (x,), backends=["xnnpack"], **options)
    assert owners(program) == ["xnnpack"]
    expected = program(x)
    monkeypatch.setattr(hazards.Hazards, "in_inputs", lambda *_: True)
    assert_close(program(x), expected, 0.02 if scheme else 1e-5)
    assert reruns == [1]
    assert NODES.keys() <= reference._KERNELS.keys()
