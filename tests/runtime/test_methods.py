"""Programs with several methods, static variants, named sizes, metadata and settable state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners, reloaded
from offramp import Example, InputError, OfframpError, TensorSpec


class Memory(nn.Module):
    """`encode` writes a buffer that `decode` only reads, and both use one layer."""

    def __init__(self, width=256):
        super().__init__()
        self.shared, self.head = nn.Linear(width, width), nn.Linear(width, 3)
        self.register_buffer("memory", torch.zeros(width))
        self.register_buffer("steps", torch.zeros(1))

    def encode(self, x):
        self.memory.copy_(self.shared(x).sum(0))

    def decode(self, query, scale=1.0):
        self.steps.add_(1)
        return self.head(self.shared(query) * self.memory) * scale + self.steps

    def forward(self, x):
        return self.shared(x)


class Calls(nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x):
        return getattr(self.model, self.name)(x)


def lower_methods(model, **options):
    rows = ({0: Dim("rows", max=9)},)
    methods = {
        "encode": Example((randn(3, 256),), dynamic_shapes=rows),
        "decode": Example((randn(1, 256),)),
    }
    return offramp.lower(model, methods=methods, backends=["xnnpack"], **options)


def lower_exports(model):
    exports = {
        n: torch.export.export(Calls(model, n), (randn(3, 256),)) for n in ("encode", "decode")
    }
    return offramp.lower(exports, backends=["xnnpack"])


@pytest.mark.parametrize("lower", [lower_methods, lower_exports])
@torch.no_grad()
def test_methods_share_their_state_and_their_weights(lower, tmp_path):
    model = Memory().eval()
    lower(model).save(tmp_path / "m.offramp")
    assert (tmp_path / "m.offramp").stat().st_size < 1.1 * model.shared.weight.nbytes
    program = offramp.load(tmp_path / "m.offramp")
    assert set(owners(program)) <= {"xnnpack", "host"}
    rows = 1 if lower is lower_methods else 3
    for name in ("decode", "encode", "decode", "decode", "encode", "decode"):
        x = randn(3 if name == "encode" else rows, 256)
        assert_close(program.methods[name](x), getattr(model, name)(x))
    with pytest.raises(InputError, match="no method 'forward'; it has encode, decode"):
        program(randn(3, 256))


def test_the_plan_names_each_partitions_method_and_the_users_modules():
    program = lower_methods(Memory().eval(), args=(randn(2, 256),), place={"head": "torch"})
    assert list(program.methods) == ["forward", "encode", "decode"]
    assert {part.method for part in program.plan.partitions} == set(program.methods)
    decode = program.plan.methods["decode"]
    in_torch = [n.module for p in decode.partitions if p.backend == "torch" for n in p.nodes]
    assert in_torch == ["head"]


@torch.no_grad()
def test_state_is_read_set_copied_and_reset():
    program, query = lower_methods(Memory().eval()), randn(1, 256)
    encode, decode = program.methods.values()
    initial = decode(query)
    encode(randn(4, 256))
    saved, twin = program.get_state(), copy.copy(program)
    expected = decode(query)
    assert saved["steps"].tolist() == [1]
    assert_close(twin.methods["decode"](query), expected)
    program.reset()
    assert_close(decode(query), initial)
    program.set_state(saved | {"steps": torch.ones(1)})
    saved["memory"][:] = 0
    assert_close(decode(query), expected)
    for state, message in (({"x": 1}, "no state named"), ({"steps": np.ones(1)}, "float64")):
        with pytest.raises(InputError, match=message):
            program.set_state(state)


def sized(backends, sizes=(4, 8), **options):
    model = net(
        lambda m, x: m.layer(x + torch.arange(x.shape[1])[:, None]).softmax(1),
        layer=nn.Linear(16, 16),
    ).eval()
    shapes = ({1: Dim("length", max=12)},)
    options |= {"dynamic_shapes": shapes, "sizes": {"length": sizes}, "simulate": True}
    return model, offramp.lower(model, (randn(1, 5, 16),), backends=backends, **options)


@torch.no_grad()
def test_a_call_takes_its_static_variant_or_else_the_dynamic_one():
    model, program = sized(["enn", "xnnpack"])
    program = reloaded(program, simulate=True)
    assert program.methods["forward"].variants == [{"length": 4}, {"length": 8}, {}]
    for length, backend in (4, "enn"), (8, "enn"), (7, "xnnpack"), (4, "enn"):
        x = randn(1, length, 16)
        assert_close(program(x), model(x))
        assert {p.backend for p in program.profile(x).partitions} - {"host"} == {backend}
    with pytest.raises(InputError, match="outside the range"):
        program(randn(1, 13, 16))


def test_without_a_dynamic_backend_other_sizes_are_an_error_that_lists_the_sizes():
    _, program = sized(["enn"])
    assert program.inputs == [TensorSpec("x", "float32", (1, "length", 16))]
    with pytest.raises(InputError, match=r"\[1, 5, 16\].*length=4; length=8"):
        program(randn(1, 5, 16))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 13), "length from 0 to 12"),
        (range(1, 10**9), "more than 64"),
        ((2.5,), "whole numbers"),
    ],
)
def test_sizes_that_cannot_be_built_are_refused(sizes, message):
    with pytest.raises(OfframpError, match=message):
        sized(["enn"], sizes)


@torch.no_grad()
def test_a_python_branch_on_a_size_of_one_gets_its_own_variant():
    model = net(lambda m, x: x - x.mean(0) if x.shape[0] > 1 else x * 3).eval()
    shapes = ({0: Dim("batch"), 1: Dim("width", max=9)},)
    program = reloaded(offramp.lower(model, (randn(3, 4),), dynamic_shapes=shapes))
    assert program.methods["forward"].variants == [{}, {"batch": 1}]
    for shape in (1, 4), (1, 7), (1, 1), (5, 1), (2, 9):
        x = randn(shape)
        assert_close(program(x), model(x))
    with pytest.raises(InputError):
        program(randn(1, 10))


def test_sizes_have_the_users_names_and_metadata_is_saved():
    model = net(lambda m, x, y: {"sum": x + y, "both": torch.cat([x, y])}).eval()
    batch, metadata = Dim("batch", max=8), {"labels": ["chat", "hérisson"]}
    options = {"dynamic_shapes": ({0: batch}, {0: batch}), "metadata": metadata}
    program = reloaded(offramp.lower(model, (randn(2, 3), randn(2, 3)), **options))
    assert [(spec.name, spec.shape) for spec in program.outputs] == [
        ("sum", ("batch", 3)),
        ("both", ("2*batch", 3)),
    ]
    assert program.methods["forward"].ranges == {"batch": (0, 8)}
    assert program.metadata == metadata
    with pytest.raises(InputError, match="must be batch = 2"):
        program(randn(2, 3), randn(4, 3))
    with pytest.raises(OfframpError, match="JSON"):
        offramp.lower(model, (randn(2), randn(2)), metadata={"labels": {0: "cat"}})
