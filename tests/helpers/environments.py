"""Clean environments, for tests of real installs."""

import contextlib
import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import hatchling.build

ROOT = Path(__file__).parents[2]


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(project, folder):
    """Build the project's wheel in this process, which is faster than `python -m build`."""
    with contextlib.chdir(project):
        return folder / hatchling.build.build_wheel(str(folder))


class Environment:
    """A new virtual environment. With `borrow`, it sees this one's packages except Offramp's."""

    def __init__(self, folder, borrow=True):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        if not borrow:
            return
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "offramp" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (site,) = folder.glob("venv/lib/python*/site-packages")
        (site / "borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, program, *args, cwd=None):
        """The output of a program that must succeed."""
        return call(self.folder / "venv/bin" / program, *args, cwd=cwd or self.folder)

    def attempt(self, program, *args):
        command = [self.folder / "venv/bin" / program, *args]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def pip(self, *args):
        """Run this environment's pip on the new one, which then needs no pip of its own."""
        return call(sys.executable, "-m", "pip", "--python", self.folder / "venv/bin/python", *args)

    def install(self, *args):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *args)

    def backends(self):
        """What `offramp backends` says, by name."""
        listed = json.loads(self.run("offramp", "backends", "--json"))
        return {backend["name"]: backend for backend in listed}
