"""The plan's text and data, `check`, `export_native` and the commands, with several methods."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, reloaded
from offramp import Example, OfframpError
from offramp._plugin import discovery
from offramp._tools.cli import main
from toy_backend import toy_installed  # noqa: F401

ROWS = ({0: Dim("rows", max=9)},)


class Memory(nn.Module):
    """`encode` writes a buffer that `decode` only reads."""

    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.register_buffer("memory", torch.ones(8))

    def encode(self, x):
        self.memory.copy_(self.shared(x).sum(0))
        return x * 2

    def decode(self, query):
        return self.head(self.shared(query) * self.memory)


class Calls(nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x):
        return getattr(self.model, self.name)(x)


def exports_of(model):
    return {
        name: torch.export.export(Calls(model, name).eval(), (randn(3, 8),), dynamic_shapes=shapes)
        for name, shapes in (("encode", ROWS), ("decode", None))
    }


@pytest.fixture(scope="module")
def lowered():
    torch.manual_seed(0)
    model = Memory().eval()
    methods = {
        "encode": Example((randn(3, 8),), dynamic_shapes=ROWS),
        "decode": Example((randn(1, 8),)),
    }
    options = {"sizes": {"rows": (2, 4)}, "place": {"head": "torch"}, "simulate": True}
    program = offramp.lower(model, methods=methods, backends=["enn", "xnnpack"], **options)
    return model, reloaded(program, simulate=True)


def test_the_plan_shows_each_variant_with_its_shares(lowered):
    plan = lowered[1].plan
    data, lines = plan.to_dict(), [" ".join(line.split()) for line in str(plan).splitlines()]
    variants = [(v["method"], v["sizes"], next(iter(v["shares"]))) for v in data["variants"]]
    assert variants == [
        ("encode", {"rows": 2}, "enn"),
        ("encode", {"rows": 4}, "enn"),
        ("encode", {}, "xnnpack"),
        ("decode", {}, "enn"),
    ]
    for variant in data["variants"]:
        assert sum(variant["shares"].values()) == pytest.approx(1)
        own = [data["partitions"][i] for i in variant["partitions"]]
        assert all((p["method"], p["sizes"]) == (variant["method"], variant["sizes"]) for p in own)
    assert lines[lines.index("Methods:") + 2].startswith("encode[rows=4] enn ")
    assert lines[lines.index("Placed:") + 1] == "linear in head: placed on torch by place="
    assert [v["method"] for v in plan.methods["decode"].to_dict()["variants"]] == ["decode"]


def test_a_profile_goes_with_the_plans_that_have_its_variant(lowered):
    program = lowered[1]
    profile = program.methods["encode"].profile(randn(4, 8))
    assert str(profile).startswith("Profile of encode[rows=4]: ")
    for plan in program.plan, program.methods["encode"].plan:
        assert '"seconds"' in plan.to_html(profile=profile)
    with pytest.raises(OfframpError, match="another plan"):
        program.methods["decode"].plan.to_html(profile=profile)


@pytest.mark.parametrize(("rows", "engine"), [(4, "simulator"), (5, "native")])
def test_check_takes_the_variant_that_the_call_takes(lowered, rows, engine):
    model, program = lowered
    report = offramp.check(model, program, (randn(rows, 8),), method="encode")
    assert (report.ok, report.engine) == (True, engine)
    assert model.memory.tolist() == program.get_state()["memory"].tolist() == [1] * 8
    other = offramp.check(Memory().eval(), program, (randn(rows, 8),), method="encode")
    assert other.cause == "another model"


def test_check_knows_of_shared_state_and_of_placed_nodes(lowered):
    model, program = lowered
    query = (randn(1, 8),)
    assert offramp.check(model, program, query, method="decode")
    assert offramp.check(Memory().eval(), program, query, method="decode").cause == "another model"
    # Only the simulator's float16 rounding is left, and the placed layer has no part in it.
    report = offramp.check(model, program, query, method="decode", tolerance=0)
    assert report.cause == "rounding"
    assert report.node is None or report.node.module != "head"
    program.methods["encode"](randn(2, 8))
    report = offramp.check(model, program, query, method="decode")
    program.reset()
    assert report.cause == "state"
    assert "memory" in report.detail
    for wrong in None, "nothing":
        with pytest.raises(OfframpError, match="it has encode, decode"):
            offramp.check(model, program, query, method=wrong)


def test_check_takes_a_dict_of_exports():
    exports, x = exports_of(Memory()), (randn(3, 8),)
    program = offramp.lower(exports, backends=["xnnpack"], sizes={"rows": [3]})
    for name in exports:
        assert offramp.check(exports, program, x, method=name)
    other = exports_of(Memory())
    assert offramp.check(other, program, x, method="encode").cause == "another model"
    with pytest.raises(OfframpError, match="has no method 'decode'"):
        offramp.check({"encode": exports["encode"]}, program, x, method="decode")


def test_check_follows_a_python_branch_at_size_one():
    def made():
        return net(lambda m, x: m.fc(x) if x.shape[0] > 1 else -m.fc(x), fc=nn.Linear(4, 4)).eval()

    model = made()
    program = offramp.lower(model, (randn(3, 4),), dynamic_shapes=ROWS, backends=["xnnpack"])
    assert offramp.check(model, program, (randn(1, 4),))
    assert offramp.check(made(), program, (randn(1, 4),)).cause == "another model"


@pytest.mark.parametrize("sizes", [[4], [2, 4]])
@pytest.mark.parametrize("exported", [False, True])
def test_check_names_a_wrong_op_in_a_static_variant_and_on_a_placed_module(
    exported, sizes, tmp_path
):
    wave = net(lambda m, x: (x + x).cos())
    model = nn.ModuleDict({"step": nn.Sequential(nn.Linear(8, 8), wave)}).eval()
    x, methods = (randn(4, 8),), {"step": Example((randn(3, 8),), dynamic_shapes=ROWS)}
    if exported:
        model, methods = {"step": torch.export.export(model["step"], x, dynamic_shapes=ROWS)}, None
    program = offramp.lower(
        model,
        methods=methods,
        backends=["xnnpack", offramp.backend("toy", wrong="cos")],
        sizes={"rows": sizes},
        place={"1" if exported else "step.1": "toy"},
    )
    report = offramp.check(model, program, x, reproducer=tmp_path / "node.pt2")
    assert (report.cause, report.backend, report.node.name) == ("wrong op", "toy", "cos")


def test_native_files_are_named_after_their_method_and_sizes(tmp_path):
    if not discovery.plugin("qnn").availability().stand_in:
        pytest.skip("needs the QNN SDK")
    model = net(lambda m, x: m.part(x), part=net(lambda m, x: m.fc(x), fc=nn.Linear(8, 8))).eval()
    methods = {"part.fc": Example((randn(3, 8),), dynamic_shapes=ROWS)}
    options = {"methods": methods, "sizes": {"rows": (2, 4)}, "verify": False}
    paths = offramp.lower(model, (randn(3, 8),), backends=["qnn"], **options).export_native(
        tmp_path
    )
    assert sorted(paths) == sorted(tmp_path.iterdir())
    assert {path.name.partition("partition0-qnn")[0] for path in paths} == {
        "",
        "part-fc-rows2-",
        "part-fc-rows4-",
    }


def cli(*args, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("methods"), Memory().eval()
    for name, exported in exports_of(model).items():
        torch.export.save(exported, folder / f"{name}.pt2")
    np.save(folder / "x.npy", randn(3, 8).numpy())
    (folder / "about.json").write_text('{"labels": ["cat", "dog"]}')
    return folder, model


@pytest.fixture
def model(saved, monkeypatch):
    monkeypatch.chdir(saved[0])
    return saved[1]


BOTH = "lower", "encode=encode.pt2", "decode=decode.pt2", "-o", "both.offramp"


def test_the_commands_take_methods_sizes_and_metadata(model):
    metadata = "--metadata", "about.json", "--metadata", "rate=16000", "--metadata", "name=a=b"
    cli(*BOTH, "-b", "enn", "--size", "x:0=3,6", "--place", "model.head=torch", *metadata)
    data = json.loads(cli("explain", "both.offramp", "--json"))
    assert data["metadata"] == {"labels": ["cat", "dog"], "rate": 16000, "name": "a=b"}
    assert [v["inputs"][0]["shape"] for v in data["methods"]["encode"]] == [[3, 8], [6, 8]]
    text = cli("explain", "both.offramp", "--method", "decode")
    assert "outputs   output: float32[3, 3]" in text
    assert 'labels: ["cat", "dog"]' in text
    assert "placed on torch" in text
    assert "encode" not in text

    cli("run", "both.offramp", "x.npy", "--method", "decode", "--simulate", "-o", "y.npy")
    expected = model.decode(torch.from_numpy(np.load("x.npy"))).detach()
    assert_close(torch.from_numpy(np.load("y.npy")), expected, 5e-3)
    timing = "--simulate", "--calls", 1, "--json", "--html", "page.html"
    timed = json.loads(cli("bench", "both.offramp", "--method", "encode", *timing))
    assert (timed["inputs"]["x"]["shape"], list(timed["sizes"].values())) == ([3, 8], [3])
    assert "OK" in cli("check", "decode.pt2", "both.offramp", "--method", "decode", "--simulate")
    for command in "run", "bench":
        assert "encode, decode. Choose one with --method" in cli(command, "both.offramp", code=1)


def test_calibration_is_given_by_method_and_layers_stay_in_float(model):
    data = "--calibration", "encode=x.npy", "--calibration", "decode=x.npy"
    options = "-b", "xnnpack", "--quantize", "int8", "--keep-float", "model.head", "--json"
    plan = json.loads(cli(*BOTH, *options, *data))["plan"]
    assert [variant["quantization"]["layers"] for variant in plan["variants"]] == [1, 1]
    assert "which method" in cli(*BOTH, *options, "--calibration", "x.npy", code=1)


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ([*BOTH, "--size", "x:1=4"], 1, "the model has x:0"),
        ([*BOTH, "--size", "x:0=four"], 2, "whole numbers"),
        ([*BOTH, "--place", "head"], 2, "MODULE=BACKEND"),
        ([*BOTH, "--metadata", "x.npy"], 2, "not KEY=VALUE or a JSON file"),
        ([*BOTH, "--max-length", "8"], 2, "is for hf:NAME"),
        (["lower", "hf:a/b", "encode.pt2"], 2, "no other model"),
        (BOTH[:3], 2, "name the output"),
        (["lower", "encode.pt2", "decode.pt2"], 2, "Name each"),
        (["lower", "a=absent.pt2"], 2, "does not exist"),
    ],
)
def test_mistakes_in_the_new_options_are_named(model, args, code, message):
    assert message in cli(*args, code=code)


@torch.no_grad()
def test_lower_takes_a_hugging_face_model_and_writes_a_folder(tmp_path):
    import transformers

    import offramp.transformers

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 50}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    original = transformers.GPT2LMHeadModel(config).eval()
    original.save_pretrained(tmp_path / "gpt")
    (tmp_path / "out").mkdir()
    options = "-o", f"{tmp_path}/out/", "--max-length", 16, "-b", "xnnpack", "--json"
    result = json.loads(cli("lower", f"hf:{tmp_path}/gpt", *options))
    assert "xnnpack" in result["plan"]["backends"]
    ids = torch.tensor([[3, 1, 4]])
    assert_close(offramp.transformers.load(tmp_path / "out")(ids).logits, original(ids).logits)
