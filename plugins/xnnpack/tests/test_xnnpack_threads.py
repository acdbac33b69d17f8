"""Overlapping calls and copies of a program are right, and share one copy of the packed weights."""

import copy
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners
from offramp._runtime.session import Session
from offramp_xnnpack.runtime.network import Network
from offramp_xnnpack.runtime.packing import WeightsCache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def packed(monkeypatch):
    """The size of each block of packed weights that is made."""
    sizes, reserve = [], WeightsCache._reserve
    monkeypatch.setattr(WeightsCache, "_reserve", lambda *a: sizes.append(a[2]) or reserve(*a))
    return sizes


def in_step(monkeypatch, calls):
    """Make the calls at once, with each entering XNNPACK only when all are about to."""
    barrier, run = threading.Barrier(len(calls), timeout=60), Network.run
    with monkeypatch.context() as patch, ThreadPoolExecutor(len(calls)) as pool:
        patch.setattr(Network, "run", lambda *a: (barrier.wait(), run(*a))[1])
        return [future.result() for future in [pool.submit(*call) for call in calls]]


def mlp():
    return nn.Sequential(nn.Linear(96, 256), nn.GELU(), nn.Linear(256, 96)).eval()


def batched():
    return net(lambda m, x: x @ m.weight, weight=randn(4, 96, 96)).eval()


def conv():
    return nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU()).eval()


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (mlp, (5, 96), {}),
        (mlp, (5, 96), {"quantize": "int4"}),
        (mlp, (5, 96), {"backends": [offramp.backend("xnnpack", fp16=True)]}),
        (batched, (5, 4, 7, 96), {}),
        (conv, (2, 128, 28, 28), {}),
    ],
)
def test_replicas_and_copies_pack_nothing_again(make, shape, options, packed, monkeypatch):
    model, inputs = make(), [randn(shape) for _ in range(3)]
    dynamic = None if make is conv else ({0: Dim("n")},)
    options = {"backends": ["xnnpack"], "dynamic_shapes": dynamic, "threads": 1} | options
    program = offramp.lower(model, (inputs[0],), **options)
    assert set(owners(program)) == {"xnnpack"}
    if dynamic:
        inputs = [x[: n + 2] for n, x in enumerate(inputs)]
    packed.clear()
    expected = [program(x) for x in inputs]
    assert_close(expected[0], model(inputs[0]), 0.2)
    assert sum(packed) > 20_000
    packed.clear()
    twin = copy.copy(program)
    results = in_step(monkeypatch, list(zip([program, program, twin], inputs, strict=True)))
    assert all(map(torch.equal, results, expected))
    del program
    gc.collect()
    assert torch.equal(copy.deepcopy(twin)(inputs[0]), expected[0])
    assert not packed


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_threads_that_meet_new_sizes_get_right_results(threads, tmp_path, monkeypatch):
    """Runtimes are built, evicted and profiled, and copies come and go, while others run."""
    monkeypatch.setattr("offramp._format.container.MAPPED_FROM", 0)
    monkeypatch.setattr("offramp_xnnpack.runtime.adapter.KEPT_NETWORKS", 3)
    model, x = mlp(), randn(140, 96)
    offramp.lower(model, (x,), backends=["xnnpack"], dynamic_shapes=({0: Dim("n")},)).save(
        tmp_path / "m"
    )
    program, expected = offramp.load(tmp_path / "m", threads=threads), model(x)
    assert set(owners(program)) == {"xnnpack"}

    def work(first):
        for rows in range(first, 135, 6):
            callee = copy.copy(program) if rows % 5 == 0 else program
            for start in range(3):
                part = slice(start, start + rows)
                assert_close(callee(x[part]), expected[part])
            if rows == 70:
                assert program.profile(x).operators

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(1, 7)))


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.layer(x), lambda x: m.layer(x * 2).relu(), (x,))


