"""The calling convention of real exports, after a save and a load."""

import collections
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import offramp
from cases import net
from offramp import OfframpError
from support import as_module, assert_close

Bounds = collections.namedtuple("Bounds", "lowest highest")


@pytest.fixture
def reloaded(tmp_path):
    def lower_save_load(module, *args, **options):
        offramp.lower(module.eval(), args, backends=[], **options).save(tmp_path / "m.offramp")
        return offramp.load(tmp_path / "m.offramp")

    return lower_save_load


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[1] / "docs" / "calling.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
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
