"""Integer kernels, against the graph that says what they should compute."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers `quantized_decomposed`.
import torch.nn.functional as F
from torch import nn

import offramp
from cases import net
from lowering_checks import reloaded
from quantization_checks import assert_quantizes, ran_in_float, relative_l2

ops = torch.ops.quantized_decomposed
WEIGHTS = torch.randint(-127, 128, (4000,), generator=torch.Generator().manual_seed(0)).char()
STEP = 0.05


def vision():
    def forward(m, x):
        y = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        y = (m.mix(F.relu6(m.depthwise(F.pad(y, (1, 1, 0, 2))))) + y).relu()
        return m.head(m.line(y.flatten(2)).mean(2))

    torch.manual_seed(0)
    return net(
        forward,
        stem=nn.Conv2d(3, 16, 3, 2),
        depthwise=nn.Conv2d(16, 16, 3, groups=16),
        mix=nn.Conv2d(16, 16, 1),
        line=nn.Conv1d(16, 24, 3, 2, 1),
        head=nn.Linear(24, 10),
    )


def test_static_int8():
    assert_quantizes(vision(), torch.randn(2, 3, 21, 24), scheme="int8")


@pytest.mark.parametrize(("scheme", "within"), [("int8-dynamic", 0.02), ("int4", 0.2)])
def test_dynamic_schemes(scheme, within):
    torch.manual_seed(0)
    layers = {name: nn.Linear(64, 64, bias=name != "k") for name in "qkv"}
    module = net(lambda m, x: m.v(m.q(x).relu() * m.k(x)), **layers)
    assert_quantizes(module, torch.randn(2, 5, 64), scheme=scheme, within=within)


def test_dynamic_convolution():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1))
    assert_quantizes(module, torch.randn(2, 8, 6, 7), scheme="int8-dynamic")


def test_dynamic_length():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)).eval()
    shapes = ({0: torch.export.Dim("rows")},)
    program = offramp.lower(
        module, (torch.randn(3, 64),), backends=["xnnpack"], dynamic_shapes=shapes, quantize="int4"
    )
    x = torch.randn(700, 64)
    whole = program(x)
    assert relative_l2(whole, module(x).detach()) < 0.2
    for rows in (1, 9):
        assert relative_l2(program(x[:rows]), whole[:rows]) < 0.01


def weight(*shape, axis=0, per_channel=True, bits=8):
    integers = WEIGHTS[: torch.Size(shape).numel()].reshape(shape) // 2 ** (8 - bits)
    if not per_channel:
        return ops.dequantize_per_tensor(integers, 0.002, 0, -127, 127, torch.int8)
    scale = torch.linspace(0.001, 0.003, shape[axis])
    zero = torch.zeros(shape[axis], dtype=torch.int64)
    limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return ops.dequantize_per_channel(integers, scale, zero, axis, *limits, torch.int8)


# Each takes two (2, 6, 9, 11) images that have different scales.
GROUPS = {
    "conv": lambda x, y: F.conv2d(x, weight(4, 3, 3, 2), torch.arange(4.0), 2, 1, groups=2),
    "conv_other_scale": lambda x, y: F.conv2d(y, weight(4, 3, 3, 2), torch.arange(4.0), 2, 1, 1, 2),
    "conv_clamped": lambda x, y: F.conv2d(x, weight(5, 6, 2, 2, per_channel=False)).clamp(-1, 0.5),
    "transposed": lambda x, y: F.conv_transpose2d(x, weight(6, 4, 3, 3, axis=1), None, 2, 1, 1),
    "linear": lambda x, y: F.linear(x, weight(7, 11), torch.ones(7)).relu(),
    "add": lambda x, y: (x + y).relu(),
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "sigmoid": lambda x, y: x.sigmoid(),
    "hardswish": lambda x, y: F.hardswish(x),
    "gelu": lambda x, y: F.gelu(x),
    "mean": lambda x, y: x.mean(1),
    "sum": lambda x, y: y.sum(0, keepdim=True),
    "global": lambda x, y: F.adaptive_avg_pool2d(y, 1),
    "max_pool": lambda x, y: F.max_pool2d(x, 3, 2, 1, 2),
    "cat": lambda x, y: torch.cat([x, y], 2),
    "pad": lambda x, y: F.pad(x, (1, 2), value=1.5),
    "permute": lambda x, y: x.permute(3, 0, 2, 1),
    "slice": lambda x, y: x[:, :, 1::3],
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_groups_as_pt2e_leaves_them(dtype):
    limits = torch.iinfo(dtype)

    def rounded(x, scale, zero):
        how = scale, limits.min + zero, limits.min, limits.max, dtype
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *how), *how)

    def forward(_, x, y):
        x, y = rounded(x, 0.03, 120), rounded(y, 0.02, 140)
        return {name: rounded(group(x, y), STEP, 100) for name, group in GROUPS.items()}

    torch.manual_seed(0)
    module, args = net(forward).eval(), tuple(torch.randn(2, 2, 6, 9, 11))
    program = reloaded(offramp.lower(module, args, backends=["xnnpack"]))
    assert [part.backend for part in program.plan.partitions] == ["xnnpack"], program.plan
    assert not ran_in_float(program), program.plan
    actual, expected = program(*args), module(*args)
    for name in GROUPS:
        steps = ((actual[name] - expected[name]) / STEP).round().abs()
        assert steps.max() <= 1, name
        # Ties are common where one scale is a small fraction of another.
        assert steps.mean() < 0.2, name


@pytest.mark.parametrize(("bits", "columns"), [(8, 11), (4, 11), (4, 22)])
def test_weights_alone(bits, columns):
    def forward(_, x):
        return F.linear(x, weight(7, columns, bits=bits), torch.ones(7))

    module, x = net(forward), torch.randn(3, columns)
    program = offramp.lower(module.eval(), (x,), backends=["xnnpack"])
    assert not ran_in_float(program)
    assert relative_l2(program(x), module(x)) < 1e-5


def test_large_depthwise_kernels_stay_in_float():
    torch.manual_seed(0)
    module, x = nn.Conv2d(8, 8, 7, groups=8).eval(), torch.randn(1, 8, 12, 12)
    program = offramp.lower(module, (x,), backends=["xnnpack"], quantize="int8", calibration=[(x,)])
    assert "faster in float" in ran_in_float(program)[0].reason
    assert relative_l2(program(x), module(x).detach()) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_executorch_quantizer(dynamic):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    args = (torch.randn(2, 3, 21, 24),)
    config = xnnpack_quantizer.get_symmetric_quantization_config(True, is_dynamic=dynamic)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(vision().eval(), args).module(), quantizer)
    prepared(*args)
    converted = convert_pt2e(prepared)
    program = offramp.lower(torch.export.export(converted, args), backends=["xnnpack"])
    assert [part.backend for part in program.plan.partitions] == ["xnnpack"], program.plan
    assert dynamic or not ran_in_float(program), program.plan
    assert relative_l2(program(*args), converted(*args).detach()) < 0.03
