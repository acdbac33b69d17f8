"""Machines other than this one: a mock Snapdragon in front of the emulator, and broken ones."""

import dataclasses
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import offramp
import offramp_qnn
from lowering_checks import assert_close, owners, reloaded
from offramp_qnn import compiler, installation, machine, runtime
from offramp_qnn.binding import abi
from offramp_qnn.options import QnnOptions


@pytest.fixture(scope="module")
def example():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    return torch.export.export(model, (x,)), x, model(x)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """Laid out like Qualcomm's, with the mock as its library for both kinds of CPU."""
    root = tmp_path_factory.mktemp("sdk")
    for name in "aarch64-oe-linux", "hexagon-v73/unsigned":
        (root / "lib" / name).mkdir(parents=True)
    (root / "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so").touch()
    (root / "lib/x86_64-linux-clang").symlink_to("aarch64-oe-linux")
    source = Path(__file__).with_name("mock_snapdragon.c")
    target = root / "lib/aarch64-oe-linux/libQnnHtp.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", target], check=True)
    return root


@pytest.fixture
def laptop(sdk, tmp_path, monkeypatch):
    """A Snapdragon X Elite."""

    def restart(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        machine.CHILD.close()
        machine.start.cache_clear()
        compiler._rejection.cache_clear()
        installation.failed.clear()

    def fail(function, status):
        restart(MOCK_FAULT=f"{abi.FUNCTIONS[function][0]} {status}")

    log, device, real = tmp_path / "log", tmp_path / "fastrpc-cdsp", installation.library()
    device.touch()
    monkeypatch.setattr(installation, "_DEVICES", tmp_path)
    arm = SimpleNamespace(machine=lambda: "aarch64", release=lambda: "6.17")
    monkeypatch.setattr(installation, "platform", arm)
    restart(QNN_SDK_ROOT=sdk, MOCK_REAL=real, MOCK_LOG=log, MOCK_CHIP=60, MOCK_FAULT="")
    yield SimpleNamespace(restart=restart, fail=fail, log=log, device=device)
    restart()


def lower(example, backend="qnn", **options):
    return offramp.lower(example[0], backends=[backend, "xnnpack"], **options)


def test_the_first_run_needs_no_settings(laptop, sdk, example):
    laptop.restart(ADSP_LIBRARY_PATH="/mine")
    program = offramp.lower(example[0], backends=["qnn"])
    assert owners(program) == ["qnn"]
    assert_close(program(example[1]), example[2], 1e-2)
    assert QnnOptions().soc == "SC8380XP"
    assert laptop.log.read_text().splitlines()[:3] == [
        f"open this chip, skeletons in {sdk}/lib/hexagon-v73/unsigned;/mine",
        "vote 7: scales 0, latency 40, bus a0, core a0",
        "poll 9999",
    ]
    assert os.environ["ADSP_LIBRARY_PATH"] == "/mine"
    facts = offramp_qnn.offramp_describe_machine(QnnOptions())
    assert facts["Chip"] == "SC8380XP (QNN number 60, Hexagon v73, 8 MB of VTCM)"
    assert facts["QNN SDK"].startswith("v2.")
    assert facts["FastRPC driver"].endswith("fastrpc-cdsp")


def test_the_vote_follows_the_run_option_and_ends_when_idle(laptop, example):
    program = lower(example, verify=False)
    laptop.log.write_text("")
    for mode in "system", "power_saver":
        reloaded(program, options={"qnn": {"performance": mode}})(example[1])
    deadline = time.monotonic() + 30
    while "withdraw" not in laptop.log.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    expected = ["vote 7: scales 1, latency 1000, bus 40, core 40", "poll 0", "withdraw 7"]
    assert laptop.log.read_text().splitlines() == expected
    with pytest.raises(offramp.OfframpError, match="performance must be one of burst"):
        reloaded(program, options={"qnn": {"performance": "fast"}})(example[1])

    laptop.fail("deviceGetInfrastructure", 1000)
    with pytest.warns(UserWarning, match="not in the mode 'burst'"):
        assert_close(program(example[1]), example[2], 1e-2)


def test_a_chip_outside_the_table_runs_only_its_own_binaries(laptop, example):
    laptop.restart(MOCK_CHIP=53)
    other = offramp.backend("qnn", soc="SM8650")
    with pytest.raises(offramp.OfframpError, match=r"this machine is a soc53.*soc='soc53'"):
        lower(example, other, verify=False)(example[1])
    program = lower(example)
    assert owners(program) == ["qnn"]
    assert_close(program(example[1]), example[2], 1e-2)


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("logCreate", 4000),
        ("backendCreate", 0),
        ("deviceCreate", 14001),
        ("backendValidateOpConfig", 3110),
        ("contextCreate", 1003),
        ("graphFinalize", 1002),
        ("contextCreateFromBinary", 1007),
        ("graphExecute", 0),
    ],
)
def test_a_broken_library_is_an_error_and_refuses_no_node(function, status, laptop, example):
    laptop.fail(function, status)
    reason = f"error {status}" if status else "crashed with SIGABRT"
    with pytest.raises(installation.MachineError, match=reason):
        lower(example, offramp.backend("qnn", soc="SC8380XP"))


