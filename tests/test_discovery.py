"""Faulty plugins, laid out as installed distributions, are each reported and stop no other."""

import json
import os
import subprocess
import sys

import pytest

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
    "twin": ["acme-twin-a and acme-twin-b", "uninstall"],
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with all of PACKAGES installed."""
    site = tmp_path_factory.mktemp("site")
    for package, (group, name, source) in PACKAGES.items():
        module = package.replace("-", "_")
        (site / f"{module}.py").write_text(source.replace("NAME", name))
        metadata = site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n"
        )
        (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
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
    assert all(listed[name]["can_run"] for name in ("good", "host", "torch", "xnnpack"))
    assert listed["good"]["package"] == "acme-good"
    assert listed["good"]["options"]["cores"] == 1


def test_the_text_listing_tells_them_apart(python):
    lines = python("-m", "offramp", "backends").stdout.splitlines()
    status = dict(line.split(maxsplit=1) for line in lines if not line.startswith(" "))
    assert status["good"] == "runs here (acme-good 1.0)"
    assert status["broken"] == "does not load (acme-broken)"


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


def test_options_on_the_command_line_take_their_declared_types(python):
    script = """
from offramp._cli.options import parse_backend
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
    assert done.stdout.split() == ["xnnpack"]
    assert "acme-extension" in done.stderr
    assert "no luck" in done.stderr
    assert all(f"leaving out the backend {name!r}" in done.stderr for name in (*FAULTS, "late"))
