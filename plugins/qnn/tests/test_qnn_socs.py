"""The table of chips, against what Qualcomm's compiler writes into their binaries."""

import ctypes
import struct
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p

import pytest
import torch
from torch import nn

import offramp
from lowering_checks import owners
from offramp_qnn import cache, installation, machine, worker
from offramp_qnn.options import QnnOptions
from offramp_qnn.socs import SOCS
from quantization_checks import assert_quantizes


def metadata(binary):
    """The SoC, Hexagon version, VTCM in bytes and optimization level, by libQnnSystem."""

    def at(address, layout="P"):
        return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))[0]

    system = ctypes.CDLL(str(installation.library().with_name("libQnnSystem.so")))
    providers, handle, info = c_void_p(), c_void_p(), c_void_p()
    system.QnnSystemInterface_getProviders(byref(providers), byref(c_uint32()))
    create, _, read, free = (at(at(providers.value) + 32 + 8 * i) for i in range(4))
    ctypes.CFUNCTYPE(c_uint64, c_void_p)(create)(byref(handle))
    read = ctypes.CFUNCTYPE(c_uint64, c_void_p, c_char_p, c_uint64, c_void_p)(read)
    assert read(handle, binary, len(binary), byref(info)) == 0
    graph = at(at(info.value + 104) + 72)
    fields = info.value + 136, at(info.value + 128) + 4, graph + 16, graph + 20
    found = tuple(at(field, "I") for field in fields)
    ctypes.CFUNCTYPE(c_uint64, c_void_p)(free)(handle)
    return found


@pytest.mark.parametrize("name", SOCS)
def test_binaries_use_all_the_vtcm_and_level_3(name):
    binary = machine.call(worker.compile_graph, QnnOptions(name), worker._known_good())
    assert metadata(binary.data) == (*SOCS[name][:2], SOCS[name].vtcm_mb << 20, 3)


def test_the_cache_tells_compiler_settings_apart(monkeypatch):
    class Empty:
        options, payload, graph, ops = QnnOptions(), b"", lambda self: self, ()

    entry = cache.entry_for("cache", Empty())
    monkeypatch.setattr(cache, "GRAPH_OPTIONS", cache.GRAPH_OPTIONS[:1])
    assert cache.entry_for("cache", Empty()) != entry


@pytest.mark.parametrize("name", [name for name, soc in SOCS.items() if not soc.has_fp16])
def test_a_chip_without_fp16_runs_quantized_layers_and_refuses_floats(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)).eval()
    x, backend = torch.randn(1, 3, 4, 4), offramp.backend("qnn", soc=name)
    assert owners(assert_quantizes(model, x, scheme="int8", backend=backend)) == ["qnn"]
    machine.call(worker.compile_graph, QnnOptions("SM8650"), worker._known_good())
    plan = offramp.partition(model, (x,), backends=[backend])
    assert "qnn" not in owners(plan)
    assert f"{name} has no fp16" in plan.refusals[0].reason
