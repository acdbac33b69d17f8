"""The `offramp` command, on real files."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import offramp
from offramp._tools.cli import COMMANDS, main
from toy_backend import toy_installed  # noqa: F401


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)

    def forward(self, x):
        return self.second(self.act(self.first(x)))


class Nested(nn.Module):
    def forward(self, pair, scale, *, extra):
        total = (pair[0] - pair[1]) * scale
        return {"file": total, "parts": (total + extra["bias"], None)}


def cli(*args, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), "", catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def error_of(*args, code=1):
    result = cli(*args, code=code)
    assert result.stdout == ""
    assert 1 <= len(result.stderr.splitlines()) <= 2, result.stderr
    return result.stderr


def owners(plan):
    return [partition["backend"] for partition in plan["partitions"]]


def save(module, name, *args, **options):
    """Write NAME.pt2 and NAME.offramp."""
    exported = torch.export.export(module.eval(), args, **options)
    torch.export.save(exported, f"{name}.pt2")
    offramp.lower(exported, backends=["xnnpack"]).save(f"{name}.offramp")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    torch.manual_seed(0)
    net, x = Net(), torch.randn(3, 4)
    save(net, folder / "model", x)
    pair, extra = (torch.ones(2), torch.ones(2)), {"bias": torch.ones(2)}
    save(Nested(), folder / "nested", pair, 2.0, kwargs={"extra": extra})
    np.save(folder / "input.npy", x.numpy())
    return {path.name: path.read_bytes() for path in folder.iterdir()}, net(x).detach().numpy()


@pytest.fixture(autouse=True)
def expected(prepared, tmp_path, monkeypatch):
    """Eager's result for input.npy. Each test starts in a folder with the prepared files."""
    files, result = prepared
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --import adds to it.
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.chdir(tmp_path)
    return result


def assert_holds(path, expected):
    np.testing.assert_allclose(np.load(path), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(command):
    assert ("--json" in cli(command, "--help").stdout) == (command != "generate")
    assert command in cli("--help").stdout


def test_lower_then_run_then_explain(expected):
    Path("model.offramp").unlink()
    printed = cli("lower", "model.pt2").stdout
    assert "Wrote model.offramp" in printed
    assert "float32[3, 2]" in cli("run", "model.offramp", "input.npy", "-o", "y.npy").stdout
    assert_holds("y.npy", expected)
    plan = cli("explain", "model.offramp").stdout
    assert "xnnpack" in plan
    signature, plan = plan.split("\n\n", 1)
    assert "inputs    x: float32[3, 4]\n  outputs   output: float32[3, 2]" in signature
    assert plan in printed


def test_json_results():
    lowered = json.loads(cli("lower", "model.pt2", "-o", "m", "--verify", "--json").stdout)
    assert lowered["bytes"] == Path("m").stat().st_size
    assert owners(lowered["plan"]) == ["xnnpack"]
    assert json.loads(cli("explain", "m", "--json").stdout).items() >= lowered["plan"].items()
    ran = json.loads(cli("run", "m", "input.npy", "--threads", 2, "--json").stdout)
    results = {"output": {"dtype": "float32", "shape": [3, 2]}}
    assert ran == {"output": None, "results": results, "engines": {"xnnpack": "native"}}


def test_json_never_holds_infinity():
    flags = "-b xnnpack --quantize int8 --calibration input.npy --max-error inf --json"
    plan = json.loads(cli("explain", "model.pt2", *flags.split()).stdout)
    assert plan["quantization"]["max_error"] is None


@pytest.mark.parametrize("exclusion", [("--exclude-op", "aten.gelu"), ("--exclude-module", "act")])
def test_exclusions(exclusion, expected):
    plan = json.loads(cli("explain", "model.pt2", *exclusion, "--json").stdout)
    assert owners(plan) == ["xnnpack", "torch", "xnnpack"]
    cli("lower", "model.pt2", *exclusion)
    cli("run", "model.offramp", "input.npy", "-o", "y.npy")
    assert_holds("y.npy", expected)
    assert "gelu" in error_of("lower", "model.pt2", *exclusion, "--no-fallback", "-o", "none")
    assert not Path("none").exists()


def test_a_simulator_runs_only_when_asked(expected):
    cli("lower", "model.pt2", "-b", "enn", "-b", "xnnpack")
    assert "--simulate" in error_of("run", "model.offramp", "input.npy")
    assert (
        "simulator" in cli("run", "model.offramp", "input.npy", "--simulate", "-o", "y.npy").stdout
    )
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-2)


