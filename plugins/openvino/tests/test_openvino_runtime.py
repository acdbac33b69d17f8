"""Processes, threads, state, run options, IR files and edited payloads."""

import dataclasses
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import offramp
from lowering_checks import as_module, assert_close, owners, reloaded
from offramp.sdk import Serializer
from offramp_openvino import binding


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    shapes = ({0: Dim("batch")},)
    program = offramp.lower(model, (x,), backends=["openvino"], dynamic_shapes=shapes, threads=1)
    assert owners(program) == ["openvino"]
    return program, model.requires_grad_(False), x


def python(script, *args, path=""):
    paths = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, "-c", script, *args], os.environ | {"PYTHONPATH": paths}
    subprocess.run(command, env=environment, check=True, timeout=120)


# A stand-in for the telemetry package, which hides the real one and sends nothing.
RECORDER = """
from unittest.mock import MagicMock
Telemetry = MagicMock()
"""
QUIET = """
import sys, numpy as np, offramp
offramp.backend("openvino")
assert "openvino" not in sys.modules
program, x = offramp.load(sys.argv[1]), np.ones((1, 3, 8, 8), "float32")
program(x), program.profile(x), program.export_native(sys.argv[2])
assert not [name for name in sys.modules if "telemetry" in name or ".ovc" in name]
assert "torch" not in sys.modules

import openvino
assert callable(openvino.convert_model) and "openvino_telemetry" in sys.modules
"""


def test_no_telemetry_loads_until_the_user_asks_for_the_converter(small, tmp_path):
    (package := tmp_path / "openvino_telemetry").mkdir()
    (package / "__init__.py").write_text(RECORDER)
    (package / "backend.py").write_text("backend_ga4 = None")
    small[0].save(tmp_path / "m.offramp")
    python(QUIET, tmp_path / "m.offramp", tmp_path, path=tmp_path)


