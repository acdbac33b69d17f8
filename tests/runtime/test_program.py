"""A program's steps, control flow, state and plugins."""

import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import fake_programs
from fake_programs import executable, f32, one_step, step
from offramp import OfframpError, Program
from offramp._ir.dims import symbol
from offramp._ir.executable import Block, Control, Symbol
from offramp.sdk import Availability, EngineError, FormatError, Value

N = symbol("n")
X = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    yield from fake_programs.installed(monkeypatch)


def block(function, inputs, outputs):
    return Block(tuple(inputs), tuple(outputs), (step(function, inputs, outputs),))


def unary(function, **settings):
    return Program(one_step(function, [f32(3)], [f32(3)]), **settings)


def chain(*functions):
    values = [f32(3) for _ in range(len(functions) + 1)]
    steps = [step(f, [values[i]], [values[i + 1]]) for i, f in enumerate(functions)]
    return executable(values[:1], values[-1:], steps)


def test_a_value_is_freed_after_its_last_use():
    seen = []

    def increment(x):
        assert all(earlier() is None for earlier in seen[:-1])
        seen.append(weakref.ref(result := x + 1))
        return [result]

    assert Program(chain(*[increment] * 4))(X)[0].tolist() == [5, 6, 7]


def test_a_strided_result_is_made_dense_for_the_next_step():
    assert Program(chain(lambda x: [x[::-1]], lambda x: [x + 1]))(X)[0].tolist() == [4, 3, 2]


def test_cond_runs_one_branch():
    predicate, x, y = Value("bool", ()), f32(3), f32(3)
    bodies = [
        block(f, [f32(3), f32(3)], [f32(3)]) for f in (lambda a, b: [a + b], lambda a, b: [a * b])
    ]
    cond = Control("cond", (predicate, x, Value.of(X)), (y,), tuple(bodies))
    program = Program(executable([predicate, x], [y], [cond]))
    assert program(np.True_, X)[0].tolist() == [2, 4, 6]
    assert program(np.False_, X)[0].tolist() == [1, 4, 9]


def test_while_loop_runs_any_number_of_iterations():
    x, limit, y = f32(3), f32(), f32(3)
    condition = block(lambda x, limit: [x.sum() < limit], [f32(3), f32()], [Value("bool", ())])
    body = block(lambda x, limit: [x * 2], [f32(3), f32()], [f32(3)])
    loop = Control("while_loop", (x, limit), (y,), (condition, body))
    program = Program(executable([x, limit], [y], [loop]))
    assert program(X, np.float32(20))[0].tolist() == [4, 8, 12]
    (untouched,) = program(X, np.float32(0))
    assert untouched.tolist() == X.tolist()
    assert not np.shares_memory(untouched, X)


@pytest.mark.parametrize("rows", [0, 2])
def test_map_stacks_its_rows(rows):
    xs, other, ys = f32(N), f32(3), f32(N, 3)
    body = block(lambda x, other: [x * other], [f32(), f32(3)], [f32(3)])
    mapping = Control("map", (xs, other), (ys,), (body,), 1)
    program = Program(executable([xs, other], [ys], [mapping], symbols=(Symbol("n"),)))
    np.testing.assert_array_equal(program(X[:rows], X)[0], np.outer(X[:rows], X), strict=True)


def test_map_carries_values_from_row_to_row():
    xs, total, before = f32(3), f32(), f32(3)
    body = block(lambda total, x: [total + x, total], [f32(), f32()], [f32(), f32()])
    scan = Control("map", (Value.of(np.array(10, "f4")), xs), (total, before), (body,), 1, 1)
    results = Program(executable([xs], [total, before], [scan]))(X)
    assert [result.tolist() for result in results] == [16, [10, 11, 13]]


def test_a_body_never_gets_an_array_of_another_size_than_it_declares():
    x, y, body = f32(N), f32(N), block(None, [f32(2 * N)], [f32(N)])
    cond = Control("cond", (Value.of(np.array(True)), x), (y,), (body, body))
    with pytest.raises(FormatError, match=r"float32\[3\] in place of a float32\[6\]"):
        Program(executable([x], [y], [cond], symbols=(Symbol("n"),)))(X)