@pytest.mark.parametrize(
    "write",
    [
        lambda file, x: np.save(file, np.asfortranarray(x)),
        lambda file, x: np.save(file, x.astype(">f4")),
        lambda file, x: np.lib.format.write_array(file, x, version=(3, 0)),
        lambda file, x: np.savez(file, x),
        lambda file, x: np.savez_compressed(file, x=np.asfortranarray(x.astype(">f4"))),
    ],
    ids=["fortran", "big-endian", "version-3", "unnamed-npz", "named-compressed-npz"],
)
def test_inputs_as_users_save_them(write, expected):
    with open("données lr=0.1.NPY", "wb") as file:
        write(file, np.load("input.npy"))
    cli("lower", "model.pt2", "-o", "mon modèle [bold].offramp")
    result = cli("run", "mon modèle [bold].offramp", file.name, "-o", "résultat [red].npy")
    assert "résultat [red].npy" in result.stdout
    assert_holds("résultat [red].npy", expected)


@pytest.mark.parametrize(
    "inputs",
    [
        ["a.npy", "b.npy", "c.npy"],
        ["extra.bias=c.npy", "pair.1=b.npy", "pair.0=a.npy"],
        ["pair.0=a.npy", "b.npy", "c.npy"],
        ["some.npz", "b.npy"],
    ],
)
def test_nested_and_keyword_inputs_and_outputs(inputs):
    a, b, c = np.float32([[10, 20], [1, 2], [0.5, 0.25]])
    for name, array in {"a": a, "b": b, "c": c}.items():
        np.save(name, array)
    np.savez("some", **{"extra.bias": c, "pair.0": a})
    cli("run", "nested.offramp", *inputs, "-o", "y.npz")
    results = {name: array.tolist() for name, array in np.load("y.npz").items()}
    assert results == {"file": [18, 36], "parts.0": [18.5, 36.25]}


class Decoder(nn.Module):
    def forward(self, input_ids, decoder_input_ids, attention_mask):
        return input_ids * 100 + decoder_input_ids * 10 + attention_mask


def test_files_go_to_the_inputs_that_they_are_named_after():
    save(Decoder(), "decoder", *(torch.ones(1) for _ in range(3)))

    def run(files, code=0):
        for name, number in files.items():
            np.save(name, np.float32([number]))
        done = cli("run", "decoder.offramp", *(f"{f}.npy" for f in files), "-o", "y.npy", code=code)
        return done.stderr if code else np.load("y.npy").item()

    for files in (
        {"attention_mask": 3, "decoder_input_ids": 2, "input_ids": 1},
        {"Attention Másk": 3, "INPUT-IDS": 1, "decoderInputIds": 2},
        {"val_decoder_input_ids_0": 2, "val_input_ids_0": 1, "mask": 3},
        {"ids": 1, "more": 2, "mask": 3},
        {"input_ids_1": 1, "input_ids_2": 2, "3": 3},
    ):
        assert run(files) == 123, files
    assert "'attention_mask'" in run({"mask": 3, "a": 1, "b": 2}, code=1)
    assert "missing input_ids, decoder_input_ids" in run({"attention_mask": 3}, code=1)
    files = "attention_mask.npy", "decoder_input_ids.npy", "input_ids.npy"
    cli("run", "decoder.offramp", f"input_ids={files[0]}", *files[1:], code=1)


def test_models_with_one_stem_get_a_program_each():
    for name, source in {"m.v1": "model", "m.v2": "nested", "é m.v3.PT2": "model"}.items():
        Path(name).write_bytes(Path(f"{source}.pt2").read_bytes())
        cli("lower", name)
    assert "(x)" in repr(offramp.load("m.v1.offramp"))
    assert "pair" in repr(offramp.load("m.v2.offramp"))
    assert Path("é m.v3.offramp").exists()
    Path("m.v2").rename("model")
    assert "-o" in error_of("lower", "model")