FORKS = """
import gc, os, signal, sys, numpy as np, offramp
x, before = np.ones((1, 3, 8, 8), "float32"), os.sched_getaffinity(0)
program, freed = (offramp.load(sys.argv[1], threads=2) for _ in range(2))
y = program(x)
freed(x)
del freed
gc.collect()
assert all(os.sched_getaffinity(int(task)) == before for task in os.listdir("/proc/self/task"))
if not (child := os.fork()):
    signal.alarm(100)
    sys.exit(not np.array_equal(program(x), y))
assert os.waitpid(child, 0)[1] == 0 and np.array_equal(program(x), y)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_is_pinned_and_a_forked_child_runs_and_exits(small, tmp_path):
    small[0].save(tmp_path / "m.offramp")
    python(FORKS, tmp_path / "m.offramp")


def test_the_default_backend_stays_xnnpack():
    model = as_module(lambda x, index: (x * 2).gather(1, index))
    args = torch.randn(2, 4), torch.zeros(2, 4, dtype=torch.long)
    assert owners(offramp.partition(model, args, backends=["openvino"])) == ["openvino"]
    assert "openvino" not in owners(offramp.partition(model, args))


def test_calls_from_several_threads(small):
    program, model, _ = small
    batches, barrier = [torch.randn(n * 50, 3, 8, 8) for n in (1, 2, 3)], threading.Barrier(3)
    batches[0][0, 0, 0, 0] = torch.nan
    program = reloaded(program, threads=1)

    def serve(x):
        barrier.wait()
        for result in [program(x) for _ in range(10)]:
            assert_close(result, model(x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, batches))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 4096, 64))

    def forward(self, key, position):
        scores = (key @ self.keys[:, :4].mT).relu()
        self.keys.index_copy_(1, position, key * 2)
        return scores


def test_a_cache_is_written_in_place():
    torch.manual_seed(0)
    model, keys = Cache().eval(), torch.randn(4, 2, 1, 64)
    program = offramp.lower(Cache().eval(), (keys[0], torch.tensor([0])), backends=["openvino"])
    assert owners(program) == ["openvino"]
    keys[2, 0, 0, 0] = torch.nan
    for n, key in enumerate(keys):
        assert_close(program(key, torch.tensor([n])), model(key, torch.tensor([n])))
    with pytest.raises(offramp.InputError, match="out of range"):
        program(keys[0], torch.tensor([4096]))
    program.set_state({"keys": model.keys})
    program(keys[3], torch.tensor([3]))
    tracemalloc.start()
    program(keys[3], torch.tensor([3]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.keys.nbytes / 10
    assert_close(program.get_state()["keys"], model.keys)
    assert not any(
        "Scatter" in op.type for op in program.profile(keys[0], torch.tensor([0])).operators
    )


def test_a_failed_call_leaves_the_state_unchanged():
    torch.manual_seed(0)
    model, keys = Cache().eval(), torch.randn(3, 2, 1, 64)
    program = offramp.lower(Cache().eval(), (keys[0], torch.tensor([0])), backends=["openvino"])
    assert owners(program) == ["openvino"]
    for n, key in enumerate(keys):
        assert_close(program(key, torch.tensor([n])), model(key, torch.tensor([n])))
        with pytest.raises(offramp.InputError, match="out of range"):
            program(key, torch.tensor([4096]))
    assert_close(program.get_state()["keys"], model.keys)


def test_run_options(small, tmp_path):
    program, model, x = small
    for _ in range(2):
        assert_close(reloaded(program, options={"openvino": {"cache": tmp_path}})(x), model(x))
    assert len(list(tmp_path.glob("*.blob"))) == 1
    with pytest.raises(offramp.EngineError, match="'cache' must name a folder"):
        reloaded(program, options={"openvino": {"cache": __file__}})(x)
    with pytest.raises(offramp.OfframpError, match="no device GPU"):
        reloaded(program, options={"openvino": {"device": "GPU.9"}})(x)
    with pytest.raises(offramp.OfframpError, match="must be CPU, GPU, NPU"):
        reloaded(program, options={"openvino": {"device": "TPU"}})


def test_the_profile_names_the_nodes(small):
    program, _, x = small
    found = {op.type.split()[0]: op for op in program.profile(x).operators}
    assert found["Convolution"].node.name in ("conv2d", "relu")
    assert found["FullyConnected"].node.name == "linear"


def test_openvino_runs_the_exported_ir(small, tmp_path):
    program, model, x = small
    xml, _ = program.export_native(tmp_path)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    result = binding.core().compile_model(xml, "CPU", settings)({"input0": x[:1].numpy()})
    assert_close(torch.from_numpy(result["output0"]), model(x[:1]))


@pytest.mark.parametrize(
    ("type", "change"),
    [
        ("Relu", lambda op: {"type": "Loop"}),
        ("Relu", lambda op: {"type": "Convert", "attributes": {"destination_type": "f64"}}),
        ("Relu", lambda op: {"type": "Int4"}),
        ("Relu", lambda op: {"inputs": ()}),
        ("Relu", lambda op: {"type": "Indices", "attributes": {"size": 4, "wraps": False}}),
        ("Convolution", lambda op: {"attributes": {**op.attributes, "strides": (0, 0)}}),
        ("Convolution", lambda op: {"attributes": {**op.attributes, "pads_end": (9, 9)}}),
        ("MaxPool", lambda op: {"attributes": {**op.attributes, "kernel": "wide"}}),
        ("MatMul", lambda op: {"inputs": op.inputs[:1]}),
    ],
)
def test_an_edited_payload_is_a_format_error(type, change, small, monkeypatch):
    def serialize(self, graph, weights, serialize=Serializer.serialize):
        ops = (dataclasses.replace(op, **change(op)) if op.type == type else op for op in graph.ops)
        return serialize(self, dataclasses.replace(graph, ops=tuple(ops)), weights)

    monkeypatch.setattr(Serializer, "serialize", serialize)
    _, model, x = small
    program = offramp.lower(model, (x,), backends=["openvino"])
    with pytest.raises(offramp.FormatError, match="payload is invalid"):
        program(np.asarray(x))
