"""Each scheme reaches OpenVINO's kernels for it, and a file is right on any x86 CPU."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import offramp
from lowering_checks import as_module, assert_close, owners
from offramp_openvino import binding


def lowered(scheme, convolution=False):
    """The weights and inputs are all large and positive, which saturates 16-bit sums."""
    torch.manual_seed(0)
    layer = (lambda: nn.Conv2d(64, 64, 1)) if convolution else (lambda: nn.Linear(64, 64))
    model = nn.Sequential(layer(), nn.ReLU(), layer()).eval()
    for each in model[::2]:
        nn.init.uniform_(each.weight, 0.5, 1)
    x = torch.rand(1, 64, 4, 4) if convolution else torch.rand(8, 64)
    data = {"calibration": [(x,)]} if scheme in ("int8", "int8-portable") else {}
    program = offramp.lower(model, (x,), backends=["openvino"], quantize=scheme, threads=1, **data)
    assert owners(program) == ["openvino"] and not program.plan.refusals
    return program, x, model(x).detach()


@pytest.mark.parametrize(
    ("scheme", "convolution"),
    [
        *((scheme, False) for scheme in ("int8", "int8-dynamic", "int8-weights", "int4")),
        ("int8", True),
        ("int8-portable", True),
    ],
)
def test_a_scheme_is_close_and_small(scheme, convolution, tmp_path):
    program, x, expected = lowered(scheme, convolution)
    assert_close(program(x), expected, 0.03)
    _, weights = program.export_native(tmp_path)
    assert weights.stat().st_size < 2 * 64 * 64 * (1 if scheme == "int4" else 1.4)
    if convolution:
        layers = [op.type for op in program.profile(x).operators if "Convolution" in op.type]
        assert len(layers) == 2 and all(kind.lower().endswith("8)") for kind in layers), layers
    if scheme not in ("int8-weights", "int4"):
        x[0, 0] = torch.nan
        with pytest.raises(offramp.InputError, match="quantized layer"):
            program(x)


def test_dynamic_activations_with_four_bit_weights_round_as_in_pytorch():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 8).eval(), torch.randn(4, 64)
    ao = pytest.importorskip("torchao.quantization")
    groups = {"weight_dtype": torch.int4, "weight_granularity": ao.PerGroup(32)}
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(**groups))
    program = offramp.lower(model, (x,), backends=["openvino"])
    assert owners(program) == ["openvino"] and not program.plan.refusals
    assert_close(program(x), model(x))


def guarded(x):
    """Tests for NaN and infinity, fused with other readers of their operands."""
    y = x.log().tanh()
    return y.exp().relu().nan_to_num(2) + y.masked_fill(y.isnan(), 1) + x.exp().amax(1, True)


WITHOUT_VNNI = """
import sys, numpy as np, offramp
from offramp_openvino import binding, installation
assert binding.saturates("CPU") and installation.safe_weight_bits() == 7
for stem in sys.argv[1:]:
    np.save(f"{stem}-y.npy", offramp.load(f"{stem}.offramp")(np.load(f"{stem}-x.npy")))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels saturate")
def test_files_are_right_on_a_cpu_without_vnni(tmp_path):
    expected = {}
    for scheme, convolution in zip(
        ("int8", "int8-portable", "int8", "int8-dynamic", "int4"),
        (True, True, False, False, False),
        strict=True,
    ):
        stem = tmp_path / f"{scheme}{convolution}"
        program, x, expected[stem] = lowered(scheme, convolution)
        program.save(f"{stem}.offramp")
        np.save(f"{stem}-x.npy", x.numpy())
    stem, x = tmp_path / "guards", torch.randn(4, 9)
    offramp.lower(as_module(guarded), (x,), backends=["openvino"]).save(f"{stem}.offramp")
    np.save(f"{stem}-x.npy", x.numpy())
    expected[stem] = guarded(x)
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", WITHOUT_VNNI, *expected], env=environment, check=True)
    for stem, wanted in expected.items():
        assert_close(torch.from_numpy(np.load(f"{stem}-y.npy")), wanted, 0.03)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_used_or_said_to_be_missing(precision):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64).eval(), torch.randn(8, 64)
    backend = offramp.backend("openvino", precision=precision)
    program = offramp.lower(model, (x,), backends=[backend])
    if precision in binding.half_precisions("CPU"):
        assert 1e-5 < (program(x) - model(x)).abs().max() < 0.05
    else:
        with pytest.warns(UserWarning, match=f"has no {precision}"):
            assert_close(program(x), model(x), 1e-5)
