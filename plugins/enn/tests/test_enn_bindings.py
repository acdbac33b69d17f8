"""The two ctypes bindings, against C libraries that follow Samsung's interfaces."""

import json
import os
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
from offramp_enn import binding, compiler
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
    with pytest.raises(EngineError, match=rf"{OPENING[step]} returned status 16 \(busy\)"):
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


def test_a_device_needs_a_compiled_partition(phone, lower):
    with pytest.raises(offramp.OfframpError, match="not compiled yet"):
        lower(torch.relu, randn(3))(randn(3))


def test_a_bad_index_never_reaches_the_device(sdk, phone, lower):
    table = torch.tensor([5.0, 6, 7])
    program = lower(lambda i: table.index_select(0, i) * 2, torch.tensor([0, 1]))
    assert program(torch.tensor([2, 0])).tolist() == [14, 10]
    with pytest.raises(offramp.OfframpError, match="index 3 is out of range"):
        program(torch.tensor([0, 3]))
    assert phone.calls.count("EnnExecuteModel") == 1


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
