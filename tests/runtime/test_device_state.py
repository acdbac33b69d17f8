"""State that an adapter keeps in its own buffers."""

import copy
import dataclasses
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import board_backend
import fake_programs
from board_backend import step
from fake_programs import executable, f32
from offramp import Program
from offramp._ir.executable import Block, Control
from offramp.sdk import EngineError, InputError, OfframpError, Value

SIZE = 100
ONE, BAD = np.ones((), "f4"), -np.ones((), "f4")
either_way = pytest.mark.parametrize("in_place", [False, True])


@pytest.fixture(autouse=True)
def board(monkeypatch):
    yield from board_backend.installed(monkeypatch)


def method(name, inputs, outputs, steps=(), states=1):
    state = [np.zeros(SIZE, "f4")] * states
    return dataclasses.replace(executable(inputs, outputs, steps, state=state), method=name)


def positive(x):
    if x < 0:
        raise InputError("negative")
    return x


def adding(name="forward", on=step, check=positive):
    """Adds x to the state in one partition, and returns its first element from another."""
    x, old, new, y = f32(), f32(SIZE), f32(SIZE), f32()
    steps = [on(lambda x, s: [s + check(x)], [x, old], [new]), on(first, [new], [y])]
    return method(name, [x, old], [y, new], steps)


def first(state):
    return [state[0].copy()]


def peeking(on=step):
    old, y = f32(SIZE), f32()
    return method("peek", [old], [y, old], [on(first, [old], [y])])


def level(program):
    (only,) = set(program.get_state()["buffer0"].tolist())
    return only


@either_way
def test_state_never_crosses_between_calls_or_methods(board, in_place):
    board.in_place = in_place
    program = Program(adding(), adding("again"), peeking())
    assert program(ONE) == (1,)
    assert board.transfers() == (SIZE + 1, 1)
    assert [program(ONE), program.methods["again"](ONE), program.methods["peek"]()] == [
        (2,),
        (3,),
        (3,),
    ]
    assert board.transfers() == (2, 3)
    assert len(board.buffers) == (1 if in_place else 2)
    del program
    gc.collect()
    assert board.buffers == []


@either_way
def test_read_set_reset_copy_and_profile(board, in_place):
    board.in_place = in_place
    program = Program(adding())
    program(ONE)
    program.get_state()["buffer0"][:] = 50
    twin = copy.copy(program)
    assert [twin(ONE), twin(ONE), program(ONE)] == [(2,), (3,), (2,)]
    program.profile(ONE)
    assert program(ONE) == (3,)
    program.set_state({"buffer0": np.full(SIZE, 7, "f4")})
    assert program(ONE) == (8,)
    program.reset()
    assert (level(program), program(ONE), level(program), level(twin)) == (0, (1,), 1, 3)


@either_way
def test_another_backend_gets_the_state_in_its_own_methods(board, in_place):
    board.in_place = in_place
    other = fake_programs.step
    program = Program(adding(), adding("other", other), peeking(other))
    calls = [program, program.methods["other"], program, program]
    assert [call(ONE) for call in calls] == [(1,), (2,), (3,), (4,)]
    board.transfers()
    assert [program.methods["peek"](), program.methods["peek"](), program(ONE)] == [
        (4,),
        (4,),
        (5,),
    ]
    assert board.transfers() == (1, SIZE + 1)


@pytest.mark.parametrize("reader", ["another backend", "other options", "control flow"])
def test_state_that_something_else_reads_is_not_offered(board, reader):
    x, old, new, y = f32(), f32(SIZE), f32(SIZE), f32()
    if reader == "control flow":
        inner, result = f32(SIZE), f32()
        body = Block((inner,), (result,), (step(first, [inner], [result]),))
        reads = Control("cond", (Value.of(np.array(True)), new), (y,), (body, body))
    elif reader == "other options":
        reads = dataclasses.replace(step(first, [new], [y]), options={"level": 2})
    else:
        reads = fake_programs.step(first, [new], [y])
    adds = step(lambda x, s: [s + x], [x, old], [new])
    program = Program(method("forward", [x, old], [y, new], [adds, reads]))
    assert [program(ONE), program(ONE)] == [(1,), (2,)]
    assert board.buffers == []


