"""The core and a plugin, really installed outside the checkout, do the main job."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from environments import ROOT, Environment, build_wheel, call

PROJECTS = [ROOT, *sorted(ROOT.glob("plugins/*/")), *sorted(ROOT.glob("examples/offramp-*/"))]


def do_the_main_job(environment, job):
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
    for name in ("core", "plugins/xnnpack"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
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


def test_from_wheels_the_core_alone_and_then_with_a_plugin(repository, job, tmp_path):
    wheels = tmp_path / "wheels"
    for project in (repository, repository / "plugins/xnnpack"):
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, project)
    environment = Environment(tmp_path)

    environment.install("--find-links", wheels, "offramp")
    assert list(environment.backends()) == ["host", "torch"]
    assert "torch" in do_the_main_job(environment, job)
    environment.run("offramp", "new-backend", "acme")
    assert (tmp_path / "offramp-acme/src/offramp_acme/visitors.py").is_file()

    environment.install("--find-links", wheels, "offramp-xnnpack")
    assert list(environment.backends()) == ["host", "torch", "xnnpack"]
    assert do_the_main_job(environment, job) == ["xnnpack"]


def test_from_a_git_url(repository, job, tmp_path):
    environment = Environment(tmp_path)
    url = f"git+{repository.as_uri()}"
    environment.install(url, f"{url}#subdirectory=plugins/xnnpack")

    where = environment.run("python", "-c", "import offramp; print(offramp.__file__)")
    assert Path(where.strip()).is_relative_to(tmp_path)
    assert do_the_main_job(environment, job) == ["xnnpack"]


@pytest.mark.parametrize("project", PROJECTS, ids=["core", *(path.name for path in PROJECTS[1:])])
def test_a_wheel_holds_one_typed_package(project, tmp_path):
    with zipfile.ZipFile(build_wheel(project, tmp_path)) as wheel:
        files = wheel.namelist()
    (package,) = {file.partition("/")[0] for file in files if ".dist-info/" not in file}
    assert f"{package}/py.typed" in files
