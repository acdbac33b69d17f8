"""What `forward` changes besides tensors in place: it is kept, has no effect, or stops lowering."""

import collections
import copy
import dataclasses
import itertools
import random
import re
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import offramp
from offramp import OfframpError
from offramp._compiler.importer.export import require_no_lost_data

pytestmark = pytest.mark.filterwarnings("error:The tensor attribute")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def layer(body, **attributes):
    """A module whose `forward(m, x)` runs `body`. Its globals are its own."""
    scope = {"torch": torch, "nn": nn, "np": np, "random": random, "total": 0, "seen": []}
    exec("def forward(m, x):\n " + body.replace("\n", "\n "), scope)
    module = type("Layer", (nn.Module,), {"forward": scope["forward"], "shared": 0})()
    for name, value in copy.deepcopy(attributes).items():
        setattr(module, name, value)
    return module.eval()


def nested(body, attributes):
    return nn.Sequential(nn.Identity(), layer(body, **attributes)).eval()


def state_of(model):
    def contents(module):
        lists = {k: (id(v), repr(v)) for k, v in vars(module).items()}
        return lists, getattr(type(module), "shared", None)

    return [contents(module) for module in model.modules()]


def assert_follows_eager(make, sizes=(3,) * 5, **options):
    torch.manual_seed(0)
    model = make()
    before = state_of(model)
    program = offramp.lower(model, (torch.randn(3),), backends=[], **options)
    assert state_of(model) == before
    with torch.no_grad():
        for x in map(torch.randn, sizes):
            assert_close(program(x.clone()), model(x.clone()))


def buffers(*names):
    return {name: nn.Buffer(torch.arange(3.0) + i) for i, name in enumerate(names)}