def test_an_adapter_may_decline(board):
    board.declines = ("buffer0",)
    program = Program(adding())
    assert [program(ONE), program(ONE), board.buffers] == [(1,), (2,), []]


@either_way
def test_old_contents_that_are_needed_later_are_not_overwritten(board, in_place):
    board.in_place = in_place
    old, new, y = f32(SIZE), f32(SIZE), f32()
    adds = step(lambda s: [s + 1], [old], [new])
    program = Program(
        method("late", [old], [y, new], [adds, step(first, [old], [y])]),
        method("both", [old], [old, new, new], [adds]),
    )
    assert [program.methods["late"]() for _ in range(3)] == [(0,), (1,), (2,)]
    results = [program.methods["both"]() for _ in range(2)]
    assert [(before[0], after[0]) for before, after in results] == [(3, 4), (4, 5)]


def test_results_never_share_memory_with_state_on_the_device():
    old, view = f32(SIZE), f32(SIZE)
    program = Program(
        adding(),
        method("whole", [old], [old, old]),
        method("view", [old], [view, old], [fake_programs.step(lambda s: [s[:]], [old], [view])]),
    )
    program(ONE)
    for name in ("whole", "view", "whole", "view"):
        (result,) = program.methods[name]()
        assert result[0] == 1
        result[:] = 50
    assert (level(program), program(ONE)) == (1, (2,))


@either_way
def test_state_set_from_a_constant_an_argument_or_other_state(board, in_place):
    board.in_place = in_place
    x, a, b, new = (f32(SIZE) for _ in range(4))
    adds = step(lambda s: [s + 1], [a], [new])
    program = Program(
        method("add", [a, b], [new, b], [adds], states=2),
        method("shift", [a, b], [new, a], [adds], states=2),
        method("both", [a, b], [new, new], [adds], states=2),
        method("swap", [a, b], [b, a], states=2),
        method("take", [x, a], [x]),
        method("clear", [a], [Value.of(np.zeros(SIZE, "f4"))]),
    )
    script = [
        ("add", 1, 0), ("shift", 2, 1), ("add", 3, 1), ("swap", 1, 3), ("both", 2, 2),
        ("add", 3, 2), ("take", 9, 2), ("add", 10, 2), ("clear", 0, 2), ("shift", 1, 0),
    ]  # fmt: skip
    for name, *expected in script:
        program.methods[name](*[np.full(SIZE, 9, "f4")] * (name == "take"))
        assert [array[0] for array in program.get_state().values()] == expected, name


@pytest.mark.parametrize("failure", [InputError, KeyboardInterrupt])
def test_a_failed_call_leaves_the_state_whole(failure):
    def check(x):
        if x < 0:
            raise failure("negative")
        return x

    program = Program(adding(check=check))
    for count in (1, 2, 3):
        with pytest.raises(failure):
            program(BAD)
        assert program(ONE) == (count,)


@pytest.mark.parametrize("fails", ["before", "during", "after"])
def test_a_failure_after_an_update_in_place_is_an_error_until_reset(board, fails):
    board.in_place = True
    x, old, new, y = f32(), f32(SIZE), f32(SIZE), f32()
    checks = step(lambda x: [x if fails == "during" else positive(x)], [x], [y])
    adds = step(lambda x, s: [s + (positive(x) if fails == "during" else x)], [x, old], [new])
    steps = [checks, adds] if fails == "before" else [adds, checks]
    program = Program(method("forward", [x, old], [y, new], steps), peeking())
    program(ONE)
    with pytest.raises(InputError):
        program(BAD)
    if fails == "before":
        assert level(program) == 1
        return
    uses = [lambda: program(ONE), program.methods["peek"], program.get_state, program.__copy__]
    for use in uses:
        with pytest.raises(EngineError, match=r"'buffer0' .* is lost: a call failed.* reset\(\)"):
            use()
    program.reset()
    program(ONE)
    assert level(program) == 1


