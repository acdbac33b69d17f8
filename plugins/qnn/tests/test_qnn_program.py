"""Compiling, saving, exporting and running, and what happens when something is missing."""

import dataclasses
import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import offramp
from lowering_checks import as_module, assert_close, owners, reloaded
from offramp._format import container
from offramp_qnn import installation, runtime, worker
from offramp_qnn.binding.htp import ContextBinary, Port
from offramp_qnn.machine import CHILD, device
from offramp_qnn.options import QnnOptions
from offramp_qnn.socs import SOCS

TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def example():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(2)).eval()
    x = torch.randn(1, 3, 8, 10)
    return torch.export.export(model, (x,)), x, model(x)


@pytest.fixture(scope="module")
def program(example):
    return offramp.lower(example[0], backends=["qnn"], simulate=True)


def with_step(program, path, change, **settings):
    """The program, saved with its one step changed, and loaded again."""
    program.save(path)
    executable = container.read(path).executables[0]
    (step,) = executable.main.steps
    main = dataclasses.replace(executable.main, steps=(dataclasses.replace(step, **change(step)),))
    container.write(container.Contents([dataclasses.replace(executable, main=main)]), path)
    return offramp.load(path, simulate=True, **settings)


def test_the_emulator_runs_only_when_asked(program, example):
    with pytest.raises(offramp.OfframpError, match="simulate=True to run on its emulator"):
        reloaded(program)(example[1])


@pytest.mark.parametrize("soc", [name for name, soc in SOCS.items() if soc.has_fp16])
def test_each_soc(soc, example):
    exported, x, expected = example
    program = offramp.lower(exported, backends=[offramp.backend("qnn", soc=soc)], simulate=True)
    assert owners(program) == ["qnn"]
    assert_close(program(x), expected, TOLERANCE)


def test_bad_options_are_named():
    with pytest.raises(offramp.OfframpError, match=r"unknown soc 'SM1'.*SM8650, SM8735"):
        offramp.backend("qnn", soc="SM1")
    with pytest.raises(offramp.OfframpError, match="timeout must be above 0"):
        offramp.backend("qnn", timeout=float("nan"))


def test_a_binary_for_another_soc_is_an_error(program, example, tmp_path, monkeypatch):
    edited = with_step(program, tmp_path / "a", lambda step: {"options": {"soc": "SM8550"}})
    with pytest.raises(offramp.OfframpError, match=r"compiled for SM8650, but .* for SM8550"):
        edited(example[1])
    monkeypatch.setattr(installation, "local_soc", lambda: "SM8750")
    with pytest.raises(offramp.OfframpError, match="for SM8650, but this machine is a SM8750"):
        reloaded(program, simulate=True)(example[1])


@pytest.mark.parametrize("damage", [lambda data: bytes(4096), lambda data: bytes(data)[:20000]])
def test_an_unreadable_binary_is_compiled_again(damage, program, example, tmp_path):
    def spoil(step):
        assert step.compiled.info["sdk_version"].startswith("v2.")
        return {"compiled": dataclasses.replace(step.compiled, data=damage(step.compiled.data))}

    assert_close(with_step(program, tmp_path / "a", spoil)(example[1]), example[2], TOLERANCE)


def test_a_cache_folder_keeps_what_is_compiled_at_load(program, example, tmp_path, monkeypatch):
    def compilations(program, expected, folder=tmp_path / "new" / "cache"):
        compiled.clear()
        options = {"qnn": {"cache": folder}}
        loaded = with_step(program, tmp_path / "a", lambda _: {"compiled": None}, options=options)
        assert_close(loaded(x), expected, TOLERANCE)
        return len(compiled)

    _, x, y = example
    compiled, compile = [], runtime.compile_delegate
    monkeypatch.setattr(runtime, "compile_delegate", lambda d: compiled.append(d) or compile(d))
    assert [compilations(program, y) for _ in range(2)] == [1, 0]
    (entry,) = (tmp_path / "new" / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [compilations(program, y) for _ in range(2)] == [1, 0]

    # The same graph with other weights has the same payload.
    torch.manual_seed(1)
    retrained = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AvgPool2d(2)).eval()
    other = offramp.lower(retrained, (x,), backends=["qnn"], verify=False)
    assert compilations(other, retrained(x)) == 1
    with pytest.warns(UserWarning, match="cannot write to QNN's cache folder"):
        assert compilations(program, y, folder=entry) == 1


@pytest.mark.parametrize("failure", ["crash", "call"])
def test_other_failures_to_load_are_raised(failure, program, example, tmp_path, monkeypatch):
    def rename_graph(step):
        data = bytes(step.compiled.data).replace(b"forward", b"forwarX")
        return {"compiled": dataclasses.replace(step.compiled, data=data)}

    def crash_on_load(function, *args, **kwargs):
        if function is worker.load:
            function, args = signal.raise_signal, (signal.SIGSEGV,)
        return call(function, *args, **kwargs)

    call, loaded = CHILD.call, with_step(program, tmp_path / "a", rename_graph)
    if failure == "crash":
        monkeypatch.setattr(CHILD, "call", crash_on_load)
    monkeypatch.setattr(runtime, "compile_delegate", lambda _: pytest.fail("compiled again"))
    reason = {"crash": "crashed with SIGSEGV", "call": "graphRetrieve failed"}[failure]
    with pytest.raises(offramp.OfframpError, match=reason):
        loaded(example[1])


