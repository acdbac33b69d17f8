"""The command reads a .pt2 without running code from it, unless `--allow-pickle` says so."""

import collections
import dataclasses
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from offramp._tools.cli import main

GRAPH = "models/model.json"
# Each change to a file below only makes this folder.
MARK = "ran"
CODE = f"__import__('os').mkdir('{MARK}')"


class Mark:
    def __reduce__(self):
        return os.mkdir, (MARK,)


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.offset = torch.ones(2)

    def forward(self, x, mode):
        return super().forward(x) + self.offset


def cli(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def members():
    shapes = {0: Dim.DYNAMIC}, None
    exported = torch.export.export(Net().eval(), (torch.ones(3, 2), "a"), dynamic_shapes=shapes)
    torch.export.save(exported, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write(members):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, contents in members.items():
            archive.writestr(f"m/{name}", contents)


def saved(item):
    torch.save(item, file := io.BytesIO())
    return file.getvalue()


def pickled(members, group, path_name, contents):
    name = f"data/{group}/model_{group}_config.json"
    config = json.loads(members[name])
    config["config"]["extra"] = {
        "path_name": path_name,
        "is_param": False,
        "use_pickle": True,
        "tensor_meta": None,
    }
    return {name: json.dumps(config), f"data/{group}/{path_name}": contents}


PICKLES = {
    "inputs": lambda m: {"data/sample_inputs/model.pt": saved(((torch.ones(3, 2), Mark()), {}))},
    "weight": lambda m: pickled(m, "weights", "weight_9", saved(Mark())),
    "constant": lambda m: pickled(m, "constants", "tensor_9", saved(Mark())),
    "object": lambda m: pickled(m, "constants", "opaque_obj_9", pickle.dumps(Mark())),
    "legacy-weights": lambda m: {"data/weights/model.pt": saved({"weight": Mark()})},
    "legacy-constants": lambda m: {"data/constants/model.pt": saved({"offset": Mark()})},
}


@pytest.mark.parametrize("change", PICKLES.values(), ids=PICKLES)
def test_a_pickle_runs_only_with_the_flag(change, members, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    write(members | change(members))
    for command in "explain", "lower", "check":
        done = cli(command, "m.pt2")
        assert done.exit_code == 1
        assert "--allow-pickle" in done.stderr
        assert not Path(MARK).exists()
    CliRunner().invoke(main, ["explain", "m.pt2", "--allow-pickle"])
    assert Path(MARK).exists()


def quoted(text, times):
    for _ in range(times):
        text = json.dumps(text)[1:-1]
    return text


ENUM = quoted('[{"__enum__": true, "fqn": "this:s", "name": "a"}]', 2)
TEXTS = {
    "size": ('"expr_str": "', f'"expr_str": "{CODE} or '),
    "string-in-size": ('"expr_str": "Symbol(', '"expr_str": "Max(\'print(1)\') + Symbol('),
    "guard": ('"guards_code": [', f'"guards_code": ["{CODE}"'),
    "method-in-guard": ('"guards_code": [', '"guards_code": ["(0 or L[0].backward)()"'),
    "input": ('"name": "x"', f'"name": "x={CODE}"'),
    "argument": ('"forward_arg_names": ["x", "mode', f'"forward_arg_names": ["x", "mode={CODE}'),
    "parameter": ('"parameter_name": "bias', '"parameter_name": "bias\\"'),
    "fixed-string": ('"as_string": "a', f'"as_string": "a\' + {CODE} + \''),
    "function": ("torch.ops.aten.linear.default", "torch.os.mkdir"),
    "enum": (quoted('"context": "[]"', 1), quoted('"context": "', 1) + ENUM + '\\"'),
}


@pytest.mark.parametrize("change", TEXTS.values(), ids=TEXTS)
def test_text_that_pytorch_would_evaluate_needs_the_flag(change, members):
    old, new = (text.encode() for text in change)
    assert old in members[GRAPH]
    write(members | {GRAPH: members[GRAPH].replace(old, new)})
    done = cli("check", "m.pt2")
    assert done.exit_code == 1
    assert "--allow-pickle" in done.stderr
    assert not Path(MARK).exists()


def test_other_models_and_compiled_code_in_the_archive_are_not_loaded(members):
    others = {
        "models/other.json": members[GRAPH],
        "data/sample_inputs/other.pt": saved((Mark(),)),
        "data/aotinductor/model/model.so": b"",
    }
    write(members | others)
    assert cli("check", "m.pt2").stdout.startswith("OK")
    assert not Path(MARK).exists()


@dataclasses.dataclass
class Batch:
    pixels: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")


def test_ordinary_exports_need_no_flag():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({"it's é": nn.Linear(2, 2)})
            self.count = nn.Buffer(torch.zeros(2))

        def forward(self, batch, pair, target, mode, extra):
            x = self.layers["it's é"](batch.pixels)
            if x.shape[0] * 0.5 > 1.2 and x.shape[0] % 2 == 0:
                x = x[::2] * x.shape[0] ** 0.5 + max(x.shape[0], 3)
            with torch.no_grad():
                self.count += pair.first + extra["a b"]
            y = torch.cond(target.sum() > 0, torch.sin, torch.cos, (pair.second,))
            return {"x": torch.einsum("ij,j->i", x, y), "found": target[target > 0].sum()}

    torch.export.register_dataclass(Batch, serialized_type_name="test_pt2.Batch")
    pytree._register_namedtuple(Pair, serialized_type_name="test_pt2.Pair")
    args = Batch(torch.randn(4, 2)), Pair(torch.randn(2), torch.randn(2)), torch.randn(3), "sum"
    shapes = torch.export.ShapesCollection()
    shapes[args[0].pixels] = {0: Dim.AUTO}
    kwargs = {"extra": {"a b": torch.randn(2)}}
    exported = torch.export.export(Model().eval(), args, kwargs, dynamic_shapes=shapes)
    torch.export.save(exported, "m.pt2")
    for command in "explain", "lower":
        done = cli(command, "m.pt2")
        assert done.exit_code == 0, done.stderr
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