@pytest.mark.parametrize("has_extremes", [True, False])
def test_state_on_the_device_is_checked_against_the_engines_range(board, has_extremes):
    board.limit, board.has_extremes = 10.0, has_extremes
    x, old, new = f32(), f32(SIZE), f32(SIZE)
    program = Program(
        method("forward", [x, old], [new], [step(lambda x, s: [s + x], [x, old], [new])])
    )
    program(ONE * 6)
    assert board.transfers()[1] == (0 if has_extremes else 2 * SIZE)
    with pytest.raises(EngineError, match="overflowed"):
        program(ONE * 6)
    assert level(program) == 6


def succeeds_in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@either_way
def test_a_forked_child_keeps_the_state_in_buffers_of_its_own(board, in_place):
    def in_child():
        for buffer in board.buffers:
            del buffer.memory
        assert [program(ONE), program(ONE)] == [(2,), (3,)]

    board.in_place = in_place
    program = Program(adding())
    program(ONE)
    assert succeeds_in_fork(in_child)
    assert program(ONE) == (2,)


def test_a_child_forked_during_a_call_is_told_that_the_state_is_lost():
    inside, forked = threading.Event(), threading.Event()

    def wait_at_two(x):
        if x == 2:
            inside.set()
            forked.wait()
        return x

    def in_child():
        with pytest.raises(EngineError, match=r"is lost: .* forked"):
            program(ONE)
        program.reset()
        assert program(ONE) == (1,)

    program = Program(adding(check=wait_at_two))
    program(ONE)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(program, np.array(2, "f4"))
        inside.wait()
        succeeded = succeeds_in_fork(in_child)
        forked.set()
    assert succeeded
    assert call.result() == (3,)


def test_a_plugins_mistakes_are_named(monkeypatch):
    program = Program(adding())
    program(ONE)
    monkeypatch.setattr(board_backend.Buffer, "read", lambda self: self.memory[:3])
    with pytest.raises(OfframpError, match=r"read a float32\[3\] in place of a float32\[100\]"):
        program.get_state()
    monkeypatch.setattr(board_backend.Adapter, "allocate_state", lambda *_: np.zeros(SIZE))
    with pytest.raises(OfframpError, match="must return a DeviceBuffer or None"):
        Program(adding())(ONE)


def test_read_may_return_the_buffers_own_memory(monkeypatch):
    monkeypatch.setattr(board_backend.Buffer, "read", lambda self: self.memory)
    old, new = f32(SIZE), f32(SIZE)
    doubling = method("double", [old], [new, new], [step(lambda s: [s * 2], [old], [new])])
    program = Program(adding(), doubling)
    program(ONE)
    (result,) = program.methods["double"]()
    assert [program(ONE), program(ONE)] == [(3,), (4,)]
    assert (result == 2).all()


def test_run_into_may_return_its_outputs_but_not_new_arrays(monkeypatch):
    run_into = board_backend.Adapter.run_into
    for returned in (lambda outputs: outputs, lambda outputs: 0):

        def writes(self, inputs, outputs, sizes, returned=returned):
            run_into(self, inputs, outputs, sizes)
            return returned(outputs)

        monkeypatch.setattr(board_backend.Adapter, "run_into", writes)
        assert Program(adding())(ONE) == (1,)
    monkeypatch.setattr(board_backend.Adapter, "run_into", lambda *_: [np.ones(SIZE, "f4")])
    with pytest.raises(OfframpError, match="must write its results into `outputs`"):
        Program(adding())(ONE)
