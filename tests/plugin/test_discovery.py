"""Faulty plugins, laid out as installed distributions, are each reported and stop no other."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from environments import call
from offramp._plugin import metadata

WORKING = """
from dataclasses import dataclass
from typing import Literal
from offramp.sdk import Availability, Backend, hookimpl, ops, register_node_visitor, visitors_in

@dataclass(frozen=True)
class Options:
    chip: str | None = None
    cores: int = 1
    scale: float = 1.0
    half: bool = False
    bits: Literal[4, 8] = 8

@register_node_visitor
def permute(node: ops.Permute, graph):
    graph.add("PERMUTE", [node.input], [node.output], axes=node.axes)

@hookimpl
def offramp_backend():
    return Backend("NAME", options=Options)

@hookimpl
def offramp_node_visitors():
    return visitors_in(__name__)
"""
MISSPELT = WORKING.replace("offramp_node_visitors", "offramp_node_visiters")
UNLUCKY = WORKING.replace("options=Options", "availability=lambda: 1 / 0")
UNMARKED = WORKING.replace("@hookimpl\ndef offramp_node", "def offramp_node")
VAGUE = WORKING.replace("options=Options", "availability=lambda: True")
UNSAVEABLE = WORKING.replace("scale: float = 1.0", "scale: complex = 1j")
CLASSLESS = WORKING.replace("options=Options", "options=dict")
V1 = "offramp.backends.v1"

# distribution: its entry point's group and name, and its module's source
PACKAGES = {
    "acme-good": (V1, "good", WORKING),
    "acme-broken": (V1, "broken", "import a_library_that_is_missing"),
    "acme-quitter": (V1, "quitter", "raise SystemExit(3)"),
    "acme-future": ("offramp.backends.v2", "future", "import os; os._exit(9)"),
    "acme-misspelt": (V1, "misspelt", MISSPELT),
    "acme-misnamed": (V1, "misnamed", WORKING.replace("NAME", "another")),
    "acme-unlucky": (V1, "unlucky", UNLUCKY),
    "acme-late": (V1, "late", WORKING.replace("visitors_in(__name__)", "visitors_in('gone')")),
    "acme-unmarked": (V1, "unmarked", UNMARKED),
    "acme-vague": (V1, "vague", VAGUE),
    "acme-unsaveable": (V1, "unsaveable", UNSAVEABLE),
    "acme-classless": (V1, "classless", CLASSLESS),
    "acme-chatty": (V1, "chatty", f"print('Welcome!')\n{WORKING}"),
    "acme-usurper": (V1, "host", WORKING),
    "acme-twin-a": (V1, "twin", WORKING),
    "acme-twin-b": (V1, "twin", WORKING),
    "acme-extension": ("offramp.extensions.v1", "good", "raise RuntimeError('no luck')"),
}
# backend: what its report must say
FAULTS = {
    "broken": ["acme-broken", "a_library_that_is_missing"],
    "quitter": ["acme-quitter", "SystemExit"],
    "future": ["acme-future", "offramp.backends.v2", "offramp.backends.v1"],
    "misspelt": ["acme-misspelt", "offramp_node_visiters"],
    "misnamed": ["acme-misnamed", "'misnamed'"],
    "unlucky": ["acme-unlucky", "ZeroDivisionError"],
    "unmarked": ["acme-unmarked", "offramp_node_visitors", "@hookimpl"],
    "vague": ["acme-vague", "Availability", "True"],
    "unsaveable": ["'scale'", "1j"],
    "classless": ["acme-classless", "dataclass"],
    "twin": ["acme-twin-a and acme-twin-b", "uninstall"],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for package, (group, name, source) in PACKAGES.items():
        module = package.replace("-", "_")
        (site / f"{module}.py").write_text(source.replace("NAME", name))
        info = site / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    return site


@pytest.fixture(scope="module")
def python(site):
    """Runs Python with all of PACKAGES installed."""
    environment = os.environ | {"PYTHONPATH": str(site)}
    return lambda *args: subprocess.run(
        [sys.executable, *args], env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def listed(python):
    done = python("-m", "offramp", "backends", "--json")
    assert done.returncode == 0, done.stderr
    return {backend["name"]: backend for backend in json.loads(done.stdout)}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_plugin_is_listed_with_its_fault(listed, name):
    assert not listed[name]["can_run"]
    for words in FAULTS[name]:
        assert words in listed[name]["reason"]


def test_the_others_are_listed_as_working(listed):
    assert all(listed[name]["can_run"] for name in ("good", "chatty", "host", "torch", "xnnpack"))
    assert listed["good"]["package"] == "acme-good"
    assert listed["good"]["options"]["cores"] == 1
    assert listed["host"]["package"] == "offramp"


def test_the_text_listing_tells_them_apart(python):
    done = python("-m", "offramp", "backends")
    lines = done.stdout.splitlines()
    status = dict(line.split(maxsplit=1) for line in lines if not line.startswith(" "))
    assert status["good"] == "runs here (acme-good 1.0)"
    assert status["broken"] == "does not load (acme-broken)"
    assert "extended by: acme-extension" in done.stdout
    assert "ignoring acme-usurper: the name 'host' is built in" in done.stderr


def test_a_damaged_list_of_entry_points_is_named(site, tmp_path, monkeypatch):
    copy = shutil.copytree(site / "acme_good-1.0.dist-info", tmp_path / "acme_good-1.0.dist-info")
    (copy / "entry_points.txt").write_text(f"[{V1}]\ngo")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(match="the entry points of acme-good are damaged; reinstall it"):
        assert "xnnpack" in [entry.name for entry in metadata.entry_points()]


@pytest.mark.parametrize(
    "statement",
    [
        "import offramp",
        "from offramp._tools.cli import main; main(['backends'], standalone_mode=False)",
    ],
    ids=["import", "listing"],
)
def test_importing_and_listing_need_neither_torch_nor_numpy(statement):
    script = f"{statement}; import sys; print('loaded:', *sys.modules)"
    loaded = call(sys.executable, "-c", script).partition("loaded:")[2].split()
    assert "offramp" in loaded
    assert not {"torch", "numpy", "rich", "flatbuffers"}.intersection(loaded)


def test_a_package_that_is_on_the_path_twice_counts_once(site, tmp_path):
    copy = shutil.copytree(site / "acme_good-1.0.dist-info", tmp_path / "acme_good-2.0.dist-info")
    (copy / "METADATA").write_text("Metadata-Version: 2.1\nName: Acme_Good\nVersion: 2.0\n")
    script = f"""
