"""Calls from several threads. Barriers prove that calls overlap, and counters that they do not."""

import copy
import dataclasses
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fake_programs
import offramp
from cases import net
from fake_programs import executable, f32, one_step, step
from forking import assert_in_child_forked_during
from offramp import Program
from offramp._format import oplist
from offramp._ir.executable import Step
from offramp.sdk import Op, Subgraph, Weights

X = np.float32([1, 2, 3])
WAIT = 60


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    monkeypatch.setattr("offramp._runtime.session.usable_cpus", lambda: 2)
    monkeypatch.setattr(fake_programs.Adapter, "concurrent", True)
    yield from fake_programs.installed(monkeypatch)


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def meeting(count, function=lambda x: [x + 1]):
    """A function that returns only once `count` calls are inside it."""
    barrier = threading.Barrier(count, timeout=WAIT)

    def meet(*arrays):
        barrier.wait()
        return function(*arrays)

    return meet


def program_of(function, **options):
    return Program(one_step(function, [f32(3)], [f32(3)]), **options)


class Crowd:
    """A function that records how many calls were ever inside it at once."""

    def __init__(self):
        self.inside, self.most = [], 0

    def __call__(self, x):
        self.inside.append(None)
        time.sleep(0.001)
        self.most = max(self.most, len(self.inside))
        self.inside.pop()
        return [x + 1]


def test_calls_overlap_on_replicas_that_are_all_closed(engine):
    program = program_of(meeting(3))
    results = together(*(lambda n=n, p=program: p(X * n)[0].tolist() for n in range(3)))
    assert results == [(X * n + 1).tolist() for n in range(3)]
    assert len({id(settings.shared) for settings in engine.opened}) == 3
    assert len({id(settings.common) for settings in engine.opened}) == 1
    del program
    gc.collect()
    assert engine.closed == 3


def test_threads_that_do_not_overlap_make_no_replica(engine):
    program = program_of(lambda x: [x + 1])
    for _ in range(200):
        together(lambda: program(X))
    assert len(engine.opened) == 1


@pytest.mark.parametrize(("cpus", "threads", "limit"), [(2, 1, 4), (12, 2, 6)])
def test_replicas_are_bounded(engine, monkeypatch, cpus, threads, limit):
    monkeypatch.setattr("offramp._runtime.session.usable_cpus", lambda: cpus)
    inside, release = threading.Semaphore(0), threading.Event()
    program = program_of(lambda x: [inside.release(), release.wait(), x + 1][2:], threads=threads)
    with ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(program, X) for _ in range(30)]
        entered = [inside.acquire(timeout=WAIT) for _ in range(limit)]
        release.set()
    assert all(entered)
    assert [call.result()[0].tolist() for call in calls] == [[2, 3, 4]] * 30
    assert len(engine.opened) == limit


@pytest.mark.parametrize("error", [KeyboardInterrupt, offramp.EngineError])
def test_a_failed_call_frees_its_replica(engine, error):
    def fail(x):
        raise error

    def call():
        with pytest.raises(error):
            program(X)

    program = program_of(meeting(2, fail))
    for _ in range(5):
        together(call, call)
    assert len(engine.opened) == 2


def test_calls_within_calls_do_not_deadlock():
    def nested(x):
        return program(x - 1) if x[0] else [x]

    outer = meeting(4, nested)
    program = program_of(lambda x: outer(x) if x[0] == 6 else nested(x))
    assert [r[0].tolist() for r in together(*[lambda: program(X + 5)] * 4)] == [[0, 1, 2]] * 4


def test_an_adapter_that_did_not_opt_in_sees_one_call_at_a_time(engine, monkeypatch):
    monkeypatch.setattr(fake_programs.Adapter, "concurrent", False)
    program = program_of(crowd := Crowd())
    together(*[lambda: [program(X) for _ in range(5)]] * 4)
    assert (crowd.most, len(engine.opened)) == (1, 1)


def test_such_an_adapter_holds_up_only_its_own_steps(engine, monkeypatch):
    from offramp._backends.host.runtime import HostRuntime

    monkeypatch.setattr(fake_programs.Adapter, "concurrent", False)
    monkeypatch.setattr(HostRuntime, "run", meeting(3, lambda _, inputs, sizes: [inputs[0] * 2]))
    x, a, b, y, crowd, weights = f32(3), f32(3), f32(3), f32(3), Crowd(), Weights()
    payload = oplist.encode(Subgraph((a,), (b,), (Op("reshape", (a,), (b,)),)), weights)
    host = Step("host", "offramp", {}, (a,), (b,), payload, 1, 1)
    steps = [step(crowd, [x], [a]), host, step(crowd, [b], [y])]
    program = Program(executable([x], [y], steps, weights=weights))
    for _ in range(3):
        assert [r[0].tolist() for r in together(*[lambda: program(X)] * 3)] == [[5, 7, 9]] * 3
    assert (crowd.most, len(engine.opened)) == (1, 2)