def test_each_output_replaces_its_own_kind_whatever_its_name():
    for _ in range(2):
        cli("lower", "model.pt2", "-o", "program")
        cli("run", "program", "input.npy", "-o", "y.NPZ")
        cli("bench", "program", "--calls", 1, "--trace", "trace", "--html", "page")
        cli("check", "model.pt2", "-b", "toy:wrong=linear", "--reproducer", "node", code=1)
    assert "traceEvents" in json.loads(Path("trace").read_text())


NOISY = """
import atexit, ctypes, os
ctypes.CDLL(None).puts(b"buffered by C")
os.system("echo from a child")
atexit.register(os.write, 1, b"at exit")
"""


def test_native_output_stays_out_of_the_json():
    Path("noisy.py").write_text(NOISY)
    done = in_new_process("run model.offramp input.npy --import noisy --json")
    assert json.loads(done.stdout)["engines"] == {"xnnpack": "native"}
    assert all(words in done.stderr for words in ("buffered by C", "from a child", "at exit"))


def test_explain_writes_the_report():
    assert "Wrote é t.html" in cli("explain", "model.offramp", "--html", "é t.html").stdout
    assert Path("é t.html").read_text("utf-8") == offramp.load("model.offramp").plan.to_html()


def test_compare_gives_each_backends_share_alone():
    command = "explain", "model.pt2", "--compare", "--exclude-op", "aten.gelu"
    rows = {row["backend"]: row for row in json.loads(cli(*command, "--json").stdout)}
    assert rows.keys() == {info.name for info in offramp.backends()} - {"host", "torch"}
    # Two matrix products, and one operation for each element of the GELU.
    products, gelu = 2 * 3 * (4 * 6 + 6 * 2), 3 * 6
    for name, engine in ("xnnpack", "native"), ("enn", "simulator"):
        assert rows[name]["share"] == pytest.approx(products / (products + gelu))
        assert (rows[name]["partitions"], rows[name]["engine"]) == (2, engine)
    assert re.search(r"xnnpack +92.3% +2 +2 +1 +native", cli(*command, "-b", "xnnpack").stdout)


def test_compare_goes_on_past_a_backend_that_fails():
    command = "explain model.pt2 --compare -b enn -b xnnpack --quantize int8-dynamic --json"
    works, fails = json.loads(cli(*command.split()).stdout)
    assert (works["backend"], works["share"]) == ("xnnpack", 1)
    assert "int8-dynamic" in fails["error"]
    assert list(works) == list(fails)
    assert (works["error"], works["options"], fails["share"]) == (None, {}, None)


def test_calibration_comes_from_files_stacks_and_folders():
    calls = np.random.default_rng(0).normal(size=(3, 3, 4)).astype(np.float32)
    Path("mes données").mkdir()
    np.save("stack", np.asfortranarray(calls.astype(">f4")))
    np.savez("mes données/a", x=calls[:2])
    np.save("mes données/b", calls[2])
    Path("mes données/._b.npy").write_text("a file manager's")
    wanted = offramp.lower(
        torch.export.load("model.pt2"),
        backends=["xnnpack"],
        quantize="int8",
        calibration=[(call,) for call in calls],
        max_error=0.1,
    )
    for source in "stack.npy", "mes données":
        flags = "--quantize", "int8", "--calibration", source, "--max-error", 0.1
        assert "Quantized to int8" in cli("lower", "model.pt2", "-b", "xnnpack", *flags).stdout
        assert offramp.load("model.offramp").plan.quantization == wanted.plan.quantization


