"""The scaffold and both example packages, really installed, with faulty plugins beside them."""

import json
import re
import shutil

import pytest

from environments import ROOT, Environment, build_wheel

SCAFFOLD = "Zoë's plugins/acme npu"
EXAMPLES = ["offramp-onnxruntime", "offramp-extension", "offramp-int8"]

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{package}"
version = "1.0"

[project.entry-points."offramp.backends.{api}"]
{name} = "{module}"
"""
HOOK = """
import sys
from offramp.sdk import Backend, hookimpl

@hookimpl
def offramp_backend():
    {}
"""
TWIN = HOOK.format('return Backend("twin")')
# distribution: its version of the API, its backend's name, and its module's source
FAULTY = {
    "bad-import": ("v1", "broken", "import a_missing_library"),
    "bad-hook": ("v1", "raiser", HOOK.format('raise RuntimeError("no licence")')),
    "bad-exit": ("v1", "quitter", HOOK.format('sys.exit("no driver")')),
    "bad-spelling": ("v1", "misspelt", TWIN.replace("offramp_backend", "offramp_bakend")),
    "bad-api": ("v2", "future", "import os; os._exit(9)"),
    "twin-a": ("v1", "twin", TWIN),
    "twin-b": ("v1", "twin", TWIN),
}
# backend: the package, the cause and the way out, as its report must give them
FAULTS = {
    "broken": ["bad-import", "a_missing_library", "update it"],
    "raiser": ["bad-hook", "no licence", "update it"],
    "quitter": ["bad-exit", "no driver", "update it"],
    "misspelt": ["bad-spelling", "offramp_bakend", "update it"],
    "future": ["bad-api", "offramp.backends.v2", "install matching releases"],
    "twin": ["twin-a and twin-b", "'twin'", "uninstall"],
}


def write_faulty(package, folder):
    api, name, source = FAULTY[package]
    module = package.replace("-", "_")
    (folder / module).mkdir(parents=True)
    (folder / module / "__init__.py").write_text(source)
    text = PYPROJECT.format(package=package, api=api, name=name, module=module)
    (folder / "pyproject.toml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    environment = Environment(folder)
    projects = [ROOT, ROOT / "plugins/xnnpack"]
    projects += [shutil.copytree(ROOT / "examples" / name, folder / name) for name in EXAMPLES]
    projects += [write_faulty(package, folder / package) for package in FAULTY]
    environment.install(*(build_wheel(project, folder / "wheels") for project in projects))
    environment.run("offramp", "new-backend", "acme-npu", "--dir", SCAFFOLD)
    environment.install(f"{folder / SCAFFOLD}[test]")
    return environment


def test_the_listing_tells_the_good_from_the_faulty(environment):
    listed = environment.backends()
    working = [name for name, backend in listed.items() if backend["can_run"]]
    assert working == ["acme-npu", "host", "onnxruntime", "torch", "xnnpack"]
    assert listed.keys() == {*working, "int8", *FAULTS}
    assert listed["acme-npu"]["options"] == {"fuse_relu": True}
    assert listed["xnnpack"]["extensions"] == ["offramp-extension"]

    text = environment.run("offramp", "backends")
    for name, words in FAULTS.items():
        assert all(word in listed[name]["reason"] for word in words), listed[name]
        assert listed[name]["reason"] in text


@pytest.mark.parametrize("name", FAULTS)
def test_asking_for_a_faulty_one_is_a_one_line_error(environment, name):
    done = environment.attempt("offramp", "conform", name)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert all(word in line for word in FAULTS[name]), line


@pytest.mark.parametrize(
    ("name", "words"),
    [("acme_npu", "already a backend named 'acme-npu'"), ("extension", "would replace")],
)
def test_a_new_backend_cannot_displace_an_installed_package(environment, name, words):
    done = environment.attempt("offramp", "new-backend", name)
    assert done.returncode == 1
    assert words in done.stderr


def test_each_good_one_runs_a_model_and_so_does_the_default(environment):
    readme = (environment.folder / SCAFFOLD / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    script = f"""{example}
owners = []
for backends in (None, ["acme-npu"], ["onnxruntime"]):
    offramp.lower(model, (x,), backends=backends).save("model.offramp")
    program = offramp.load("model.offramp")
    torch.testing.assert_close(program(x), model(x))
    owners.append([partition.backend for partition in program.plan.partitions])
import json
print(json.dumps(owners))
"""
    done = environment.attempt("python", "-c", script)
    assert done.returncode == 0, done.stderr
    owners = json.loads(done.stdout.splitlines()[-1])
    assert owners == [["xnnpack"], ["acme-npu", "host"], ["onnxruntime"]]
    assert all(f"leaving out the backend {name!r}" in done.stderr for name in FAULTS)


@pytest.mark.parametrize("project", [SCAFFOLD, *EXAMPLES], ids=["scaffold", *EXAMPLES])
def test_a_package_passes_its_own_tests(environment, project):
    summary = environment.run("python", "-m", "pytest", "-q", cwd=environment.folder / project)
    assert "skipped" not in summary


@pytest.mark.slow
def test_the_scaffold_passes_the_whole_conformance_kit(environment):
    environment.run("offramp", "conform", "acme-npu", "--all")