WEIGHT = {"t": nn.Parameter(torch.ones(3))}
PLAIN = {"t": torch.ones(3)}
KEPT = {
    "data assigned": ("m.t.data = m.t + x; return m.t * 2", buffers("t")),
    "data assigned twice": ("m.t.data = m.t + x; m.t.data = m.t * x; return m.t", buffers("t")),
    "data, then in place": ("m.t.data = m.t + x; m.t.mul_(2); return m.t + 1", buffers("t")),
    "view of the old data": ("v = m.t[:2]; m.t.data = m.t + x; return v, m.t", buffers("t")),
    "data added to": ("m.t.data += x; return m.t * 2", buffers("t")),
    "data copied into": ("m.t.data.copy_(m.t.data + x); return m.t * 2", buffers("t")),
    "data indexed": ("m.t.data[1] += x[0]; return m.t * 2", buffers("t")),
    "parameter data assigned": ("m.t.data = m.t.data * 0.5 + x; return m.t * x", WEIGHT),
    "parameter data in place": ("m.t.data.mul_(0.5); return m.t * x", WEIGHT),
    "parameter replaced": ("m.t = nn.Parameter(m.t + x); return m.t * x", WEIGHT),
    "data of a temporary": ("y = x + 1; v = y[:]; y.data = x.repeat(2); return y * 2, v", {}),
    "buffer assigned": ("m.t = m.t + x; return m.t * 2", buffers("t")),
    "old buffer returned": ("old = m.t; m.t = x; return old", buffers("t")),
    "buffers swapped": ("m.a, m.b = m.b, m.a; return m.a * x", buffers("a", "b")),
    "buffers shifted": ("y = m.a + x; m.a = m.b; m.b = x; return y", buffers("a", "b")),
    "buffer registered again": ("m.register_buffer('t', m.t + x); return m.t", buffers("t")),
    "plain tensor in place": ("m.t += 1; return m.t * x", PLAIN),
    "plain tensor's data in place": ("m.t.data += x; return m.t * x", PLAIN),
    "buffer and counter": ("m.n += 1; m.t = m.t + x; return m.t", {"n": 0, **buffers("t")}),
}
HARMLESS = {
    "last activation": ("m.last = x.relu(); return m.last + 1", {"last": None}),
    "new attribute": ("m.last = {'y': x * 2}; return x + 1", {}),
    "counter": ("m.n += 1; return x * 2", {"n": 0}),
    "counter that logs": ("m.n += 1\nif m.n % 9 == 0: m.note = f'{m.n:3d}'\nreturn -x", {"n": 0}),
    "printed": ("m.n += 1; text = f'call {m.n}'; print(text, m.n, x.shape); return -x", {"n": 0}),
    "logged": (
        "import logging; m.n += 1; logging.root.error('%s', m.n); return -x",
        {"n": 0},
    ),
    "kept as text": ("m.n += 1; m.h.append('call ' + str(m.n)); return -x", {"n": 0, "h": []}),
    "statistics": ("m.n += 1; m.s = m.s + x; m.mean = m.s / m.n; return -x", {"n": 0, "s": 0}),
    "history": ("m.h.append(x)\nif len(m.h) > 3: m.h.pop(0)\nreturn -x", {"h": []}),
    "array": ("m.a[0] += 1; return -x", {"a": np.zeros(2)}),
    "iterator": ("m.id = next(m.ids); return -x", {"ids": iter(range(99))}),
    "hook installed once": (
        "if not m.on: m.on = True; m.f.register_forward_hook(lambda f, x, y: y * 2)\nreturn m.f(x)",
        {"on": False, "f": nn.Tanh()},
    ),
    "cast": ("m.t = m.t.double(); return x * m.t", buffers("t")),
    "plain tensor cast": ("m.t = m.t.bool(); return x * m.t", PLAIN),
    "plain row too": ("m.n += 1; m.t[0] += 1; return m.t * x", {"n": 0, **PLAIN}),
    "flag": ("m.warned = True; return -x", {"warned": False}),
    "set and reset": ("m.k = 2; y = x * m.k; m.k = 3; return y", {"k": 1}),
    "lazy table": (
        "if m.t is None: m.t = torch.zeros(8); m.t[::2] = torch.arange(4).cos()\n"
        "return x * m.t[:3] + torch.tensor([1, 2, 3])",
        {"t": None},
    ),
    "lazy buffer": (
        "if not hasattr(m, 'c'): m.register_buffer('c', m.t.sin())\nreturn x * m.c",
        WEIGHT,
    ),
    "table by size": (
        "if len(x) not in m.d: m.d[len(x)] = torch.arange(len(x))\nreturn x * m.d[len(x)]",
        {"d": {}},
    ),
    "in-place state too": ("m.n += 1; m.t[1:] += x[1:]; return m.t * x", {"n": 0, **buffers("t")}),
    "cond": ("m.last = x; return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))", {}),
    "sizes from data": ("m.last = x; return x[x > 0].sum()", {}),
    "unused draw": ("if random.random() < 0.5 and m.training: return x\nreturn -x", {}),
}
LOST = {
    "counter": ("m.n += 1; return x * m.n", {"n": 0}, "n"),
    "late threshold": ("m.n += 1; return x * 2 if m.n > 1000 else x + 0", {"n": 0}, "n"),
    "digits": ("m.n += 1; return x * str(m.n).endswith('0')", {"n": 0}, "n"),
    "text compared": ("m.n += 1; s = f'{m.n}'; print(s); return x * (s == '50')", {"n": 0}, "n"),
    "text as a key": ("m.n += 1; return x * {'n9': 2}.get('n%s' % m.n, 1)", {"n": 0}, "n"),
    "text returned": ("m.n += 1; return x * ('9' in (lambda: repr([m.n]))())", {"n": 0}, "n"),
    "text in a write": ("m.n += 1; y = -x; y.add_('9' in format(m.n)); return y", {"n": 0}, "n"),
    "period": ("m.n += 1; return x * (m.n // 50)", {"n": 0}, "n"),
    "late write": ("m.n += 1; y = x + 1; y[m.n // 50] = 0; return y", {"n": 0}, "n"),
    "late flag": ("y = x * m.k; m.n += 1\nif m.n == 70: m.k = 2\nreturn y", {"n": 0, "k": 1}, "n"),
    "type tested": (
        "m.n += 1; return -x if isinstance(m.n, int) and m.n > 9 else x",
        {"n": 0},
        "n",
    ),
    "error caught": (
        "m.n += 1\ntry: return x * (int(m.n) // 9)\nexcept Exception: return x * 0",
        {"n": 0},
        "n",
    ),
    "written to a row": (
        "y = m.t * x; m.n += 1; m.t[0].add_(m.n); return y",
        {"n": 0, **PLAIN},
        "n",
    ),
    "returned": ("m.n += 1; return x + 1, m.n", {"n": 0}, "n"),
    "decay": ("m.k *= 0.9; return x * m.k", {"k": 1.0}, "k"),
    "toggle": ("m.on = not m.on; return x + 1 if m.on else -x", {"on": False}, "on"),
    "rebound": ("m.t = m.t + x; return m.t", PLAIN, "t"),
    "first input": ("if m.t is None: m.t = x\nreturn x - m.t", {"t": None}, "t"),
    "previous input": ("y = x - getattr(m, 't', x); m.t = x; return y", {}, "t"),
    "delay line": (
        "y = x if m.a is None else m.a; m.a, m.b, m.c = m.b, m.c, x; return y + 1",
        dict.fromkeys("abc"),
        "c",
    ),
    "random table": ("if m.t is None: m.t = torch.rand(3)\nreturn x * m.t", {"t": None}, "t"),
    "lazy sum": (
        "if m.t is None: m.t = torch.zeros(3)\nm.t += 1; return x * m.t",
        {"t": None},
        "t",
    ),
    "growing buffer": ("m.t = torch.cat([m.t, x]); return m.t.sum()", buffers("t"), "t"),
    "buffer's dtype": ("y = m.t + x; m.t.data = m.t.double(); return y", buffers("t"), "t"),
    "buffers joined": ("m.a += x; y = m.b * 1; m.b = m.a; return y", buffers("a", "b"), "b"),
    "plain tensor's data": ("m.t.data = m.t + x; return m.t", PLAIN, "t"),
    "list": ("m.h.append(x); return sum(m.h)", {"h": []}, "h"),
    "full window": ("m.h.append(x); return m.h[-9] if len(m.h) > 9 else x", {"h": []}, "h"),
    "deque": ("m.h.append(x); return m.h[0] + 1", {"h": collections.deque(maxlen=4)}, "h"),
    "dict": ("m.d['n'] += 1; return x * m.d['n']", {"d": {"n": 0}}, "d['n']"),
    "set": ("y = x * len(m.s); m.s.add(len(m.s)); return y", {"s": set()}, "s"),
    "object": ("m.o.n += 1; return x * m.o.n", {"o": types.SimpleNamespace(n=0)}, "o.n"),
    "slots": ("m.o.count += 1; return x * m.o.count", {"o": Slotted()}, "o.count"),
    "array": ("m.a += 1; return x * torch.from_numpy(m.a)", {"a": np.zeros(3, "f")}, "a"),
    "array in a tuple": ("m.p[0][0] += 1; return x * m.p[0][0]", {"p": (np.zeros(1),)}, "p"),
    "hooks": (
        "m.f.register_forward_hook(lambda f, x, y: y * 2); return m.f(x)",
        {"f": nn.Tanh()},
        "f._forward_hooks",
    ),
    "iterator": ("return x * next(m.i)", {"i": iter(range(9))}, "i"),
    "generator": ("return x * m.r.random()", {"r": np.random.default_rng(0)}, "r"),
    "rare draw": ("return -x if m.r.random() < 1e-6 else x + 1", {"r": random.Random(0)}, "r"),
}