def test_check_takes_a_program_or_lowers_and_takes_inputs_or_examples():
    for files in [], ["model.offramp"], ["x=input.npy"], ["model.offramp", "input.npy"]:
        assert cli("check", "model.pt2", *files).stdout.startswith("OK")
    np.save("two", np.float32([1, 2]))
    assert json.loads(cli("check", "nested.pt2", *["two.npy"] * 3, "--json").stdout)["ok"]
    assert "simulator" in cli("check", "model.pt2", "-b", "enn", "--simulate").stdout
    torch.manual_seed(1)
    save(Net(), "other", torch.ones(3, 4))
    assert "another model" in cli("check", "model.pt2", "other.offramp", code=1).stdout


def test_check_names_the_wrong_node_and_flags_that_work_round_it():
    model = nn.Sequential()
    for name, layer in {"first": nn.Linear(4, 4), "it's $(odd)": nn.Tanh()}.items():
        model.add_module(name, layer)
    torch.export.save(torch.export.export(model.eval(), (torch.randn(3, 4),)), "odd.pt2")
    command = "check", "odd.pt2", "-b", "toy:wrong=tanh", "--reproducer", "node.pt2"
    printed = cli(*command, code=1).stdout
    assert "aten.tanh" in printed
    flags = shlex.split(printed.partition("On the command line:")[2])
    assert flags == ["--exclude-module", "it's $(odd)"]
    assert cli(*command, *flags).stdout.startswith("OK")
    again = cli("check", "node.pt2", "-b", "toy:wrong=tanh", "--reproducer", "n", "--json", code=1)
    assert json.loads(again.stdout)["node"]["op"] == "aten.tanh.default"


def test_bench_times_given_inputs_and_profiles():
    flags = [
        "--calls",
        "4",
        "--threads",
        "1",
        "--trace",
        "trace.json",
        "--html",
        "report.html",
        "--json",
    ]
    result = json.loads(cli("bench", "model.offramp", "input.npy", *flags).stdout)
    assert (result["calls"], result["threads"], result["made_up"]) == (4, 1, False)
    assert 0 < result["seconds"]["fastest"] <= result["seconds"]["median"]
    assert owners(result["profile"]) == ["xnnpack"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "partition 0: xnnpack" in [event["name"] for event in events]
    assert '"seconds":' in Path("report.html").read_text("utf-8")

    cli("lower", "model.pt2", "-b", "enn")
    assert "--simulate" in error_of("bench", "model.offramp")
    printed = cli("bench", "model.offramp", "--simulate", "--calls", 1, "--profile").stdout
    assert "enn ran on its simulator" in printed
    assert "Partitions, slowest first" in printed


def test_bench_makes_up_inputs_that_fit_and_resets_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2, 4)
            self.position = nn.Buffer(torch.zeros(1, dtype=torch.long))

        def forward(self, tokens, mask, half, count):
            offset = self.table(self.position)  # Out of range by the third call.
            self.position += 1
            return (self.table(tokens) * mask + offset).view(5, -1), half.mul_(2), count + 1

    auto, rows = torch.export.Dim.AUTO, torch.export.Dim("rows", min=40, max=50)
    args = torch.ones(10).long(), torch.ones(10, 4).bool(), torch.ones(44).bfloat16(), 3
    save(Model(), "made", *args, dynamic_shapes=({0: auto}, {0: auto}, {0: rows}, auto))
    result = json.loads(cli("bench", "made.offramp", "--calls", 3, "--profile", "--json").stdout)
    assert result["made_up"]
    assert result["inputs"]["tokens"]["shape"][0] % 5 == 0
    assert result["inputs"]["half"] == {"dtype": "bfloat16", "shape": [40]}
    assert "made-up inputs: pair.0: float32[2]" in cli("bench", "nested.offramp").stdout


def in_new_process(command, *flags):
    command = [sys.executable, *flags, "-m", "offramp", *command.split()]
    return subprocess.run(command, capture_output=True, text=True)


def test_classes_keep_their_field_names_in_a_process_that_lacks_them():
    @dataclasses.dataclass
    class Batch:
        pixels: torch.Tensor
        mask: torch.Tensor | None = None

    class Model(nn.Module):
        def forward(self, batch):
            return Batch(batch.pixels.relu())

    torch.export.register_dataclass(Batch, serialized_type_name="test_cli.Batch")
    offramp.lower(Model().eval(), (Batch(torch.ones(3, 4)),)).save("fields.offramp")
    assert in_new_process("run fields.offramp batch.pixels=input.npy -o y.npz").stderr == ""
    np.testing.assert_equal(dict(np.load("y.npz")), {"pixels": np.load("input.npy").clip(0)})


