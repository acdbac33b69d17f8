"""int8, in the simulator."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, randn

import lowering_checks
import offramp
from cases import net
from quantization_checks import assert_quantizes, ran_in_float

DECOMPOSED = torch.ops.quantized_decomposed


def rounded(x, scale=0.031, zero_point=3, low=-128, high=127, dtype=torch.int8):
    """What a PT2E quantizer leaves around an operator."""
    how = scale, zero_point, low, high, dtype
    return DECOMPOSED.dequantize_per_tensor(DECOMPOSED.quantize_per_tensor(x, *how), *how)


def on_integers(function, *args):
    program = lowering_checks.assert_lowers(function, *args, backend="enn")
    assert lowering_checks.owners(program) == ["enn"]
    return program


def test_a_network_stays_in_integers(sdk, compiled_ops):
    def forward(m, x):
        y = F.relu6(m.conv(x))
        y = F.max_pool2d((y + m.depthwise(F.pad(y, (1, 1, 1, 1)))).relu(), 2)
        return m.fc(y.permute(0, 2, 3, 1).flatten(1))

    layers = {"conv": nn.Conv2d(3, 8, 3), "depthwise": nn.Conv2d(8, 8, 3, groups=8)}
    module = net(forward, **layers, fc=nn.Linear(72, 16))
    first, *middle, last = compiled_ops(
        assert_quantizes(module, randn(2, 3, 8, 8), scheme="int8", backend="enn")
    )
    assert (first["type"], last["type"]) == ("QUANTIZE", "DEQUANTIZE")
    assert {op["outputs"][0]["dtype"] for op in middle} == {"INT8"}
    _, weight, bias = middle[0]["inputs"]
    assert middle[0]["parameters"]["quant_dtype"] == "AINT8"
    assert (weight["dtype"], weight["zero_points"], bias["dtype"]) == ("INT8", [0] * 8, "FLOAT32")
    scales = module.conv.weight.abs().amax((1, 2, 3)) / 127
    assert weight["scales"] == pytest.approx(scales.tolist(), rel=0.01)


def test_each_integer_operator(recorded):
    def forward(m, x, y):
        x, y = rounded(x), rounded(y)
        results = (
            *(
                x + y,
                x - rounded(y[0]),
                x * y,
                x @ y,
                x.softmax(1),
                x.mean((2, 3)),
                x.relu(),
                x.clamp(max=1),
            ),
            *(
                F.gelu(x),
                F.hardswish(x),
                F.hardsigmoid(x),
                F.avg_pool2d(x, 3, 2, 1),
                torch.cat([x, y], 1),
            ),
            *(x[:, 1:], x[0], x.flatten(), x.transpose(2, 3), F.pad(x, (1, 0)), F.max_pool2d(x, 2)),
            *(x.sigmoid(), F.silu(x), F.leaky_relu(x, 0.3), x.sum(1), x.flip(1, 3)),
            F.conv_transpose2d(x, rounded(m.weight[:, :1], 0.0071, 0), None, 3, 2, groups=2),
            F.interpolate(x, (5, 7), mode="bilinear"),
            F.conv_transpose2d(x, rounded(m.weight, 0.0071, 0), stride=2),
        )
        return [rounded(result, 0.0437, -5) for result in results]

    on_integers(net(forward, weight=randn(2, 3, 2, 2) / 4), randn(1, 2, 4, 4), randn(1, 2, 4, 4))
    assert {op.outputs[0].dtype for op in recorded() if op.type != "DEQUANTIZE"} == {"int8"}


def test_slices_name_their_quant_dtype(recorded):
    def forward(x):
        x = rounded(x)
        return [rounded(part) for part in (x[1:], x[0])]

    on_integers(forward, randn(3, 4))
    assert [op.attributes["quant_dtype"] for op in recorded("STRIDEDSLICE")] == ["AINT8"] * 2


def test_quantized_tensors_of_rank_zero():
    def forward(x, scalar):
        mean = rounded(rounded(x).mean(), 0.0437)
        return mean, rounded(mean + rounded(scalar), 0.0437), rounded(rounded(x)[1])

    on_integers(forward, randn(8), torch.tensor(0.7))


def test_a_range_narrower_than_int8_is_kept():
    def forward(x):
        x = rounded(x, low=-50, high=60)
        return rounded((x + x).clamp(0, 1), 0.0437), rounded(x.flatten(), low=0, high=10)

    on_integers(forward, randn(4, 8) * 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: rounded(rounded(x).log_softmax(0)), "integer LOGSOFTMAX"),
        (lambda x: rounded(torch.cat([rounded(x), rounded(x, 0.1)]), 0.0437), "of one scale"),
        (lambda x: rounded(rounded(x).amin(0), 0.0437), "no integer min"),
    ],
)
def test_other_groups_run_in_float_and_say_why(function, reason):
    program = lowering_checks.lower_all(function, randn(8), backend="enn")
    assert any(reason in refusal.reason for refusal in ran_in_float(program)), program.plan


def test_int8_is_the_only_scheme():
    with pytest.raises(offramp.OfframpError, match="int8"):
        offramp.lower(nn.Linear(32, 2).eval(), (randn(1, 32),), backends=["enn"], quantize="int4")
