"""Context binaries as delegates of ExecuTorch's QnnBackend."""

import ctypes
import json
import os
import struct
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners
from offramp_qnn import installation, machine, pte
from offramp_qnn.binding import abi
from offramp_qnn.socs import SOCS
from pte_files import delegates

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:this .pte needs QAIRT")]

RUN = """
import gc, sys, torch
from executorch.runtime import Runtime
import executorch.kernels.quantized
data, name, *paths = sys.argv[1:]
methods = [Runtime.get().load_program(path).load_method(name) for path in paths]
del methods[:-1]
gc.collect()
torch.save([x.clone() for x in methods[0].execute(torch.load(data))], data)
"""


def build_adapter(real, folder):
    position = abi.Provider.functions.offset // 8 + abi.FUNCTIONS["deviceCreate"][0]
    macros = {
        "REAL": json.dumps(str(real)),
        "DEVICE_CREATE_WORD": position,
        "PROVIDER_WORDS": ctypes.sizeof(abi.Provider) // 8 + 32,
    }
    source = Path(__file__).with_name("device_config_adapter.c")
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", folder / real.name], check=True)


def run_on_the_emulator(path, inputs, method="forward", unloading=()):
    """In ExecuTorch's runtime. The files in `unloading` are loaded first, and then freed."""
    real, folder = installation.library(), path.parent
    if metadata.version("executorch").startswith("1.5."):
        build_adapter(real, folder)
    torch.save(inputs, data := folder / "data.pt")
    done = subprocess.run(
        [sys.executable, "-c", RUN, data, method, *unloading, path],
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


def test_methods_other_than_forward_find_their_graph(tmp_path):
    model, x, path = nn.Linear(4, 3).eval(), randn(2, 4), tmp_path / "model.pte"
    shapes = ({0: torch.export.Dim("rows", max=8)},)
    offramp.to_pte(
        model, (x,), path=path, backends=["qnn"], dynamic_shapes=shapes, sizes={"rows": [2]}
    )
    assert len(delegates(path)[0]) == 1
    assert_close(run_on_the_emulator(path, (x,), "forward_rows_2"), [model(x)], 1e-2)


def test_files_with_an_equal_partition_share_no_context(tmp_path):
    def write(name, head):
        machine.CHILD.close()  # A binary's bytes depend on what the process has compiled before.
        model, path = nn.Sequential(backbone, head).eval(), tmp_path / name
        offramp.to_pte(model, (x,), path=path, backends=["qnn"], exclude_modules=["1"])
        return path

    backbone, x = nn.Linear(4, 3), randn(2, 4)
    first, again, second = write("a", nn.Tanh()), write("b", nn.Tanh()), write("c", nn.Sigmoid())
    (one,), (other,) = delegates(first)[1], delegates(second)[1]
    assert one[12:] == other[12:] and one[4:12] != other[4:12]
    assert delegates(again)[1] == delegates(first)[1]
    assert_close(
        run_on_the_emulator(second, (x,), unloading=[first]), [backbone(x).sigmoid()], 1e-2
    )


def test_an_sdk_newer_than_executorchs_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(pte, "metadata", SimpleNamespace(version=lambda _: "1.5.1+cpu"))
    with pytest.warns(UserWarning, match=r"needs QAIRT 2\.51 .* built with 2\.37"):
        offramp.to_pte(nn.Tanh().eval(), (randn(4),), path=tmp_path / "a.pte", backends=["qnn"])


def test_the_table_of_chips_agrees_with_executorchs():
    from executorch.backends.qualcomm.serialization import qc_schema as schema

    for name, soc in SOCS.items():
        assert pte._compile_spec(name)
        if chip := schema.QcomChipset.__members__.get(name):
            info = schema._soc_info_table[chip].htp_info
            assert soc[:3] == (chip, info.htp_arch, info.vtcm_size_in_mb)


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
    assert owners(plan) == ["host", "qnn", "host"]  # The casts are outside it.
    assert_close(run_on_the_emulator(path, args), [args[0].tanh()], 1e-2)
