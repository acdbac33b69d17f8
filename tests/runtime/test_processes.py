"""Programs across threads, forks, new processes and long lives."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fake_programs
import offramp
from cases import net
from fake_programs import executable, f32, one_step, step
from offramp import Program
from offramp._ir.dims import symbol
from offramp._ir.executable import Symbol

X = np.float32([1, 2, 3])
N = symbol("n")


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    yield from fake_programs.installed(monkeypatch)


def test_calls_that_use_state_run_one_at_a_time(engine):
    def count(old):
        time.sleep(0.0005)
        return [old + 1]

    old, new = f32(), f32()
    counter = executable([old], [new, new], [step(count, [old], [new])], state=[np.zeros((), "f4")])
    program = Program(counter)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: int(program()[0]), range(100))) == list(range(1, 101))
    assert len(engine.opened) == 1


def exit_code_in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def test_a_child_forked_during_a_call_opens_its_own_adapters(engine):
    parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

    def wait_in_parent(x):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return [x + 1]

    def in_child():
        assert program(X)[0].tolist() == [2, 3, 4]
        program._instance.session.close()
        assert (len(engine.opened), engine.closed) == (2, 1)

    program = Program(one_step(wait_in_parent, [f32(3)], [f32(3)]))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(program, X)
        inside.wait()
        code = exit_code_in_fork(in_child)
        forked.set()
    assert code == 0
    assert call.result()[0].tolist() == [2, 3, 4]


def test_a_forked_child_runs_pytorch_after_the_parent_used_its_thread_pool():
    model, x = net(lambda m, x: x.lgamma()).eval(), torch.rand(512, 512)
    program, threads = offramp.lower(model, (x,), backends=[]), torch.get_num_threads()
    assert [partition.backend for partition in program.plan.partitions] == ["torch"]
    torch.set_num_threads(2)
    try:
        expected = model(x).numpy()
        program(x)
        assert exit_code_in_fork(lambda: np.testing.assert_allclose(program(x), expected)) == 0
    finally:
        torch.set_num_threads(threads)


def test_a_new_process_runs_arrays_without_torch_or_the_writer(tmp_path):
    table, path = torch.nn.Embedding(5, 2).eval(), tmp_path / "table.offramp"
    offramp.lower(table, (torch.tensor([0, 1]),), backends=[]).save(path)
    script = (
        "import sys, numpy, offramp\n"
        "print(offramp.load(sys.argv[1])(numpy.array([4, 2])).tolist())\n"
        "print({'torch', 'flatbuffers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.splitlines() == [str(table.weight[[4, 2]].tolist()), "set()"]


def growth(function, rounds):
    """The bytes that stay allocated after `rounds` calls."""
    function(0)
    tracemalloc.start()
    try:
        for index in range(rounds):
            function(index)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_calls_leak_nothing_whatever_their_sizes():
    program = Program(one_step(lambda x: [x + 1], [f32(N)], [f32(N)], symbols=(Symbol("n"),)))
    assert growth(lambda index: program(torch.ones(index // 5)), 10_000) < 200_000


def test_loads_leak_no_memory_and_no_files(engine, tmp_path):
    path, x, old, y = tmp_path / "program.offramp", f32(3), f32(3), f32(3)
    Program(executable([x, old], [y, old], [step(lambda x: [x], [x], [y])], state=[X])).save(path)

    def load_and_call(_):
        offramp.load(path)(X)
        engine.opened.clear()

    gc.collect()
    files = len(os.listdir("/dev/fd"))
    # A table of the interpreter's may happen to grow once, but a leak shows each time.
    assert min(growth(load_and_call, 200) for _ in range(2)) < 50_000
    assert (len(os.listdir("/dev/fd")), engine.closed) == (files, 402)


def test_what_needs_torch_says_how_to_install_it(monkeypatch):
    program = offramp.load(Path(__file__).parents[1] / "golden/v2-xnnpack-strides.offramp")
    monkeypatch.setitem(sys.modules, "torch", None)
    x = np.ones((2, 3), np.float32)
    for use in (program.module, lambda: program(x, x)):
        with pytest.raises(offramp.OfframpError, match=r"pip install '\.\[torch\]'") as caught:
            use()
        assert not isinstance(caught.value, offramp.PluginError)
    assert not next(info for info in offramp.backends() if info.name == "torch").can_run