@pytest.mark.slow
def test_a_transformers_result_needs_its_module_imported():
    from transformers.modeling_outputs import BaseModelOutput

    class Model(nn.Module):
        def forward(self, x):
            return BaseModelOutput(last_hidden_state=x.relu())

    torch.export.save(torch.export.export(Model().eval(), (torch.ones(3, 4),)), "fields.pt2")
    cause, advice = in_new_process("lower fields.pt2").stderr.splitlines()
    assert "transformers.modeling_outputs.BaseModelOutput" in cause
    assert "--import" in advice
    assert in_new_process("lower fields.pt2 --import transformers.modeling_outputs").returncode == 0
    cli("run", "fields.offramp", "input.npy", "-o", "y.npz")
    np.testing.assert_equal(np.load("y.npz")["last_hidden_state"], np.load("input.npy").clip(0))


OPS = """
import torch

print("a word on stdout")
triple = torch.library.custom_op(
    "test_cli::triple", lambda x: x * 3, mutates_args=(), schema="(Tensor x) -> Tensor"
)
triple.register_fake(torch.empty_like)
"""


def test_a_custom_op_comes_from_a_module_in_the_current_folder():
    class Model(nn.Module):
        def forward(self, x):
            return defined["triple"](x)

    exec(OPS, defined := {})
    Path("my_ops.py").write_text(OPS)
    save(Model(), "custom", torch.ones(3, 4))
    # As for the installed script, -P keeps the current folder out of `sys.path`.
    done = in_new_process("run custom.offramp input.npy -o y.npy --import my_ops --json", "-P")
    assert json.loads(done.stdout)["output"] == "y.npy", done.stderr
    assert_holds("y.npy", np.load("input.npy") * 3)


