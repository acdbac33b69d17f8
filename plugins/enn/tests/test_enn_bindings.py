"""The two ctypes bindings, against C libraries that follow Samsung's interfaces."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import lowering_checks
import offramp
from offramp.sdk import Compiled, EngineError, RunSettings
from offramp_enn import binding, compiler, installation, machine, probes
from offramp_enn.binding import litecore
from offramp_enn.runtime import EnnRuntime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Samsung's libraries are Linux's")

OPENING = ["EnnInitialize", "EnnOpenModelFromMemory", "EnnAllocateAllBuffersWithSessionId"]
CLOSING = ["EnnReleaseBuffers", "EnnCloseModel", "EnnDeinitialize"]


def start(delegate):
    return EnnRuntime(delegate, RunSettings(threads=1, simulate=False, shared={}))


@pytest.fixture
def difference(sdk, lower, delegates):
    lower(torch.sub, randn(3), randn(3))
    return replace(delegates[-1], compiled=compiler.compile_model(delegates[-1]))


def test_the_compiler_is_told_the_payload(sdk, lower, recorded, compiled_ops):
    weight = randn(3, 2, 2, 1)

    def forward(x):
        y = F.interpolate(
            F.conv2d(x, weight, padding=(1, 0)).clamp(-0.5, 2), (5, 4), mode="bilinear"
        )
        return y.sum()

    told = compiled_ops(lower(forward, randn(1, 2, 2, 2)))
    assert [(op["type"], op["parameters"]) for op in told] == [
        (op.type, json.loads(json.dumps(dict(op.attributes)))) for op in recorded()
    ]
    assert told[0]["inputs"][1]["data"] == weight.numpy().tobytes().hex()
    assert told[-1]["outputs"][0]["dims"] == [1]


def test_the_compiled_model_is_saved_and_exported(sdk, lower, tmp_path, monkeypatch):
    program = lower(torch.relu, randn(3), backend=offramp.backend("enn", chipset="E9965"))
    assert "not compiled" not in str(program.plan)
    program.save(tmp_path / "model.offramp")
    monkeypatch.delenv(compiler.ROOT_VARIABLE)
    (path,) = offramp.load(tmp_path / "model.offramp").export_native(tmp_path / "native")
    assert path.suffix == ".nnc"
    assert path.read_bytes().startswith(b"chipset 9965\n")
    assert path.read_bytes().endswith(b"\0NNC")


def test_without_the_sdk_compiling_waits(lower, tmp_path, fakes, monkeypatch):
    program = lower(torch.relu, randn(3))
    assert "not compiled yet" in str(program.plan)
    with pytest.raises(offramp.OfframpError, match=compiler.ROOT_VARIABLE):
        program.export_native(tmp_path)
    monkeypatch.setenv(compiler.ROOT_VARIABLE, str(fakes["sdk"]))
    (path,) = program.export_native(tmp_path)
    assert path.read_bytes().startswith(b"chipset 9955\n")


def test_a_broken_sdk_stops_the_lowering(lower, tmp_path, monkeypatch):
    monkeypatch.setenv(compiler.ROOT_VARIABLE, str(tmp_path))
    with pytest.raises(offramp.OfframpError, match=r"there is no .*libgraph_wrapper\.so"):
        lower(torch.relu, randn(3))
    (tmp_path / "lib/x86_64-linux").mkdir(parents=True)
    for name in litecore.LIBRARIES:
        (tmp_path / "lib/x86_64-linux" / name).write_text("not a library")
    with pytest.raises(offramp.OfframpError, match="cannot load Samsung's"):
        lower(torch.relu, randn(3))


def test_the_sdk_finds_its_own_libraries_by_name(custom_sdk, lower):
    folder = custom_sdk(LOADS="libcdi_9955.so", LOADS_FOR="op ")
    shutil.copy(folder / "libgraphgen_api.so", folder / "libcdi_9955.so")
    before = os.environ.get("LD_LIBRARY_PATH")
    assert lowering_checks.owners(lower(torch.relu, randn(3))) == ["enn"]
    assert os.environ.get("LD_LIBRARY_PATH") == before


def test_a_library_that_the_sdk_lacks_is_no_rejected_node(custom_sdk, lower):
    custom_sdk(LOADS="libcdi_9955.so", LOADS_FOR="op ")
    with pytest.raises(offramp.OfframpError, match="does not work: it fails on a single addition"):
        lower(torch.relu, randn(3))


def test_nor_is_a_library_that_only_some_nodes_need(custom_sdk, lower):
    folder = custom_sdk(LOADS="libsine.so", LOADS_FOR="op Sin ")
    empty = ["cc", "-shared", "-x", "c", os.devnull, "-Wl,--no-as-needed", "-L.", "-o"]
    subprocess.run([*empty, "libabsent.so"], cwd=folder, check=True)
    subprocess.run([*empty, "libsine.so", "-labsent"], cwd=folder, check=True)
    (folder / "libabsent.so").unlink()
    with pytest.raises(offramp.OfframpError, match=r"cannot load libsine\.so: libabsent\.so"):
        lower(lambda x: x.relu().sin(), randn(3))


@pytest.mark.parametrize("rejected", ["groups out_dtype in_channels param_num", "group to output"])
def test_either_of_samsungs_names_for_a_parameter_will_do(
    custom_sdk, lower, compiled_ops, rejected
):
    custom_sdk(REJECTS=f" {rejected} ")
    weight = randn(4, 2, 1, 1)

    def forward(x, image):
        return F.rms_norm(F.conv2d(x, weight, groups=2), [3]).topk(2), image.float() * 2

    program = lower(forward, randn(1, 4, 3, 3), torch.ones(3, dtype=torch.uint8))
    assert not program.plan.refusals, program.plan
    told = {op["type"]: op["parameters"] for op in compiled_ops(program)}["CONV2D"]
    assert [told[key] for key in ("group", "groups") if key in told] == [2]


def test_a_node_moves_if_a_parameter_that_matters_is_rejected(custom_sdk, lower):
    custom_sdk(REJECTS=" group groups alpha ")
    dense, grouped, x = randn(4, 4, 1, 1), randn(4, 2, 1, 1), randn(1, 4, 2, 2)

    def forward(x):
        return F.leaky_relu(F.conv2d(F.conv2d(x, dense), grouped, groups=2), 0.5)

    program = lower(forward, x, simulate=True)
    reasons = " ".join(refusal.reason for refusal in program.plan.refusals)
    assert "rejected groups of CONV2D" in reasons and "rejected alpha of LeakyRelu" in reasons
    assert program.plan.partitions[0].backend == "enn"
    lowering_checks.assert_close(program(x), forward(x))


def test_unknown_chipsets_are_errors(faulty_sdk, lower):
    with pytest.raises(offramp.OfframpError, match="choose 'E9955'"):
        lower(torch.relu, randn(3), backend=offramp.backend("enn", chipset="E2100"))
    with pytest.raises(offramp.OfframpError, match="cannot compile for the chipset E9965"):
        lower(torch.relu, randn(3), backend=offramp.backend("enn", chipset="E9965"))


@pytest.mark.parametrize(("fault", "reason"), [(torch.sin, "returned 3"), (torch.cos, "SIGABRT")])
def test_a_node_that_the_compiler_fails_on_moves(faulty_sdk, lower, fault, reason):
    x = randn(3)
    program = lower(lambda x: fault(x.relu()), x, simulate=True)
    (refusal,) = [refusal for refusal in program.plan.refusals if refusal.backend == "enn"]
    assert fault.__name__ in refusal.node.op
    assert reason in refusal.reason
    assert program.plan.partitions[0].backend == "enn"
    lowering_checks.assert_close(program(x), fault(x.relu()))


def test_a_compiler_that_hangs_is_ended(lower, delegates, fakes, monkeypatch):
    lower(torch.log, randn(3), backend=offramp.backend("enn", compile_timeout=1))
    monkeypatch.setenv(compiler.ROOT_VARIABLE, str(fakes["faulty"]))
    with pytest.raises(EngineError, match="did not finish"):
        compiler.compile_model(delegates[-1])


def test_models_share_one_session_and_release_all(difference, phone):
    first, second = start(difference), start(difference)
    x, y = randn(3).numpy(), randn(3).numpy()
    (earlier,) = first.run([x, y], {})
    first.run([y, x], {})
    first.close()
    (later,) = second.run([y, x], {})
    second.close()
    assert (earlier.tolist(), later.tolist()) == ((x - y).tolist(), (y - x).tolist())
    run = ["EnnExecuteModel"]
    assert phone.calls == OPENING + OPENING[1:] + run * 2 + CLOSING[:2] + run + CLOSING


@pytest.mark.parametrize("step", range(3))
def test_a_failed_start_releases_what_it_took(difference, phone, step):
    phone.failing.value = OPENING[step].encode()
    with pytest.raises(offramp.OfframpError, match=rf"{OPENING[step]} returned status 16 \(busy\)"):
        start(difference)
    assert phone.calls == OPENING[: step + 1] + CLOSING[3 - step :]


def test_a_model_that_does_not_fit_its_partition_never_runs(difference, phone):
    one_input = difference.compiled.data.replace(b"inputs 2 0 1", b"inputs 1 0")
    with pytest.raises(EngineError, match="has 1 inputs"):
        start(replace(difference, compiled=Compiled(data=one_input)))
    phone.slack.value = -1
    with pytest.raises(EngineError, match=r"11 bytes for a float32\[3\]"):
        start(difference)
    assert phone.calls == (OPENING + CLOSING) * 2


def test_the_runtime_starts_in_a_shell(difference, phone, fakes):
    assert ctypes.CDLL(str(fakes["runtime"])).EnnInitialize() == 1
    start(difference).close()
    assert phone.calls == OPENING[:1] + OPENING + CLOSING


def test_a_runtime_that_cannot_start_is_no_rejected_node(sdk, phone, lower):
    phone.failing.value = b"EnnInitialize"
    with pytest.raises(offramp.OfframpError, match=r"EnnInitialize returned status 16.*logcat"):
        lower(torch.sub, randn(3), randn(3), verify=True)


def test_a_fork_never_reaches_its_parents_binder(difference, phone, monkeypatch):
    start(difference).close()
    with monkeypatch.context() as forked, pytest.raises(offramp.OfframpError, match="'spawn'"):
        forked.setattr(os, "getpid", os.getppid)
        start(difference)
    assert phone.calls == OPENING + CLOSING


@pytest.mark.parametrize("android", [False, True])
def test_the_loaders_own_error_is_passed_on(lower, monkeypatch, android):
    monkeypatch.setattr(binding, "IS_ANDROID", android)
    with pytest.raises(OSError) as loader:
        ctypes.CDLL("libenn_public_api_cpp.so")
    reason = installation.availability().reason
    assert str(loader.value) in reason
    assert ("<uses-native-library" in reason) == ("LD_LIBRARY_PATH" in reason) == android


def test_on_a_phone_the_sdks_arm_libraries_compile(custom_sdk, lower, monkeypatch):
    folder = custom_sdk()
    folder.rename(folder.with_name("arm64-v8a"))
    monkeypatch.setattr(binding, "IS_ANDROID", True)
    assert "not compiled" not in str(lower(torch.relu, randn(3)).plan)


@pytest.fixture
def exynos_2600(tmp_path, monkeypatch):
    getprop = tmp_path / "getprop"
    getprop.write_text('#!/bin/sh\nif [ "$1" = ro.soc.model ]; then echo s5e9965; fi\n')
    getprop.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_model_for_another_chip_names_the_option(difference, phone, exynos_2600):
    phone.failing.value = b"EnnOpenModelFromMemory"
    with pytest.raises(offramp.OfframpError, match=r"compiled for E9955.*chipset='E9965'"):
        start(difference)


def test_the_report_describes_the_machine(custom_sdk, phone, exynos_2600):
    custom_sdk()
    facts = machine.describe("E9965")
    labels = "Chip", "Exynos AI LiteCore", "ENN runtime"
    assert [facts[label] for label in labels] == ["s5e9965", "1.2.0", "ENN_VERSION_2.4.20"]


def test_the_report_says_what_is_missing():
    assert set(machine.describe("E9955").values()) == {"E9955", "not found"}


def test_the_probes_run_on_enn():
    for function, *args in probes.probes(torch).values():
        lowering_checks.assert_lowers(function, *args, backend="enn")


def test_a_model_compiled_by_the_first_release_keeps_its_int64_indices(
    sdk, phone, lower, delegates
):
    table = torch.tensor([5.0, 6, 7])
    lower(lambda i: table.index_select(0, i) * 2, torch.tensor([0]))
    model = compiler.compile_model(delegates[-1]).data
    old = replace(delegates[-1], payload_version=1, compiled=Compiled(data=model))
    with pytest.raises(EngineError, match=r"4 bytes for a int64\[1\]"):
        start(old)
    runtime = start(replace(old, compiled=Compiled(data=model.replace(b"INT32", b"INT64"))))
    assert runtime.run([torch.tensor([2]).numpy()], {})[0].tolist() == [14]
    runtime.close()


def test_a_device_needs_a_compiled_partition(phone, lower):
    with pytest.raises(offramp.OfframpError, match="not compiled yet"):
        lower(torch.relu, randn(3))(randn(3))


def test_a_bad_index_never_reaches_the_device(sdk, phone, lower):
    table = torch.tensor([5.0, 6, 7])
    program = lower(lambda i: table.index_select(0, i) * 2, torch.tensor([0, 1]))
    assert program(torch.tensor([2, 0])).tolist() == [14, 10]
    assert program(torch.tensor([1, 2])).tolist() == [12, 14]
    for index in 3, 2**32:
        with pytest.raises(offramp.OfframpError, match=f"index {index} is out of range"):
            program(torch.tensor([0, index]))
    assert phone.calls.count("EnnExecuteModel") == 2


def test_a_device_runs_a_saved_program_without_torch_or_the_sdk(sdk, fakes, lower, tmp_path):
    lower(lambda x: x * 2 + 1, randn(2)).save(tmp_path / "model.offramp")
    script = """
import sys, numpy, offramp
print(offramp.load("model.offramp")(numpy.array([1, 2], "f")), "torch" in sys.modules)
"""
    changes = {compiler.ROOT_VARIABLE: "", binding.LIBRARY_VARIABLE: str(fakes["runtime"])}
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | changes, text=True)
    assert printed == "[3. 5.] False\n"


def test_the_sdk_gets_attentions_softmax_as_a_plain_one(sdk, compiled_ops, lower):
    attend = torch.nn.functional.scaled_dot_product_attention
    program = lower(lambda x: attend(x, x, x), torch.ones(1, 1, 3, 2))
    (softmax,) = (op for op in compiled_ops(program) if op["type"] == "SOFTMAX")
    assert softmax["parameters"] == {"axis": 3}
