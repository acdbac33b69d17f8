"""Real installs outside the checkout: from wheels, from a git URL, and without torch."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import offramp
from environments import ROOT, Environment, build_wheel, call

PROJECTS = [ROOT, *sorted(ROOT.glob("plugins/*/")), *sorted(ROOT.glob("examples/offramp-*/"))]


def lower_and_run(environment, job):
    """Lower, save and run. Returns the backends that took part."""
    model, given, expected = job
    environment.run("offramp", "lower", model, "-o", "model.offramp")
    environment.run("offramp", "run", "model.offramp", given, "-o", "result.npy")
    np.testing.assert_allclose(np.load(environment.folder / "result.npy"), expected, atol=1e-5)
    plan = json.loads(environment.run("offramp", "explain", "model.offramp", "--json"))
    return [partition["backend"] for partition in plan["partitions"]]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    generated = shutil.ignore_patterns("__pycache__", "lib")
    for name in ("core", "plugins/xnnpack"):
        shutil.copytree(ROOT / name, folder / name, ignore=generated)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message", "Sources")
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(144, 5)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    np.save(folder / "x.npy", x.numpy())
    return folder / "model.pt2", folder / "x.npy", model(x).detach().numpy()


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """Wheels of the core and XNNPACK, each built from its sdist."""
    folder = tmp_path_factory.mktemp("wheels")
    for project in (repository, repository / "plugins/xnnpack"):
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project)
    return folder


def test_from_wheels_the_core_alone_and_then_with_a_plugin(wheels, job, tmp_path):
    environment = Environment(tmp_path)

    environment.install("--find-links", wheels, "offramp")
    assert list(environment.backends()) == ["host", "torch"]
    assert "torch" in lower_and_run(environment, job)
    environment.run("offramp", "new-backend", "acme")
    assert (tmp_path / "offramp-acme/src/offramp_acme/visitors.py").is_file()

    environment.install("--find-links", wheels, "offramp-xnnpack")
    assert list(environment.backends()) == ["host", "torch", "xnnpack"]
    assert lower_and_run(environment, job) == ["xnnpack"]


def test_from_a_git_url(repository, job, tmp_path):
    environment = Environment(tmp_path)
    url = f"git+{repository.as_uri()}"
    environment.install(url, f"{url}#subdirectory=plugins/xnnpack")

    where = environment.run("python", "-c", "import offramp; print(offramp.__file__)")
    assert Path(where.strip()).is_relative_to(tmp_path)
    golden = ROOT / "tests/golden/v1-xnnpack.offramp"
    assert "xnnpack" in environment.run("offramp", "explain", golden)
    environment.run(
        "python", "-c", "from offramp_xnnpack import selftest; selftest.tested_library()"
    )


def test_the_xnnpack_wheel_has_its_libraries_their_notices_and_a_platform_tag(wheels):
    (path,) = wheels.glob("offramp_xnnpack-*.whl")
    assert not path.name.endswith("-any.whl")
    with zipfile.ZipFile(path) as wheel:
        assert sum(name.startswith("offramp_xnnpack/lib/") for name in wheel.namelist()) == 3
        (notices,) = (wheel.read(name) for name in wheel.namelist() if "/licenses/" in name)
    assert all(name in notices for name in (b"ExecuTorch", b"XNNPACK", b"pthreadpool", b"cpuinfo"))


WITHOUT_TORCH = """
import importlib.util, pydoc
import offramp
from offramp import *

assert importlib.util.find_spec("torch") is None
assert all(hasattr(offramp, name) for name in dir(offramp))
assert "Needs PyTorch" in pydoc.plain(pydoc.render_doc(offramp))
for function in lower, partition, check, to_pte:
    try:
        function(None)
    except OfframpError as error:
        print(error)
"""
# The golden files have a `torch` partition, so here they load but cannot be called.
LOAD_GOLDEN = """
import sys
import offramp

for stem in sys.argv[1:]:
    program = offramp.load(f"{stem}.offramp", simulate=True)
    print(*sorted({part.backend for part in program.plan.partitions} - {"host", "torch"}))
"""


def test_a_server_install_is_small_and_runs_resnet50_without_torch(wheels, tmp_path):
    """The dependencies come from the package index, as a user's do."""
    server = Environment(tmp_path, borrow=False)
    server.pip("install", "--no-compile", *wheels.glob("*.whl"))
    server.pip("check")
    # The limits are 15 packages and 150 MB. A user's environment also has pip, setuptools and
    # bytecode, which take 52 MB.
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    assert len(list(site.glob("*.dist-info"))) + 2 <= 15
    assert sum(path.stat().st_size for path in site.rglob("*")) / 2**20 + 52 <= 150

    resnet = transformers.ResNetModel(transformers.ResNetConfig()).eval()
    model = torch.nn.Sequential(resnet.embedder, *resnet.encoder.stages, resnet.pooler).eval()
    x = torch.randn(1, 3, 32, 32)
    program = offramp.lower(model, (x,), backends=["xnnpack"], verify=False)
    assert [partition.backend for partition in program.plan.partitions] == ["xnnpack"]
    program.save(tmp_path / "resnet50.offramp")
    np.save(tmp_path / "x.npy", x.numpy())
    server.run("offramp", "run", "resnet50.offramp", "x.npy", "-o", "y.npy")
    expected = model(x).detach().numpy()
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4 * expected.max())
    assert "xnnpack" in server.run("offramp", "explain", "resnet50.offramp")

    errors = server.run("python", "-c", WITHOUT_TORCH).splitlines()
    assert len(errors) == 4
    assert all("pip install '.[torch]'" in error for error in errors)

    others = ["enn", "mps", "qnn"]
    built = (build_wheel(ROOT / "plugins" / name, tmp_path / "others") for name in others)
    server.pip("install", "--no-compile", *built)
    stems = (ROOT / f"tests/golden/v1-{name}" for name in [*others, "xnnpack"])
    assert server.run("python", "-c", LOAD_GOLDEN, *stems).split() == [*others, "xnnpack"]
    assert server.backends().keys() == {"host", "torch", "xnnpack", *others}
    assert not list(site.glob("torch*"))


@pytest.mark.parametrize("project", PROJECTS, ids=["core", *(path.name for path in PROJECTS[1:])])
def test_a_wheel_holds_one_typed_package(project, tmp_path):
    with zipfile.ZipFile(build_wheel(project, tmp_path)) as wheel:
        files = wheel.namelist()
    (package,) = {file.partition("/")[0] for file in files if ".dist-info/" not in file}
    assert f"{package}/py.typed" in files