@pytest.mark.parametrize("command", ["lower model.pt2", "run model.offramp input.npy -o y.npy"])
def test_an_interrupted_write_keeps_the_old_file(command, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    Path("y.npy").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", interrupt)
    assert CliRunner().invoke(main, command.split()).exit_code == 130
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_closed_pipe_loses_no_file_and_prints_no_traceback(expected):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "offramp", "run", "model.offramp", "input.npy", "-o", "y.npy"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""
    assert_holds("y.npy", expected)


def test_a_dynamic_integer_comes_from_an_array_of_rank_0():
    class Head(nn.Module):
        def forward(self, x, count):
            return x * count

    shapes = {"x": None, "count": torch.export.Dim.DYNAMIC}
    save(Head(), "head", torch.ones(3, 4), 2, dynamic_shapes=shapes)
    np.save("count", 5)
    cli("run", "head.offramp", "input.npy", "count.npy", "-o", "y.npy")
    assert_holds("y.npy", np.load("input.npy") * 5)


def test_bfloat16_is_not_passed_off_as_integers():
    class Half(nn.Module):
        def forward(self, x):
            return x.bfloat16()

    save(Half(), "half", torch.ones(3, 4))
    assert "bfloat16" in error_of("run", "half.offramp", "input.npy", "-o", "y.npy")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run model.offramp", ["missing", "x", "float32[3, 4]"]),
        ("run model.offramp input.npy input.npy", ["2 arrays", "x"]),
        ("run model.offramp y=input.npy", ["'y'", "x"]),
        ("run model.offramp x=input.npy x=input.npy", ["'x'", "twice"]),
        ("run model.offramp x=misnamed.npz", ["misnamed.npz", ".npy"]),
        ("run model.offramp misnamed.npz", ["'picture'", "x"]),
        ("run model.offramp absent.npy", ["absent.npy", "no such file"]),
        ("run model.offramp absent.npy -o two.npy", ["absent.npy", "no such file"]),
        ("run model.offramp .", ["not a regular file"]),
        ("run model.offramp input.npy --import ops.py", ["module's name", "ops.py"]),
        ("bench model.offramp --import absent_module", ["absent_module"]),
        ("lower model.pt2 -o /dev/null", ["not a regular file"]),
        ("lower model.pt2 -b qnn:soc=SM8650,soc=SM8750", ["'soc'", "twice"]),
        ("run model.offramp double.npy", ["x", "float64", "float32"]),
        ("run model.offramp short.npy", ["x", "2", "3"]),
        ("run model.offramp cut.npy", ["cut.npy"]),
        ("run model.offramp text.csv", ["text.csv", "numpy.save"]),
        ("run model.offramp pickled.npy", ["pickled.npy", "pickle"]),
        ("run model.offramp model.pt2", ["model.pt2", "numbers"]),
        ("run model.pt2 input.npy", ["model.pt2", "offramp lower"]),
        ("run model.offramp input.npy -o input.npy", ["would replace input.npy"]),
        ("run model.offramp x=input.npy -o link.npy", ["would replace input.npy"]),
        ("run model.offramp input.npy -o model.offramp", ["would replace model.offramp"]),
        ("run model.offramp input.npy -o model.pt2", [".npy or .npz"]),
        ("run model.offramp input.npy -o program.npy", ["is an Offramp program"]),
        ("lower model.pt2 -o nested.pt2", [".pt2", ".offramp"]),
        ("lower model.pt2 -o NEW.PT2", [".pt2", ".offramp"]),
        ("lower model.pt2 -o export.offramp", ["is an exported model"]),
        ("lower model.pt2 -o export.pte", ["is an exported model"]),
        ("lower model.pt2 -o text.csv", ["text.csv", "exists"]),
        ("explain model.pt2 --html nested.offramp", [".html"]),
        ("explain model.pt2 --html text.csv", ["text.csv", "exists"]),
        ("bench model.offramp --html weights.pt", [".html"]),
        ("bench model.offramp --trace config.json", ["is a JSON file"]),
        ("check model.pt2 --reproducer nested.pt2", ["is an exported model"]),
        ("conform xnnpack --table README.md", ["is a document"]),
        ("conform xnnpack --results new.npz", [".jsonl"]),
        ("run model.offramp input.npy -o absent/y.npy", ["no folder absent"]),
        ("run nested.offramp two.npy two.npy two.npy -o y.npy", ["2 results", ".npz"]),
        ("lower model.pt2 -o model.pt2", ["would replace model.pt2"]),
        ("lower model.pt2 --import absent_module", ["absent_module"]),
        ("lower text.csv", ["text.csv", "torch.export.save"]),
        ("lower weights.pt", ["weights.pt", "torch.export.save"]),
        ("lower flipped.pt2", ["flipped.pt2", "damaged"]),
        ("lower model.offramp", ["not an exported program"]),
        ("run model.offramp appended.npy", ["appended.npy", "more follows"]),
        ("check model.pt2 long.npy", ["dtype"]),
        ("lower cut.pt2", ["cut.pt2", "cut short"]),
        ("explain text.csv", ["text.csv", "not an Offramp program"]),
        ("explain model.offramp -b xnnpack", ["lowered already"]),
        ("explain model.offramp --compare", ["lowered already"]),
        ("explain model.offramp --html model.offramp", ["would replace model.offramp"]),
        ("explain model.pt2 --html absent/report.html", ["no folder absent"]),
        ("lower model.pt2 -b xnnpack --quantize int3", ["int3", "int8"]),
        ("lower model.pt2 -b xnnpack --quantize int8", ["--calibration"]),
        ("lower model.pt2 --max-error 0.1", ["--max-error", "--quantize"]),
        ("lower model.pt2 --quantize int8 --calibration double.npy", ["double.npy", "float64"]),
        ("lower model.pt2 --quantize int8 --calibration misnamed.npz", ["misnamed.npz", "picture"]),
        ("lower model.pt2 --quantize int8 --calibration input.npy -o input.npy", ["would replace"]),
        ("check model.pt2 model.offramp -b xnnpack", ["lowered already"]),
        ("check model.pt2 absent.offramp", ["absent.offramp"]),
        ("check model.pt2 short.npy", ["x", "2", "3"]),
        ("check model.pt2 nested.offramp", ["pair"]),
        ("check model.offramp model.pt2", ["model.pt2", "offramp lower"]),
        ("check model.pt2 -b enn", ["--simulate"]),
        ("check model.pt2 --reproducer model.pt2", ["would replace model.pt2"]),
        ("bench model.pt2", ["model.pt2", "offramp lower"]),
        ("bench model.offramp double.npy", ["x", "float64", "float32"]),
        ("bench model.offramp input.npy --trace input.npy", ["would replace input.npy"]),
    ],
)
def test_bad_input_is_a_short_error_that_changes_no_file(command, words):
    x = np.load("input.npy")
    for name, array in {"double": np.float64(x), "short": x[:2], "two": x[0, :2]}.items():
        np.save(name, array)
    np.save("pickled", np.array([{}]))
    np.savez("misnamed", picture=x)
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    Path("cut.npy").write_bytes(Path("input.npy").read_bytes()[:-4])
    Path("cut.pt2").write_bytes(Path("model.pt2").read_bytes()[:-100])
    Path("appended.npy").write_bytes(Path("input.npy").read_bytes() * 2)
    np.save("long", np.longdouble(x))
    with zipfile.ZipFile("model.pt2") as archive:
        weight = archive.read("model/data/weights/weight_0")
    Path("flipped.pt2").write_bytes(Path("model.pt2").read_bytes().replace(weight, weight[::-1]))
    Path("text.csv").write_text("1,2,3,4\n")
    Path("link.npy").symlink_to("input.npy")
    Path("program.npy").symlink_to("nested.offramp")
    for name in "export.offramp", "export.pte":
        Path(name).write_bytes(Path("nested.pt2").read_bytes())
    Path("config.json").write_text('{"layers": 2}')
    Path("README.md").write_text("# My model\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    message = error_of(*command.split())
    assert all(word in message for word in words), message
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "command",
    [
        "lower",
        "lower absent.pt2",
        "run model.offramp --threads 0",
        "lower model.pt2 -o folder/",
        "lower model.pt2 -o -",
        "lwoer",
        "--jsno",
        "bench model.offramp --trace t --html ./t",
    ],
)
def test_a_usage_error_points_to_the_help(command):
    assert "--help" in error_of(*command.split(), code=2)