@pytest.mark.parametrize("name", KEPT)
def test_assigned_buffers_become_state(name):
    assert_follows_eager(lambda: nested(*KEPT[name]))


@pytest.mark.parametrize("name", ["buffer assigned", "old buffer returned", "buffers swapped"])
def test_buffers_of_the_root_too(name):
    body, attributes = KEPT[name]
    assert_follows_eager(lambda: layer(body, **attributes))


@pytest.mark.parametrize("name", HARMLESS)
def test_state_that_no_result_depends_on_lowers(name):
    assert_follows_eager(lambda: nested(*HARMLESS[name]))


@pytest.mark.parametrize("name", LOST)
def test_state_that_would_be_lost_is_named(name):
    body, attributes, culprit = LOST[name]
    model = nested(body, attributes)
    before = state_of(model)
    with pytest.raises(OfframpError, match=f"^forward .*1\\.{re.escape(culprit)}"):
        offramp.lower(model, (torch.randn(3),), backends=[])
    assert state_of(model) == before


def test_state_outside_forward_or_the_instance_is_named():
    counter = itertools.count()
    calls = 0

    def hook(module, args, result):
        nonlocal calls
        calls += 1
        return result * calls

    hooked, counting = layer("return x"), layer("return x * m.next()")
    hooked.register_forward_hook(hook)
    counting.next = lambda: next(counter)

    class Calling(nn.Identity):
        n = 0

        def __call__(self, x):
            self.n += 1
            return super().__call__(x) * self.n

    for model, name in (
        (Calling().eval(), "'n'"),
        (layer("global total; total += 1; return x * total"), "'total'"),
        (layer("seen.append(x); return sum(seen)"), "'seen'"),
        (layer("type(m).shared += 1; return x * m.shared"), "'Layer.shared'"),
        (layer("return x * np.random.rand()"), "numpy.random"),
        (layer("x.data = x + 1; return x"), "an input"),
        (hooked, "'calls'"),
        (counting, "'counter'"),
    ):
        with pytest.raises(OfframpError, match=f"^forward .*{name}"):
            offramp.lower(model, (torch.randn(3),), backends=[])
    assert (calls, next(counter)) == (0, 0)


