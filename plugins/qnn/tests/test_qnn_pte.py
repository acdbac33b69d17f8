"""Context binaries as delegates of ExecuTorch's QnnBackend."""

import ctypes
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners
from offramp_qnn import installation
from offramp_qnn.binding import abi
from pte_files import delegates

pytestmark = pytest.mark.slow

RUN = """
import sys, torch
from executorch.runtime import Runtime
import executorch.kernels.quantized
method = Runtime.get().load_program(sys.argv[1]).load_method("forward")
torch.save([x.clone() for x in method.execute(torch.load(sys.argv[2]))], sys.argv[2])
"""


def run_on_the_emulator(path, inputs):
    """In ExecuTorch's runtime, which finds Qualcomm's libraries by name."""
    real, folder = installation.library(), path.parent
    position = abi.Provider.functions.offset // 8 + abi.FUNCTIONS["deviceCreate"][0]
    macros = {
        "REAL": json.dumps(str(real)),
        "DEVICE_CREATE_WORD": position,
        "PROVIDER_WORDS": ctypes.sizeof(abi.Provider) // 8 + 32,
    }
    source = Path(__file__).with_name("device_config_adapter.c")
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", folder / real.name], check=True)
    torch.save(inputs, data := folder / "data.pt")
    done = subprocess.run(
        [sys.executable, "-c", RUN, path, data],
        env={**os.environ, "LD_LIBRARY_PATH": f"{folder}:{real.parent}"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return torch.load(data)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_two_delegates_around_other_kernels(quantize, tmp_path):
    def forward(m, x, y, tokens):
        first = m.conv(x).relu() - y
        return m.fc(m.between(first)) + m.table(tokens), first, first.mean()

    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(3, 4, 3), "fc": nn.Linear(6, 5), "table": nn.Embedding(9, 5)}
    module = net(forward, **layers, between=nn.Tanh()).eval()
    args, path = (randn(1, 3, 6, 8), randn(6), torch.tensor([8, 0, 3, 3])), tmp_path / "model.pte"
    options = {"quantize": quantize, "calibration": [args] if quantize else None}
    plan = offramp.to_pte(
        module, args, path=path, backends=["qnn"], exclude_modules=["between"], **options
    )
    assert owners(plan).count("qnn") == 2
    with torch.no_grad():
        expected = list(module(*args))
    assert_close(run_on_the_emulator(path, args), expected, 0.05 if quantize else 1e-2)


def test_the_header_and_the_compile_spec(tmp_path):
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

    path, backend = tmp_path / "model.pte", offramp.backend("qnn", soc="SM8550")
    plan = offramp.to_pte(nn.Linear(4, 3).eval(), (randn(2, 4),), path=path, backends=[backend])
    assert "runs only on its device" in plan.partitions[0].notes[-1]
    (delegate,), (payload,) = delegates(path)
    magic, _, size = struct.unpack_from("<IqQ", payload)
    assert (delegate.id, magic, size) == ("QnnBackend", 0x5678ABCD, len(payload) - 256)
    options = flatbuffer_to_option(delegate.compile_specs[0].value)
    assert (options.soc_info.soc_model.name, options.soc_info.htp_info.htp_arch) == ("SM8550", 73)


def test_the_other_kernels_are_tried_without_the_delegate(tmp_path):
    module = as_module(lambda x: (x * 2).lgamma())
    with pytest.raises(offramp.OfframpError, match=r"cannot run aten\.lgamma"):
        offramp.to_pte(module, (randn(4),), path=tmp_path / "model.pte", backends=["qnn"])


def test_float16_stays_off_the_delegate(tmp_path):
    args, path = (randn(4).half(),), tmp_path / "model.pte"
    plan = offramp.to_pte(nn.Tanh().eval(), args, path=path, backends=["qnn"])
    assert "qnn" not in owners(plan)
    assert "float16" in plan.refusals[0].reason