def test_commands_on_saved_programs_import_neither_torch_nor_rich():
    script = """
import sys
from offramp._tools.cli import main
for command in (
    "--help",
    "backends",
    "run model.offramp input.npy",
    "explain model.offramp --html report.html",
    "bench model.offramp --calls 2 --profile --trace trace.json",
):
    main(command.split(), standalone_mode=False)
    assert not {"torch", "rich"} & sys.modules.keys(), command
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_torch_saved_programs_work_and_other_commands_say_what_to_install():
    script = """
import sys
sys.modules["torch"] = None
import pytest
from click.testing import CliRunner
from offramp import OfframpError
from offramp._tools.cli import main
for command in (
    "backends",
    "run model.offramp input.npy",
    "explain model.offramp --html report.html",
    "bench model.offramp --calls 2 --profile",
    "new-backend acme",
):
    result = CliRunner().invoke(main, command.split())
    assert (result.exit_code, result.stderr) == (0, ""), (command, result.output)
for command in "lower model.pt2", "explain model.pt2", "check model.pt2", "conform host":
    result = CliRunner().invoke(main, command.split())
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and "needs PyTorch" in line and "[torch]" in line, line
with pytest.raises(OfframpError, match="offramp.testing needs PyTorch"):
    import offramp.testing
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_terminal_gets_progress_with_the_users_text_as_it_is():
    Path("model.offramp").rename("[bold]model")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "offramp", "run", "[bold]model", "input.npy", "--json"]
    environment = os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1"}
    running = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    # Read while it runs, or a slow run fills the terminal. Its end is an error on Linux.
    with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert b"Running [bold]model" in shown
    assert "results" in json.loads(running.communicate()[0])