def test_a_size_may_depend_on_data():
    program = Program(one_step(lambda x: [x[x > 1]], [f32(3)], [f32(symbol("u0"))]))
    assert [program(x)[0].tolist() for x in (X, X - 1)] == [[2, 3], [2]]


def running_total():
    """total += x; return checked(total)"""

    def checked(total):
        if total[0] < 0:
            raise EngineError("negative")
        return [total]

    x, old, new, result = f32(3), f32(3), f32(3), f32(3)
    steps = [step(lambda x, old: [x + old], [x, old], [new]), step(checked, [new], [result])]
    return Program(executable([x, old], [result, new], steps, state=[X * 10]))


def test_state_persists_resets_and_is_not_the_callers():
    program = running_total()
    for _ in range(2):
        program(X)[0].fill(0)
        assert program(X)[0].tolist() == [12, 24, 36]
        program.reset()


def test_state_does_not_keep_the_callers_input():
    x, old = f32(3), f32(3)
    delay, given = Program(executable([x, old], [old, x], state=[X * 0])), X.copy()
    delay(given)[0].fill(7)
    given.fill(7)
    assert delay(given)[0].tolist() == X.tolist()
    delay.reset()
    assert delay(given)[0].tolist() == [0, 0, 0]


def test_a_failed_call_leaves_the_state_alone():
    program = running_total()
    with pytest.raises(EngineError, match="negative"):
        program(X * -100)
    assert program(X)[0].tolist() == [11, 22, 33]


def test_a_copy_has_its_own_state():
    module = running_total().module()
    assert isinstance(module, torch.nn.Module)
    module(x=torch.tensor(X))
    twin = copy.deepcopy(module)
    assert module(X)[0].tolist() == twin(X)[0].tolist() == [12, 24, 36]
    with pytest.raises(OfframpError, match="save it"):
        pickle.dumps(module)


def test_adapters_open_at_the_first_call_and_close_with_the_program(engine):
    program = Program(chain(lambda x: [x], lambda x: [x]), threads=3)
    assert not engine.opened
    program(X), program(X)
    first, second = engine.opened
    assert first.shared is second.shared
    assert (first.threads, first.simulate) == (3, False)
    gc.disable()
    try:
        del program
        assert engine.closed == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("threads", [0, -1, 2.0, True, "2", 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(OfframpError, match="threads must be"):
        unary(None, threads=threads)


def test_a_stand_in_runs_only_when_it_is_asked_for_and_needed(engine):
    unary(lambda x: [x], simulate=True)(X)
    engine.availability = Availability(native=False, stand_in="simulator", reason="no NPU.")
    with pytest.raises(EngineError, match=r"no NPU\. Pass simulate=True to run on its simulator"):
        unary(None)(X)
    unary(lambda x: [x], simulate=True)(X)
    assert [settings.simulate for settings in engine.opened] == [False, True]
    engine.availability = Availability(native=False, reason="no NPU")
    with pytest.raises(EngineError, match=r"cannot run on this machine: no NPU$"):
        unary(None, simulate=True)(X)


def test_a_newer_payload_is_refused():
    x, y = f32(3), f32(3)
    newer = dataclasses.replace(step(None, [x], [y]), payload_version=2)
    with pytest.raises(OfframpError, match=r"payload has version 2.*upgrade"):
        Program(executable([x], [y], [newer]))(X)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: 1 / 0, "failed while running partition 0: ZeroDivisionError"),
        (lambda x: None, "returned a NoneType in place of a list"),
        (lambda x: [x, x], "returned 2 arrays in place of 1"),
        (lambda x: [x[:2]], r"returned a float32\[2\] in place of a float32\[3\]"),
        (lambda x: [x.astype("f8")], r"returned a float64\[3\]"),
        (lambda x: [x.tolist()], "returned a list in place of a float32"),
    ],
)
def test_a_faulty_adapter_is_blamed(function, problem):
    with pytest.raises(OfframpError, match=problem):
        unary(function)(X)


def test_export_native_lists_what_plugins_wrote(tmp_path):
    (written,) = unary(None).export_native(tmp_path / "new")
    assert written == tmp_path / "new" / "partition0-handmade.bin"
    assert written.read_bytes() == b"function 0"
    with pytest.raises(OfframpError, match="cannot make the directory"):
        unary(None).export_native(written)