def test_the_library_prints_nothing(example, capfd):
    CHILD.close()
    offramp.lower(example[0], backends=["qnn"], simulate=True)(example[1])
    CHILD.close()
    assert capfd.readouterr() == ("", "")


def test_a_program_outlives_the_child(program, example):
    _, x, expected = example
    program(x)
    with pytest.raises(offramp.OfframpError, match="crashed with SIGSEGV"):
        CHILD.call(signal.raise_signal, signal.SIGSEGV)
    assert_close(program(x), expected, TOLERANCE)


def test_a_run_that_hangs_ends_at_the_time_limit(program, example, tmp_path):
    hasty = with_step(program, tmp_path / "a", lambda step: {"options": {"timeout": 0.1}})
    pid = CHILD.call(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(offramp.OfframpError, match=r"did not finish within 0\.1 seconds"):
        hasty(example[1])
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert_close(program(example[1]), example[2], TOLERANCE)


def test_exported_files_are_enough_to_run(program, example, tmp_path):
    data, manifest = program.export_native(tmp_path / "my café")
    manifest = json.loads(manifest.read_text())
    assert (manifest["context_binary"], manifest["soc"]) == (data.name, "SM8650")
    ports = [[Port(**port) for port in manifest[side]] for side in ("inputs", "outputs")]
    binary = ContextBinary(data.read_bytes(), manifest["sdk_version"], *ports)
    CHILD.call(worker.load, device(QnnOptions()), -1, binary)
    (result,), _ = CHILD.call(worker.execute, -1, [example[1].numpy()])
    np.testing.assert_allclose(result, example[2].detach(), atol=TOLERANCE)


def test_a_saved_program_exports_without_the_sdk(program, tmp_path, monkeypatch):
    expected = [path.read_bytes() for path in program.export_native(tmp_path / "with")]
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    paths = reloaded(program).export_native(tmp_path / "without")
    assert [path.read_bytes() for path in paths] == expected


def test_without_the_sdk_there_is_a_plan_and_compiling_says_what_to_install(example, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    plan = offramp.partition(example[0], backends=[offramp.backend("qnn", timeout=599)])
    assert owners(plan) == ["qnn"]
    with pytest.raises(offramp.OfframpError, match=r"Install the extra offramp-qnn\[sdk\]"):
        plan.lower()


def test_qnn_sdk_root_is_used(example, tmp_path, monkeypatch, request):
    wheel = installation.library().parent
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(offramp.OfframpError, match=r"QNN_SDK_ROOT is .* which has no"):
        offramp.lower(example[0], backends=["qnn"])
    (tmp_path / "lib").mkdir()
    os.symlink(wheel, tmp_path / "lib" / "x86_64-linux-clang")
    # Under two names it is still one library, with one logger: leave later tests a fresh child.
    request.addfinalizer(CHILD.close)
    assert installation.library().is_relative_to(tmp_path)
    program = offramp.lower(example[0], backends=["qnn"], simulate=True)
    assert owners(program) == ["qnn"]
    assert_close(program(example[1]), example[2], TOLERANCE)


def test_one_model_over_two_vendors_and_pytorch():
    first, second = (nn.Linear(4, 4).requires_grad_(False) for _ in range(2))

    def model(fixed, rows):
        return torch.lgamma(first(fixed).exp() + 2) + second(rows)

    args = torch.randn(1, 4), torch.randn(3, 4)
    program = offramp.lower(
        as_module(model),
        args,
        dynamic_shapes=((None, {0: torch.export.Dim("rows")}),),
        backends=["qnn", "xnnpack"],
    )
    assert set(owners(program)) == {"qnn", "xnnpack", "torch"}
    assert any("dynamic" in r.reason for r in program.plan.refusals if r.backend == "qnn")
    args = args[0], torch.randn(5, 4)
    assert_close(reloaded(program, simulate=True)(*args), model(*args), TOLERANCE)


def test_the_plan_names_the_node_that_leaves_the_range_of_fp16():
    model = as_module(lambda x: x.square() / (x + 1))
    x = torch.full((2, 4), 1000.0)
    program = offramp.lower(model, (x,), backends=["qnn"], simulate=True)
    assert_close(program(x), model(x), TOLERANCE)
    assert re.search(r"square.*65504", " ".join(str(program.plan).split()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50", "minilm", "dinov2_small"])
def test_reference_models_are_one_partition(name):
    from benchmarks.reference_models import MODELS

    model, args = MODELS[name]()
    program = offramp.lower(model, args, backends=["qnn"], simulate=True)
    assert [owner for owner in owners(program) if owner != "host"] == ["qnn"]
    with torch.no_grad():
        assert_close(program(*args), model(*args), 0.03)
