"""What one method changes, another sees, or else lowering says what it cannot keep."""

import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from lowering_checks import assert_close, reloaded
from offramp import Example, OfframpError


class Pair(nn.Module):
    """Has the functions `write` and `read` as its methods."""

    def __init__(self, write, read, **attributes):
        super().__init__()
        self.functions = write, read
        self.register_buffer("total", torch.ones(3))
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def write(self, x):
        self.functions[0](self, x)
        return x + 1

    def read(self, x):
        return self.functions[1](self, x)


class Counter(nn.Module):
    def __init__(self, step=1.0):
        super().__init__()
        self.register_buffer("count", torch.zeros(3))
        self.step = nn.Parameter(torch.full((3,), step))

    def forward(self, x):
        return self.count.add_(self.step) * x

    def peek(self, x):
        return self.count + self.step * x


class Calls(nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x):
        return getattr(self.model, self.name)(x)


def lower_pair(model, names=("read", "write"), **options):
    example = Example((randn(2, 3),), dynamic_shapes=({0: Dim("rows")},))
    methods = dict.fromkeys(names, example)
    return offramp.lower(model, methods=methods, backends=["xnnpack"], **options)


@torch.no_grad()
def assert_follows(program, functions):
    for name in (*functions, *functions, *reversed(functions)):
        x = randn(2, 3)
        assert_close(program.methods[name](x), functions[name](x))


def assign(name, value):
    return lambda m, x: setattr(m, name, value(m, x))


def used_twice():
    counter = Counter()
    return Pair(lambda m, x: m.a(x), lambda m, x: m.b.peek(x) + m.a.peek(x), a=counter, b=counter)


def aliased():
    model = Pair(lambda m, x: m.total.add_(x[0]), lambda m, x: m.alias * x)
    model.register_buffer("alias", model.total)
    return model


def lazy_table(m, x):
    if m.table is None:
        m.table = torch.arange(3.0)
    return x * m.table


def scratch(m, x):
    m.last = x * 2
    return m.last + 1


WORKS = {
    "a module used twice": used_twice,
    "one tensor under two names": aliased,
    "a plain tensor": lambda: Pair(
        lambda m, x: m.plain.add_(x[0]), lambda m, x: m.plain.exp() * x, plain=torch.ones(3)
    ),
    "a plain tensor of one element": lambda: Pair(
        lambda m, x: m.plain.add_(1), lambda m, x: (m.plain + 1) * x, plain=torch.tensor(1.0)
    ),
    "a parameter": lambda: Pair(
        lambda m, x: m.fc.weight.data.mul_(2), lambda m, x: m.fc(x), fc=nn.Linear(3, 3)
    ),
    "an assigned buffer": lambda: Pair(
        assign("total", lambda m, x: x.sum(0)), lambda m, x: m.total * x
    ),
    "a buffer that would be folded": lambda: Pair(
        lambda m, x: m.total.add_(x[0]), lambda m, x: x @ m.total.outer(m.total.sin()).t()
    ),
    "a counter that nothing reads": lambda: Pair(
        assign("calls", lambda m, x: m.calls + 1), lambda m, x: x * 2, calls=0
    ),
    "a table that either builds": lambda: Pair(lazy_table, lazy_table, table=None),
    "an attribute that each sets first": lambda: Pair(scratch, scratch, last=None),
}


@pytest.mark.parametrize("name", WORKS)
def test_one_method_sees_what_another_writes(name):
    model = WORKS[name]()
    assert_follows(reloaded(lower_pair(model)), {"read": model.read, "write": model.write})