import sys, offramp
sys.path[:0] = {[str(tmp_path), str(site)]!r}
print("found:", *(backend.version for backend in offramp.backends() if backend.name == "good"))
"""
    assert call(sys.executable, "-c", script).endswith("found: 2.0\n")


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("broken", FAULTS["broken"]),
        ("future", FAULTS["future"]),
        ("twin", FAULTS["twin"]),
        ("xnpack", ["'xnpack'", "good", "xnnpack"]),
        ("good:core=2", ["'core'", "chip, cores, scale, half, bits"]),
        ("good:cores=many", ["'cores'", "int", "'many'"]),
        ("good:bits=3", ["'bits'", "4, 8"]),
        ("good:half", ["good:half=VALUE"]),
    ],
)
def test_asking_for_what_cannot_be_had_is_a_one_line_error(python, backend, words):
    done = python("-m", "offramp", "explain", __file__, "--backend", backend)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize("choice", [["--backend", "chatty"], []])
def test_what_a_plugin_prints_stays_out_of_the_json(python, tmp_path, choice):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(3),)), path)
    done = python("-m", "offramp", "explain", path, *choice, "--json")
    assert json.loads(done.stdout)["partitions"], done.stderr
    assert "Welcome!" in done.stderr


def test_options_on_the_command_line_take_their_declared_types(python):
    script = """
from offramp._tools.cli.options import parse_backend
print(parse_backend("good:chip=9955,cores=4,scale=1e-2,half=True,bits=4").options)
print(parse_backend("good:chip=none").options.chip is None)
"""
    assert python("-c", script).stdout.splitlines() == [
        "Options(chip='9955', cores=4, scale=0.01, half=True, bits=4)",
        "True",
    ]


def test_lowering_goes_on_beside_faulty_plugins(python):
    script = """
import offramp, torch
model, x = torch.nn.Linear(4, 3).eval(), torch.randn(2, 4)
program = offramp.lower(model, (x,))
torch.testing.assert_close(program(x), model(x))
print(*[partition.backend for partition in program.plan.partitions])
offramp.partition(model, (x,), backends=["good"])
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "xnnpack"
    assert "acme-extension" in done.stderr
    assert "no luck" in done.stderr
    assert all(f"leaving out the backend {name!r}" in done.stderr for name in (*FAULTS, "late"))
