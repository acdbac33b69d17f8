"""What reaches the SDK's C functions, against what ExecuTorch 1.6's Samsung backend would send."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, randn

import offramp
from cases import net, trained
from offramp_enn.vocabulary import OPERATORS

# ExecuTorch 1.6 pins another torch, so the Makefile installs it here, without its dependencies.
BESIDE = Path(sys.prefix, "executorch-1.6")
RELEASES = [
    tuple(map(int, found.version.split(".")[:2]))
    for found in importlib.metadata.distributions(name="executorch", path=[str(BESIDE), *sys.path])
]

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Samsung's libraries are Linux's"),
    pytest.mark.skipif(
        not RELEASES or RELEASES[0] < (1, 6),
        reason=f"needs executorch 1.6, which `make test` installs in {BESIDE}",
    ),
]


def every_operator():
    """Keeps to the arguments that ExecuTorch gets right."""

    def forward(m, x, y, z, a, b, ids):
        return (
            *(layer(x) for layer in m.layers),
            # ExecuTorch tells this input from the weight by its number of readers. With any other
            # reader it takes one of the two at random.
            m.rms_norm(z),
            *(x + y, x - y, x * y, x / y, x.maximum(y), x.minimum(y), x**y),
            *(x.sigmoid(), x.tanh(), x.sqrt(), x.rsqrt(), x.log(), x.sin(), x.cos()),
            *(x.softmax(1), x.log_softmax(2), x.mean((1, 3), True), x.sum(2), x.clamp(-1.0, 0.5)),
            *(x.reshape(4, 30), x.permute(0, 2, 3, 1), x[:, :, 1:4:2], x.select(2, 3)),
            *(torch.cat([x, m.extra, y], 1), *x.split([2, 3], 2)),
            *(torch.constant_pad_nd(x, (1, 2, 3, 0), 0.0), F.pad(x, (1, 2, 3, 0), value=1.5)),
            *(x.exp(), -x, F.silu(x), F.leaky_relu(x, 0.3), x.amax((1, 3)), x.flip(1, 3)),
            F.pixel_unshuffle(x[:, :, :4], 2),
            F.interpolate(x, (7, 9), mode="bilinear", align_corners=True),
            F.interpolate(x, (7, 9), mode="bilinear"),
            F.interpolate(x, (10, 18)),
            *(torch.bmm(a, b), *a.topk(2), b.topk(3).values, b.topk(4).indices),
            *(m.embed(ids), b.half()),
        )

    layers = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2)), nn.ReLU()),
            nn.Conv2d(4, 6, 1, groups=2, bias=False),
            nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ReLU6()),
            nn.ConvTranspose2d(4, 6, (3, 2), (2, 1), (1, 0)),
            nn.AvgPool2d((3, 2), (2, 1), (1, 0)),
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.AvgPool2d(2),
            nn.MaxPool2d((3, 2), (2, 1), (1, 0), (1, 2)),
            *(nn.Linear(6, 3), nn.GELU(), nn.Hardswish(), nn.Hardsigmoid(), nn.PixelShuffle(2)),
            *(nn.PReLU(4), trained(nn.BatchNorm2d(4)), nn.LayerNorm(6, 0.5), nn.GroupNorm(2, 4)),
        ]
    )
    module = net(
        forward,
        layers=layers,
        rms_norm=nn.RMSNorm(6, 0.25),
        embed=nn.Embedding(5, 3),
        extra=randn(1, 1, 5, 6),
    )
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    args = (
        *(randn(1, 4, 5, 6) for _ in "xyz"),
        randn(2, 3, 4),
        randn(2, 4, 5),
        torch.tensor([[1, 4]], dtype=torch.int32),
    )
    return torch.export.export(module.eval(), args)


def quantized_layers():
    """The oracle quantizes these."""

    def forward(m, x):
        y = F.leaky_relu(m.conv(x))
        y = F.silu(y + m.depthwise(y))[:, :, 1:].flip(3).sigmoid()
        return m.fc(F.max_pool2d(y, 2).permute(0, 2, 3, 1)).softmax(3).sum(1)

    layers = {"conv": nn.Conv2d(3, 4, 2), "depthwise": nn.Conv2d(4, 4, 1, groups=4)}
    module, args = net(forward, **layers, fc=nn.Linear(4, 3)).eval(), (randn(1, 3, 6, 6),)
    return torch.export.export(module, args)


def canonical(ops):
    """Each operation as a text, with its floats in the 32 bits that the SDK gets."""
    rounded = json.loads(json.dumps(ops), parse_float=lambda text: float(np.float32(text)))
    return {json.dumps(op, sort_keys=True) for op in rounded}


@pytest.mark.parametrize(
    "build", [every_operator, pytest.param(quantized_layers, marks=pytest.mark.slow)]
)
def test_operators_tensors_and_parameters_are_executorchs(build, sdk, compiled_ops, tmp_path):
    torch.manual_seed(0)
    torch.export.save(build(), tmp_path / "model.pt2")
    script = Path(__file__).with_name("samsung_oracle.py")
    path = os.pathsep.join([str(BESIDE), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, script, "model.pt2", "record.json"]
    command += ["int8"] if build is quantized_layers else []
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    theirs = json.loads((tmp_path / "record.json").read_text())
    exported = torch.export.load(tmp_path / "model.pt2")
    ours = compiled_ops(offramp.lower(exported, backends=["enn"], fallback=False))
    # These are the names that Samsung's LiteRT backend has for the same parameters.
    for op in ours:
        parameters = op["parameters"]
        if op["type"] == "CAST":
            assert parameters.pop("to") == parameters["out_dtype"]
        elif op["type"] == "CONV2D":
            assert parameters.pop("group", 1) == parameters["groups"]
    assert canonical(ours) == canonical(theirs)
    types, conversions = {op["type"] for op in theirs}, {"QUANTIZE", "DEQUANTIZE"}
    assert types >= (OPERATORS.keys() - conversions if build is every_operator else conversions)