REFUSED = {
    "a flag": (assign("held", lambda m, x: True), lambda m, x: x * 2 if m.held else x, False),
    "a tensor": (assign("held", lambda m, x: x[0]), lambda m, x: x + m.held, torch.zeros(3)),
    "none at first": (
        assign("held", lambda m, x: x[0]),
        lambda m, x: x if m.held is None else x + m.held,
        None,
    ),
    "none later": (assign("held", lambda m, x: None), lambda m, x: x + (m.held is None), 1),
    "a size that equals the example's": (
        assign("held", lambda m, x: x.shape),
        lambda m, x: x * m.held[0],
        torch.Size([2, 3]),
    ),
    "a late threshold": (
        assign("held", lambda m, x: m.held + 1),
        lambda m, x: x * 2 if m.held > 100 else x,
        0,
    ),
    "a list": (lambda m, x: m.held.append(x), lambda m, x: x * len(m.held), []),
    "an array": (lambda m, x: m.held.fill(2), lambda m, x: x * float(m.held[0]), np.ones(1)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_python_state_that_another_method_reads_is_an_error(name):
    write, read, initial = REFUSED[name]
    model = Pair(write, read, held=copy.deepcopy(initial))
    with pytest.raises(OfframpError, match=r"'write' changes 'held'.*calls of 'read'"):
        lower_pair(model)
    assert repr(model.held) == repr(initial)


def test_a_view_of_another_methods_buffer_is_an_error():
    model = Pair(lambda m, x: m.total.add_(x[0]), lambda m, x: m.first * x)
    model.register_buffer("first", model.total[:1])
    with pytest.raises(OfframpError, match="'total', which shares memory with 'first'"):
        lower_pair(model)


def test_submodules_and_their_methods_go_by_dotted_names():
    inner = Counter()
    model = nn.ModuleDict({"outer": nn.ModuleDict({"inner": inner})}).eval()
    functions = {"outer.inner": inner, "outer.inner.peek": inner.peek}
    program = reloaded(lower_pair(model, functions, place={Counter: "torch"}))
    assert {(p.backend, n.module) for p in program.plan.partitions for n in p.nodes} == {
        ("torch", "outer.inner")
    }
    assert list(program.get_state()) == ["outer.inner.count"]
    assert_follows(program, functions)


def exported(module, through_file):
    export = torch.export.export(module, (randn(2, 3),))
    if through_file:
        torch.export.save(export, file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue()))
    return export


@pytest.mark.parametrize("saved", [("forward", "peek"), ("peek",), ()])
def test_exports_of_one_model_share_their_buffers(saved):
    model = Counter()
    exports = {name: exported(Calls(model, name), name in saved) for name in ("forward", "peek")}
    assert_follows(offramp.lower(exports), {"forward": model, "peek": model.peek})


@pytest.mark.parametrize("prepare", [lambda export: export, lambda e: e.run_decompositions({})])
def test_exports_of_unrelated_models_keep_their_own_buffers(prepare):
    models = {"a": Calls(Counter(), "forward"), "b": Calls(Counter(), "forward")}
    models["c"] = Calls(Counter(), "peek")
    program = offramp.lower({name: prepare(exported(m, False)) for name, m in models.items()})
    assert list(program.get_state()) == ["model.count", "b.model.count"]
    assert_follows(program, models)


def test_saved_exports_that_disagree_are_an_error():
    exports = {"a": exported(Counter(1.0), True), "b": exported(Counter(2.0), True)}
    with pytest.raises(OfframpError, match="buffer 'count', but their values of 'step' differ"):
        offramp.lower(exports)


def counting():
    model = Pair(lambda m, x: m.total.add_(1), lambda m, x: x * 0 + m.total)
    return lower_pair(model, sizes={"rows": (2, 4)})


def test_threads_take_turns_across_methods_and_variants():
    program = counting()

    def work(rows):
        program.methods["write"](randn(rows, 3))
        return program.methods["read"](randn(rows, 3)).unique().numel()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, [2, 3, 4] * 20)) == {1}
    assert program.get_state()["total"].tolist() == [61] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_the_state_of_all_methods():
    program, x = counting(), np.ones((2, 3), np.float32)
    program.methods["write"](x)
    if not (child := os.fork()):
        code = 1
        try:
            program.methods["write"](x)
            code = int(program.methods["read"](x)[0, 0])
        finally:
            os._exit(code)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert program.methods["read"](x)[0, 0] == 2


def test_a_failed_call_leaves_the_state_that_other_methods_read():
    def write(m, x):
        m.total.add_(1)
        m.total.index_copy_(0, x[0, :1].long(), x[1, :1])

    program = lower_pair(Pair(write, lambda m, x: x * m.total))
    with pytest.raises(OfframpError):
        program.methods["write"](torch.full((2, 3), 7.0))
    assert_close(program.methods["read"](torch.ones(2, 3)), torch.ones(2, 3))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: torch.mul(weight.detach()[0], 2, out=weight.detach()[0]),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_a_parameter_that_only_another_branch_writes(write):
    def read(m, x):
        y = m.fc(x)
        if x.shape[0] == 1:
            write(m.fc.weight)
        return y

    model = Pair(None, read, fc=nn.Linear(3, 3))
    before = model.fc.weight.detach().clone()
    program = lower_pair(model, ["read"])
    assert torch.equal(model.fc.weight, before)
    with torch.no_grad():
        for rows in 2, 1, 3, 1:
            x = randn(rows, 3)
            assert_close(program.methods["read"](x), model.read(x))