@pytest.mark.parametrize("cpu", ["aarch64", "x86_64"])
def test_a_library_that_cannot_start_is_not_available(cpu, laptop, example, tmp_path, monkeypatch):
    monkeypatch.setattr(installation.platform, "machine", lambda: cpu)
    laptop.fail("logCreate", 4000)
    path, backends = tmp_path / "model.pte", ["qnn", "xnnpack"]
    with pytest.raises(offramp.OfframpError, match=r"cannot start.*logCreate.*4000"):
        offramp.to_pte(example[0], path=path, backends=backends)
    assert not path.exists()
    here = installation.availability()
    assert (here.native, here.stand_in, here.compiles) == (False, None, False)
    assert "4000" in here.reason
    assert "4000" in offramp_qnn.offramp_describe_machine(QnnOptions())["QNN error"]


def test_arm_without_an_npu_plans_but_does_not_compile(laptop, example):
    laptop.device.unlink()
    assert not installation.availability().compiles
    plan = offramp.partition(example[0], backends=["qnn", "xnnpack"])
    assert owners(plan) == ["qnn"]
    with pytest.raises(offramp.OfframpError, match=r"no Snapdragon NPU here.*fastrpc driver"):
        plan.lower()


def test_what_keeps_the_npu_closed_is_named(laptop, sdk, tmp_path, monkeypatch):
    laptop.fail("deviceCreate", 14001)
    assert "FastRPC library, which does not load" in installation.availability().reason
    (tmp_path / "libcdsprpc.so").symlink_to(sdk / "lib/aarch64-oe-linux/libQnnHtp.so")
    laptop.restart(LD_LIBRARY_PATH=tmp_path)
    assert "the NPU's firmware" in installation.availability().reason
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "no permission to open" in installation.availability().reason


@pytest.mark.parametrize("function", ["deviceCreate", "contextCreateFromBinary"])
def test_a_dma_heap_that_is_closed_to_the_user_is_named(function, laptop, example, monkeypatch):
    heap = laptop.device.with_name("dma_heap") / "system"
    heap.parent.mkdir()
    heap.touch()
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != heap and access(path, mode))
    laptop.fail(function, 1007)
    with pytest.raises(offramp.OfframpError, match=r"dma_heap/system \(no permission\)") as raised:
        lower(example)
    assert "SM8650" not in str(raised.value)
    assert offramp_qnn.offramp_describe_machine(QnnOptions())["DMA heap"] == "no permission"


def test_a_device_error_is_not_taken_for_another_sdks_binary(laptop, example, monkeypatch):
    program = reloaded(lower(example, verify=False))
    stored = runtime.stored_binary

    def older(delegate):
        return dataclasses.replace(stored(delegate), sdk_version="v2.1")

    monkeypatch.setattr(runtime, "stored_binary", older)
    monkeypatch.setattr(runtime, "compile_delegate", lambda _: pytest.fail("compiled again"))
    laptop.fail("contextCreateFromBinary", 1007)
    with pytest.raises(offramp.OfframpError, match="error 1007"):
        program(example[1])


def test_a_time_limit_that_nothing_meets_refuses_no_node(example):
    machine.CHILD.close()
    with pytest.raises(offramp.OfframpError, match=r"even for a one-op graph: .*did not finish"):
        lower(example, offramp.backend("qnn", timeout=1e-4))


def test_the_limit_to_linux_is_the_plugins(monkeypatch):
    monkeypatch.setattr(installation, "sys", SimpleNamespace(platform="win32"))
    assert "Qualcomm has libraries for Windows" in installation.availability().reason
