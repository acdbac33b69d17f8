"""The calling convention of real exports, after a save and a load."""

import collections
import dataclasses
import enum
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import offramp
from cases import net
from lowering_checks import as_module, assert_close
from offramp import OfframpError
from offramp._runtime.fixed import digest

Bounds = collections.namedtuple("Bounds", "lowest highest")


@pytest.fixture
def reloaded(tmp_path):
    def lower_save_load(module, *args, **options):
        offramp.lower(module.eval(), args, backends=[], **options).save(tmp_path / "m.offramp")
        return offramp.load(tmp_path / "m.offramp")

    return lower_save_load


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "calling.md").read_text()
    example = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    exec(example, {"__name__": "example"})


def test_named_tuples_keep_their_classes(reloaded):
    module = net(lambda m, b: (Bounds(b.highest, b.lowest + 1), b.lowest.max(0)))
    given = Bounds(torch.randn(2, 3), torch.randn(3))
    result, expected = reloaded(module, given)(given), module(given)
    assert [*map(type, result)] == [*map(type, expected)]
    torch.testing.assert_close(result, expected)


@pytest.mark.slow
def test_a_model_output_keeps_its_fields_with_or_without_torch(reloaded, tmp_path):
    from transformers.modeling_outputs import BaseModelOutput

    module = net(lambda m, x: BaseModelOutput(last_hidden_state=x + 1, attentions=(x * 2,)))
    x = torch.tensor([1, 2])
    program = reloaded(module, x)
    for result in program(x), program(x.numpy()):
        assert type(result) is BaseModelOutput
        assert result.hidden_states is None
        assert (result.last_hidden_state.tolist(), result[1][0].tolist()) == ([2, 3], [2, 4])
    script = (
        "import sys, numpy, offramp\n"
        "out = offramp.load(sys.argv[1])(numpy.array([1, 2]))\n"
        "print(out.last_hidden_state, out['attentions'][0], out[0], 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "m.offramp"]
    assert subprocess.check_output(command, text=True) == "[2 3] [2 4] [2 3] False\n"


def test_derived_sizes_and_dynamic_ints(reloaded):
    module, n = net(lambda m, x, y, k: x + y[1::2] * k), Dim("n", min=3, max=6)
    shapes = ({0: n}, {0: 2 * n + 1}, Dim.DYNAMIC)
    program = reloaded(module, torch.randn(4), torch.randn(9), 4, dynamic_shapes=shapes)
    args = torch.randn(5), torch.randn(11), 9
    torch.testing.assert_close(program(*args), module(*args))
    with pytest.raises(OfframpError, match=r"'x' has size 7 on axis 0, .* 3 to 6"):
        program(torch.randn(7), torch.randn(15), 9)


def test_a_view_of_a_weight_is_the_callers_own(reloaded):
    module = net(lambda m, x: m.table[: x.shape[0]], table=torch.randn(8, dtype=torch.bfloat16))
    program = reloaded(module, torch.ones(3), dynamic_shapes=({0: Dim("n", max=7)},))
    program(torch.ones(4)).zero_()
    assert torch.equal(program(torch.ones(5)), module.table[:5])


@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_and_ordered_dicts_keep_their_classes(dynamic, reloaded, monkeypatch):
    def forward(x, size):
        return x.shape, collections.OrderedDict(y=x.reshape(-1, *size), none=x.sum().shape)

    module, size = as_module(forward), (2, 2) if dynamic else torch.Size([2, 2])
    example, shapes = torch.randn(3, 4), {"args": ({0: Dim("n")}, (None, None))}
    shapes = shapes if dynamic else None
    program = reloaded(module, example, size, dynamic_shapes=shapes)
    x = torch.randn(5 if dynamic else 3, 4)
    shape, named = result = program(x, size)
    assert_close(result, module(x, size))
    assert (type(shape), type(named["none"])) == (torch.Size, torch.Size)
    assert type(named) is collections.OrderedDict

    array = x.numpy()
    monkeypatch.delitem(sys.modules, "torch")
    shape, _ = program(array, (2, 2))
    assert type(shape) is tuple and shape == array.shape


Pooling = enum.Enum("Pooling", "MEAN MAX")
Level = enum.IntEnum("Level", "LOW HIGH")
Unit = enum.Enum("Unit", {"METRE": "m", "FOOT": "ft"}, type=str)
Sides = enum.Flag("Sides", "LEFT RIGHT")


@pytest.mark.parametrize(
    ("member", "others"),
    [
        (Pooling.MAX, [Pooling.MEAN, Level.HIGH, 2, "MAX", enum.Enum("Pooling", "MAX").MAX]),
        (Level.HIGH, [Level.LOW, 2]),
        (Unit.FOOT, [Unit.METRE, "ft"]),
        (Sides.LEFT | Sides.RIGHT, [Sides.LEFT, Sides(0)]),
        (Sides(0), [Sides.LEFT, None]),
    ],
)
def test_an_enum_is_fixed_checked_and_returned(member, others, reloaded):
    # The write has the program retraced.
    module = net(lambda m, x, how: (x[0].add_(1) if how["a"][0] is member else x, how["a"][0]))
    program = reloaded(module, torch.ones(2, 2), {"a": [member]})
    result, returned = program(torch.ones(2, 2), how={"a": [member]})
    assert result.tolist() == [2, 2]
    assert returned is member
    for other in others:
        with pytest.raises(OfframpError, match=rf"how.*fixed it at '{type(member).__name__}\."):
            program(torch.ones(2, 2), {"a": [other]})


def test_an_enum_keyword_without_torch(tmp_path):
    module = net(lambda m, x, *, level: (x * level, level)).eval()
    shapes = {"x": {0: Dim("n")}, "level": None}
    args, kwargs = (torch.ones(2),), {"level": Level.HIGH}
    offramp.lower(module, args, kwargs, dynamic_shapes=shapes).save(tmp_path / "m.offramp")
    script = (
        "import enum, sys, numpy, offramp\n"
        "program, x = offramp.load(sys.argv[1]), numpy.ones(3, 'f')\n"
        "print(*program(x, level='Level.HIGH'))\n"
        "print(program(x, level=enum.IntEnum('Level', 'LOW HIGH').HIGH)[0], 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "m.offramp"]
    assert (
        subprocess.check_output(command, text=True) == "[2. 2. 2.] Level.HIGH\n[2. 2. 2.] False\n"
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: object


class Tagged(dict):
    def __init__(self, tag, **fields):
        super().__init__(fields)
        self.tag = tag


pytree.register_constant(Settings)
pytree.register_pytree_node(
    Tagged,
    lambda t: ([t["x"]], t.tag),
    lambda fields, tag: Tagged(tag, x=fields[0]),
    flatten_with_keys_fn=lambda t: ([(pytree.MappingKey("x"), t["x"])], t.tag),
)


def adding(number):
    return lambda x: x + number


@pytest.mark.parametrize(
    ("make", "others"),
    [
        (lambda: 0.5, [3.0, "0.5"]),
        (lambda: 2, [2.0, True]),
        (lambda: frozenset("abc"), [frozenset("ab")]),
        (lambda: (torch.float16, Pooling.MAX), [(torch.int8, Pooling.MAX), (torch.float16, 2)]),
        (lambda: Settings(Path("a")), [Settings(Path("b"))]),
        (lambda: torch.relu, [torch.tanh, np.tanh]),
    ],
)
def test_a_registered_constant_is_checked(make, others, reloaded):
    x = torch.ones(2)
    program = reloaded(net(lambda m, x, settings: (x + 1, settings)), x, Settings(make()))
    assert_close(program(x, Settings(make())), (x + 1, Settings(make())))
    for other in others:
        with pytest.raises(OfframpError, match=r"'settings' must be a \S*Settings that differs"):
            program(x, Settings(other))


def test_digests_see_contents_that_repr_does_not():
    def table(last):
        return np.append(np.zeros(5000), last)

    for make in adding, table, lambda n: torch.from_numpy(table(n)), torch.nn.LeakyReLU:
        assert digest(make(1)) == digest(make(1)) != digest(make(2))


@pytest.mark.parametrize(("tag", "other"), [(["x"], ["y"]), (torch.int8, torch.int16)])
def test_the_context_of_a_registered_mapping_is_checked(tag, other, reloaded):
    x = torch.ones(2)
    program = reloaded(net(lambda m, t: t["x"] * len(str(t.tag))), Tagged(tag, x=x))
    assert_close(program(Tagged(tag, x=x)), x * len(str(tag)))
    with pytest.raises(OfframpError, match="the export fixed the rest"):
        program(Tagged(other, x=x))


def test_the_order_of_a_dict_matters_only_if_the_model_iterates_over_it(reloaded):
    given = {"input": torch.ones(1), "other": torch.zeros(1)}
    turned = dict(reversed(given.items()))
    for by_name in lambda m, d: d["input"] - d["other"], lambda m, d: torch.sub(**d):
        assert reloaded(net(by_name), given)(turned).tolist() == [1]
    for in_order in (
        lambda m, d: torch.cat([*d.values()]),
        lambda m, d: torch.cat([d[key] for key in d]),
        lambda m, d: torch.cat(pytree.tree_leaves(d)),
    ):
        program = reloaded(net(in_order), given)
        assert program(given).tolist() == [1, 0]
        with pytest.raises(OfframpError, match="'d' must have its keys in the exported order"):
            program(turned)