def test_a_tensor_stored_in_an_argument_must_be_returned():
    state = {"h": torch.ones(3)}
    with pytest.raises(OfframpError, match=r"args\[0\]\['h'\]"):
        offramp.lower(layer("x['h'] = x['h'] + 1; return x['h'] * 2"), (state,), backends=[])
    program = offramp.lower(layer("x['h'] = x['h'] + 1; return x"), (state,), backends=[])
    assert program(program(state))["h"].tolist() == [3, 3, 3]


def test_caches_of_a_dynamic_size():
    shapes = {"dynamic_shapes": ({0: Dim("n", max=64)},)}
    rotary = (
        "n = x.shape[0]\nif n > m.n: m.n = n; m.cos = torch.arange(n).cos()\nreturn x * m.cos[:n]"
    )
    assert_follows_eager(lambda: layer(rotary, n=0, cos=None), (4, 9, 2), **shapes)
    first = layer("if m.n is None: m.n = x.shape[0]\nreturn x / m.n", n=None)
    with pytest.raises(OfframpError, match="forward changes 'n'"):
        offramp.lower(first, (torch.randn(3),), backends=[], **shapes)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_hooks_that_compute_a_weight(wrap):
    assert_follows_eager(lambda: wrap(nn.Linear(3, 3)).eval())


def test_the_data_of_a_tied_buffer():
    def make():
        first, second = (
            layer("m.t.data = m.t + x; return x * 2", **buffers("t")),
            layer("return m.t * x"),
        )
        second.t = first.t
        return nn.Sequential(first, second).eval()

    assert_follows_eager(make)


def test_lowering_in_inference_mode():
    with torch.inference_mode():
        for case in KEPT["data assigned"], KEPT["plain tensor in place"], HARMLESS["lazy table"]:
            assert_follows_eager(lambda case=case: nested(*case))


def test_a_model_that_changes_nothing_is_traced_once(capsys):
    model = layer("print('traced'); return m.rnn(x[None])[0]", rnn=nn.LSTM(3, 2))
    offramp.lower(model, (torch.randn(3),), backends=[])
    assert capsys.readouterr().out == "traced\n"


def test_the_module_is_restored_when_export_fails():
    model = layer(
        "m.h.append(x); m.new = x; m.t += 1; return x if x.sum() > 0 else -x", h=[], **PLAIN
    )
    before = state_of(model)
    with pytest.raises(OfframpError, match="does not export"):
        offramp.lower(model, (torch.randn(3),), backends=[])
    assert state_of(model) == before


def test_an_export_that_dropped_a_data_assignment_is_refused():
    exported = torch.export.export(nested(*KEPT["data assigned"]), (torch.ones(3),))
    with pytest.raises(OfframpError, match=r"assigns to the \.data of 'b_1_t'"):
        require_no_lost_data(exported)