def loop(m, x):
    start = torch.tensor(0), x
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, m.layer(x).tanh()), start)[1]


def recurrence(m, x):
    return scan(lambda h, row: (m.layer(h + row).tanh(), h * 2), torch.zeros(96), x)[1]


def selection(m, x):
    return m.layer(x[x[:, 1] > 0]).lgamma()


def logarithm(m, x):
    return m.layer(x.abs().log())


@pytest.mark.parametrize(
    ("forward", "extreme", "fp16"),
    [
        *((forward, 1, False) for forward in (branch, loop, recurrence, selection)),
        (logarithm, 1e-40, False),  # It runs again in NumPy.
        (lambda m, x: m.layer(x), 1e9, True),  # It runs again in float32.
    ],
)
def test_control_flow_and_reruns_on_replicas_and_copies(forward, extreme, fp16, monkeypatch):
    model, x = net(forward, layer=nn.Linear(96, 96)).eval(), randn(9, 96)
    inputs = [x, -x, x.index_fill(1, torch.tensor(0), extreme)]
    backends = [offramp.backend("xnnpack", fp16=fp16)]
    program = offramp.lower(model, (x,), backends=backends, threads=2)
    assert "xnnpack" in owners(program)
    barrier, runner = threading.Barrier(3, timeout=60), Session.runner
    # Each replica is opened while the others are, so none is reused.
    monkeypatch.setattr(Session, "runner", lambda *a: (barrier.wait(), runner(*a))[1])
    fresh = copy.copy(program)

    def work(callee):
        return [callee(each) for each in inputs * 4]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, [fresh, fresh, copy.copy(fresh)]))
    assert_close(results, [[model(each) for each in inputs] * 4] * 3, 5e-3 if fp16 else 1e-4)


def test_weights_that_xnnpack_packs_again_take_no_more_room(monkeypatch):
    model, x = nn.ConvTranspose2d(16, 16, 3, 2).eval(), randn(9, 16, 4, 4)
    program = offramp.lower(model, (x,), backends=["xnnpack"], dynamic_shapes=({0: Dim("n")},))
    assert owners(program) == ["xnnpack"]
    program(x)
    addresses, reserve = [], WeightsCache._reserve
    monkeypatch.setattr(
        WeightsCache, "_reserve", lambda *a: addresses.append(reserve(*a)) or addresses[-1]
    )
    for rows in range(2, 9):
        assert_close(copy.copy(program)(x[:rows]), model(x[:rows]))
    assert len(set(addresses)) <= 1


def test_packed_weights_go_with_the_last_copy(monkeypatch):
    blocks, insert = [], WeightsCache._insert

    def record(cache, *arguments):
        blocks.append(weakref.ref(cache._reserved))
        return insert(cache, *arguments)

    x = randn(3, 96)
    program = offramp.lower(mlp(), (x,), backends=["xnnpack"])
    monkeypatch.setattr(WeightsCache, "_insert", record)
    twin = copy.copy(program)
    program(x), twin(x)
    del program
    assert [block() is None for block in blocks] == [False, False]
    del twin
    assert [block() is None for block in blocks] == [True, True]


BUSY = """
import copy, os, sys, threading, numpy, offramp
program = offramp.load(sys.argv[1], threads=2)
x = numpy.ones((200, 96), "float32")
expected, started = program(x), threading.Barrier(4)

def serve(callee):
    callee(x), started.wait()
    while True:
        callee(x)

for callee in program, program, copy.copy(program):
    threading.Thread(target=serve, args=(callee,), daemon=True).start()
started.wait()
if not (child := os.fork()):
    sys.exit(int((program(x) != expected).any() or (callee(x) != expected).any()))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit_while_threads_are_in_calls(tmp_path):
    offramp.lower(mlp(), (randn(200, 96),), backends=["xnnpack"]).save(tmp_path / "m")
    subprocess.run([sys.executable, "-c", BUSY, tmp_path / "m"], check=True, timeout=120)
