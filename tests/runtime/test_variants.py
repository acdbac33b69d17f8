"""`sizes=` and Python branches, together with the other features of `lower`; and `place=`."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners, reloaded
from offramp import Example, InputError, OfframpError
from offramp._runtime.steps import delegate_for
from offramp.sdk import Builder, Serializer

N, M = Dim("n", max=9), Dim("m", max=9)
NPU = {"backends": ["enn", "xnnpack"], "simulate": True}


def backends_of(method, *args, **kwargs):
    return {part.backend for part in method.profile(*args, **kwargs).partitions} - {"host"}


def rows(n):
    return randn(n, 4)


def branching(m, x):
    return m.fc(x) - m.fc(x).mean(0) if x.shape[0] > 1 else m.fc(x) * 3


# The function, its args and kwargs at a size, and its dynamic shapes.
CASES = {
    "derived": (
        lambda m, x, y, z: m.fc(x).sum(0) + m.fc(y)[::2] + z[1:],
        lambda n: ((rows(n), rows(2 * n), rows(n + 1)), {}),
        ({0: N}, {0: 2 * N}, {0: N + 1}),
    ),
    "only derived": (lambda m, x: m.fc(x), lambda n: ((rows(2 * n),), {}), ({0: 2 * N},)),
    "keyword and nested": (
        lambda m, x, extra: {"y": m.fc(x) + extra["a"][0], "n": x.shape[0]},
        lambda n: ((rows(n),), {"extra": {"a": [rows(n)]}}),
        {"x": {0: N}, "extra": {"a": [{0: N}]}},
    ),
    "a mutated input": (lambda m, x: m.fc(x.mul_(2)), lambda n: ((rows(n),), {}), ({0: N},)),
    "a dynamic int": (
        lambda m, x, k: m.fc(x) * k,
        lambda n: ((rows(n), n + 3), {}),
        ({0: N}, Dim.DYNAMIC),
    ),
    "cond": (
        lambda m, x: torch.cond(x.sum() > 0, lambda y: y.relu(), lambda y: y * 2, (m.fc(x),)),
        lambda n: ((rows(n),), {}),
        ({0: N},),
    ),
    "cond on the size": (
        lambda m, x: torch.cond(x.shape[0] > 2, lambda y: y.relu(), lambda y: y * 2, (m.fc(x),)),
        lambda n: ((rows(n),), {}),
        ({0: N},),
    ),
    "a branch at 1": (branching, lambda n: ((rows(n),), {}), ({0: N},)),
    "a branch at 1, and an int": (
        lambda m, x, k: branching(m, x) + k,
        lambda n: ((rows(n), n + 3), {}),
        ({0: N}, Dim.DYNAMIC),
    ),
}


class Signed(nn.Module):
    """Gives the function's parameters names, which `dynamic_shapes` needs."""

    def __init__(self, function):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.forward = function.__get__(self)
        self.eval()


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_static_variants_equal_eager(name):
    function, call, shapes = CASES[name]
    model, options = Signed(function), {"dynamic_shapes": shapes, "sizes": {"n": (1, 4)}}
    program = reloaded(offramp.lower(model, *call(3), verify=True, **options, **NPU), simulate=True)
    for n, backend in (1, "enn"), (4, "enn"), (5, "xnnpack"), (2, "xnnpack"):
        args, kwargs = call(n)
        ours = copy.deepcopy(args)
        assert backend in backends_of(program, *args, **kwargs)
        assert_close(program(*ours, **kwargs), model(*args, **kwargs))
        assert_close(ours, args)


@pytest.mark.parametrize("width", [M, 2 * M], ids=["plain", "derived"])
@torch.no_grad()
def test_a_branch_on_one_size_and_static_variants_of_another(width):
    model, scale = Signed(branching), 1 if width is M else 2
    options = {"dynamic_shapes": ({0: N, 1: width},), "sizes": {"m": (2, 4)}}
    program = offramp.lower(model, (randn(3, 6, 4),), **options, **NPU)
    assert {"n": 1, "m": 4} in program.methods["forward"].variants
    for n, m in (1, 4), (1, 5), (3, 2), (2, 7):
        x = randn(n, m * scale, 4)
        assert_close(program(x), model(x))
        assert ("enn" in backends_of(program, x)) == ((n, m) == (1, 4))
    with pytest.raises(InputError):
        program(randn(1, 10 * scale, 4))


@torch.no_grad()
def test_two_sizes_and_a_method_that_has_neither():
    model = Signed(lambda m, x: m.fc(x).relu())
    methods = {"forward": Example((randn(3, 5, 4),), dynamic_shapes=({0: N, 1: M},))}
    methods["fc"] = Example((rows(2),))
    options = {"methods": methods, "sizes": {N: (1, 2), "m": 8}, "fallback": False}
    program = offramp.lower(model, **options, **NPU)
    assert program.methods["forward"].variants == [{"m": 8, "n": 1}, {"m": 8, "n": 2}, {}]
    assert program.methods["fc"].variants == [{}]
    assert backends_of(program.methods["fc"], rows(2)) == {"enn"}
    for shape, backend in ((2, 8, 4), "enn"), ((2, 7, 4), "xnnpack"):
        x = randn(shape)
        assert backends_of(program, x) == {backend}
        assert_close(program(x), model(x))


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC])
def test_an_unnamed_size_goes_by_pytorchs_name(dim):
    model, options = Signed(lambda m, x: m.fc(x)), {"dynamic_shapes": ({0: dim},), **NPU}
    with pytest.raises(OfframpError, match=r"no dynamic size named 'n'; it has s\d+") as caught:
        offramp.lower(model, (rows(3),), sizes={"n": (4,)}, **options)
    name = str(caught.value).partition("it has ")[2].partition(".")[0]
    program = offramp.lower(model, (rows(3),), sizes={name: (4,)}, **options)
    assert backends_of(program, rows(4)) == {"enn"}