def counter(function):
    old, new = f32(3), f32(3)
    return executable([old], [new, new], [step(function, [old], [new])], state=[X * 0])


def test_calls_that_use_state_take_turns(engine):
    program = Program(counter(crowd := Crowd()))
    together(*[lambda: [program() for _ in range(5)]] * 4)
    assert (program()[0].tolist(), crowd.most, len(engine.opened)) == ([21] * 3, 1, 1)


def test_copies_and_methods_without_state_overlap_a_call_with_state():
    meet = meeting(3)
    stateful = counter(meet)
    pure = one_step(meet, [f32(3)], [f32(3)], weights=stateful.weights)
    program = Program(stateful, dataclasses.replace(pure, method="pure"))
    twin, first = copy.copy(program), program._instance.session.first
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(program), pool.submit(twin)]
        while not first.calls:
            time.sleep(0.001)
        assert program.methods["pure"](X)[0].tolist() == [2, 3, 4]
    assert [call.result()[0].tolist() for call in calls] == [[1, 1, 1]] * 2


def test_calls_that_mutate_their_inputs_overlap():
    x, new = f32(3), f32(3)
    program = Program(executable([x], [new], [step(meeting(2), [x], [new])], mutated=(0,)))
    a, b = X.copy(), -X
    together(lambda: program(a), lambda: program(b))
    assert (a.tolist(), b.tolist()) == ([2, 3, 4], [0, -1, -2])


def test_what_copies_share_lives_as_long_as_the_last(engine):
    program = program_of(lambda x: [x + 1])
    twin = copy.deepcopy(copy.copy(program))
    program(X)
    engine.opened[0].common["packed"] = packed = np.zeros(1)
    packed = weakref.ref(packed)
    del program, engine.opened[:]
    gc.collect()
    twin(X)
    assert engine.opened.pop().common["packed"] is packed()
    del twin
    gc.collect()
    assert (packed(), engine.closed) == (None, 2)


def test_closing_leaves_a_replica_that_is_in_a_call(engine):
    inside, release = threading.Barrier(3, timeout=WAIT), [threading.Event(), threading.Event()]
    program = program_of(lambda x: [inside.wait(), release[int(x[0])].wait(), x][2:])
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(program, X * n) for n in range(2)]
        inside.wait()
        release[0].set()
        calls[0].result()
        program._instance.session.close()
        closed = engine.closed
        release[1].set()
    assert (closed, calls[1].result()[0].tolist()) == (0, [1, 2, 3])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_copies_in_a_forked_child_share_with_each_other_only(engine):
    program = program_of(lambda x: [x + 1])
    twin = copy.copy(program)
    program(X)
    if not (child := os.fork()):
        try:
            program(X), twin(X)
            parents, first, second = (settings.common for settings in engine.opened)
            os._exit(not (first is second is not parents))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


BARRIER = threading.Barrier(2, timeout=WAIT)


@torch.library.custom_op("concurrency_test::meet", mutates_args=())
def meet_in_torch(x: torch.Tensor) -> torch.Tensor:
    if threading.current_thread() is not threading.main_thread():
        BARRIER.wait()
    return x + 1


meet_in_torch.register_fake(torch.empty_like)


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_torch_and_host_partitions_overlap(compiled):
    table = torch.arange(12.0).reshape(4, 3)
    model = net(lambda m, ids: meet_in_torch(m.table[ids]), table=table).eval()
    ids = torch.tensor([[0, 3], [2, 1]])
    if compiled:
        program = torch.compile(model, backend="offramp", fullgraph=True)
    else:
        program = offramp.lower(model, (ids[0].clone(),), backends=[])
        assert [partition.backend for partition in program.plan.partitions] == ["host", "torch"]
    program(ids[0].clone())
    call = torch.no_grad()(program.__call__)
    results = together(lambda: call(ids[0].clone()), lambda: call(ids[1].clone()))
    assert torch.equal(torch.stack(results), table[ids] + 1)


def test_a_child_that_is_forked_during_another_threads_compiled_call():
    layer, x = torch.nn.Linear(3, 3).eval().requires_grad_(False), torch.ones(2, 3)
    compiled = torch.compile(lambda x: layer(x), backend="offramp", options={"backends": []})
    expected = compiled(x)
    assert_in_child_forked_during(
        lambda: compiled(x).equal(expected),
        "offramp._integrations.dynamo.frozen.Snapshot.is_current",
    )
