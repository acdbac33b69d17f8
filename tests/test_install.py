"""The core and a plugin, really installed outside the checkout, do the main job."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment that borrows this one's packages, all but Offramp's own."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "offramp" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (site,) = folder.glob("venv/lib/python*/site-packages")
        (site / "borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, program, *args):
        return call(self.folder / "venv/bin" / program, *args, cwd=self.folder)

    def install(self, *args):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *args)

    def backends(self):
        return [
            backend["name"] for backend in json.loads(self.run("offramp", "backends", "--json"))
        ]

    def do_the_main_job(self, job):
        """Lower, save and run. Returns the backends that took part."""
        model, given, expected = job
        self.run("offramp", "lower", model, "-o", "model.offramp")
        self.run("offramp", "run", "model.offramp", given, "-o", "result.npy")
        np.testing.assert_allclose(np.load(self.folder / "result.npy"), expected, atol=1e-5)
        plan = json.loads(self.run("offramp", "explain", "model.offramp", "--json"))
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
    assert environment.backends() == ["host", "torch"]
    assert "torch" in environment.do_the_main_job(job)

    environment.install("--find-links", wheels, "offramp-xnnpack")
    assert environment.backends() == ["host", "torch", "xnnpack"]
    assert environment.do_the_main_job(job) == ["xnnpack"]


def test_from_a_git_url(repository, job, tmp_path):
    environment = Environment(tmp_path)
    url = f"git+{repository.as_uri()}"
    environment.install(url, f"{url}#subdirectory=plugins/xnnpack")

    where = environment.run("python", "-c", "import offramp; print(offramp.__file__)")
    assert Path(where.strip()).is_relative_to(tmp_path)
    assert environment.do_the_main_job(job) == ["xnnpack"]