@pytest.mark.parametrize("backends", [["xnnpack"], ["enn", "xnnpack"]], ids="+".join)
@torch.no_grad()
def test_static_variants_are_quantized(backends):
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    data = [(rows(n),) for n in (9, 9, 8, 7)]
    options = {"dynamic_shapes": ({0: N},), "sizes": {"n": (4,)}, "fallback": False}
    options |= {"quantize": "int8", "calibration": data, "simulate": True}
    program = offramp.lower(model, (rows(3),), backends=backends, **options)
    for n, backend in (4, backends[0]), (5, "xnnpack"):
        x = data[0][0][:n]
        assert backends_of(program, x) == {backend}
        assert_close(program(x), model(x), 0.05)
        assert not torch.allclose(program(x), model(x), atol=1e-5)


def test_the_signature_of_static_variants_has_the_sizes_that_differ():
    model = Signed(lambda m, x: m.fc(torch.cat([x, x, x[:1]])))
    options = {"dynamic_shapes": ({0: N},), "sizes": {"n": (2, 3, 7)}, "backends": ["enn"]}
    program = offramp.lower(model, (rows(3),), **options)
    assert [spec.shape for spec in program.inputs + program.outputs] == [("n", 4), ("2*n + 1", 4)]


def test_a_plugin_reads_each_sizes_range_and_example():
    seen = {}

    def watching(kind, name):
        original = getattr(kind, name)

        def method(self, *args, **kwargs):
            seen[kind] = self.symbols
            return original(self, *args, **kwargs)

        return mock.patch.object(kind, name, method)

    with watching(Builder, "add"), watching(Serializer, "serialize"):
        program = offramp.lower(layers(), (rows(3),), dynamic_shapes=({0: N},), **NPU)
    (executable,) = reloaded(program)._executables
    (step,) = executable.main.partitions()
    for symbols in seen[Builder], seen[Serializer], delegate_for(step, executable.weights).symbols:
        assert {k: (s.minimum, s.maximum, s.example) for k, s in symbols.items()} == {
            "n": (0, 9, 3)
        }


def layers():
    parts = {"body": nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "head": nn.Linear(4, 2)}
    return net(lambda m, x: m.head(m.body(x)), **parts).eval()


def modules_on(program, backend):
    parts = (part for part in program.plan.partitions if part.backend == backend)
    return {node.module for part in parts for node in part.nodes}


@pytest.mark.parametrize(
    ("key", "placed"),
    [
        (lambda m: "head", {"head"}),
        (lambda m: "body.*", {"body.0", "body.1"}),
        (lambda m: nn.Linear, {"body.0", "head"}),
        (lambda m: m.body, {"body.0", "body.1"}),
        (lambda m: ("head", nn.Tanh), {"head", "body.1"}),
    ],
)
@torch.no_grad()
def test_place_takes_paths_classes_and_modules(key, placed):
    model, x = layers(), rows(2)
    program = offramp.lower(model, (x,), place={key(model): "xnnpack"}, **NPU)
    assert modules_on(program, "xnnpack") == placed
    assert modules_on(program, "enn") == {"body.0", "body.1", "head"} - placed
    assert_close(program(x), model(x))


def test_a_module_placed_on_an_npu_still_has_a_dynamic_variant():
    options = {"dynamic_shapes": ({0: N},), "sizes": {"n": (4,)}, "place": {"head": "enn"}}
    program = offramp.lower(
        layers(), (rows(3),), backends=["xnnpack", "enn"], simulate=True, **options
    )
    assert owners(program) == ["xnnpack", "enn", "xnnpack"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"place": {"tail": "enn"}}, "'tail' matches no node"),
        ({"place": {nn.Conv2d: "enn"}}, "Conv2d'> matches no node"),
        ({"place": {nn.ReLU(): "enn"}}, "submodules of the model"),
        ({"place": {"head": "qnn"}}, "not among the backends"),
        ({"place": ["head"]}, "takes a dict"),
        ({"place": {"head": "enn"}, "dynamic_shapes": ({0: N},)}, "(?s)head.*dynamic"),
        ({"exclude_modules": {"head": "enn"}}, "not a dict.*place="),
        ({"dynamic_shapes": True}, r"dynamic_shapes=\(\{0: "),
    ],
)
def test_steering_that_cannot_be_followed_is_an_error(options, message):
    with pytest.raises(OfframpError, match=message):
        offramp.lower(layers(), (rows(3),), **options, **NPU)


@pytest.mark.parametrize(("place", "where"), [("1", ["xnnpack", "torch"]), ("*", ["torch"])])
def test_a_placed_module_is_not_fused_into_another_backends_node(place, where):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).eval()
    x = torch.randn(2, 4, 3, 3)
    program = offramp.lower(model, (x,), backends=["xnnpack"], place={place: "torch"})
    assert owners(program) == where
    torch.testing.assert_close(program(x), model(x))


def test_repeated_sizes_do_not_hide_later_ones():
    shapes, sizes = ({0: torch.export.Dim("n")},), {"n": [8] * 70 + [16]}
    plan = offramp.partition(
        nn.ReLU().eval(),
        (torch.randn(3),),
        dynamic_shapes=shapes,
        sizes=sizes,
        backends=["xnnpack"],
    )
    assert [v["sizes"] for v in plan.to_dict()["variants"]] == [{"n": 8}, {"n": 16}, {}]
