"""What `offramp new-backend` writes and refuses. `test_outside_packages.py` installs the result."""

import errno
import json
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from environments import ROOT, call
from offramp._tools.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_backend(*args):
    return CliRunner().invoke(main, ["new-backend", *args], catch_exceptions=False)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(*args, words):
    before = contents(Path())
    result = new_backend(*args)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert words in line
    assert contents(Path()) == before


@pytest.mark.parametrize(
    ("name", "distribution", "package"),
    [
        ("a", "offramp-a", "offramp_a"),
        ("acme-npu2", "offramp-acme-npu2", "offramp_acme_npu2"),
        ("acme_npu", "offramp-acme-npu", "offramp_acme_npu"),
        ("package", "offramp-package", "offramp_package"),
        ("w" * 40, "offramp-" + "w" * 40, "offramp_" + "w" * 40),
    ],
)
def test_the_package_has_its_names_and_passes_ruff(name, distribution, package, tmp_path):
    said = json.loads(new_backend(name, "--json").stdout)
    folder = tmp_path / distribution
    assert (said["name"], said["distribution"], said["package"]) == (name, distribution, package)
    assert Path(said["directory"]) == folder
    written = {path for path in folder.rglob("*") if path.is_file()}
    assert {folder / file for file in said["files"]} == written
    assert folder / "src" / package / "py.typed" in written

    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["name"] == distribution
    assert project["entry-points"] == {"offramp.backends.v1": {name: package}}
    assert "offramp" not in str([project["dependencies"], project["optional-dependencies"]])

    rules = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]["select"]
    call(sys.executable, "-m", "ruff", "check", "--select", ",".join(rules), cwd=folder)
    call(sys.executable, "-m", "ruff", "format", "--check", cwd=folder)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *(
            (name, "lower-case")
            for name in [
                *("", "Acme", "2acme", "acmé", "acme npu", "acme.npu", "acme:npu", "acme\n"),
                *("-acme", "acme-", "acme_", "_acme", "acme--npu", "acme-_npu"),
                *("../acme", "a/b", "/acme", 'ac"me', "ac'me", "$name"),
            ]
        ),
        ("a" * 41, "at most 40"),
        ("class", "keyword"),
        ("offramp", "leave out 'offramp'"),
        ("offramp_acme", "leave out 'offramp'"),
        ("host", "already a backend named 'host'"),
        ("torch", "already a backend named 'torch'"),
        ("xnnpack", "already a backend named 'xnnpack'"),
    ],
)
def test_a_bad_name_is_refused(name, words):
    assert_refused("--dir", "new", "--", name, words=words)


@pytest.mark.parametrize("place", ["new", "new/and/deep", "empty", "link", "empty/../new", "."])
def test_any_new_or_empty_folder_will_do(place):
    if place != ".":
        Path("empty").mkdir()
        Path("link").symlink_to("empty")
    assert new_backend("acme", "--dir", place).exit_code == 0
    assert Path(place, "pyproject.toml").is_file()


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    new_backend("acme", "--dir=~/acme")
    assert Path("home/acme/pyproject.toml").is_file()


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("full", "is not empty"),
        ("hidden", "is not empty"),
        ("full/README.md", "README.md is in the way"),
        ("full/README.md/below", "README.md is in the way"),
        ("loop", "loop is in the way"),
        ("new/" + "x" * 300, "cannot write in"),
    ],
)
def test_a_place_that_is_taken_is_refused(place, words):
    Path("full").mkdir()
    Path("full/README.md").write_text("mine")
    Path("hidden/.git").mkdir(parents=True)
    Path("loop").symlink_to("loop")
    assert_refused("acme", "--dir", place, words=words)


def fail_to_open(monkeypatch, name, error):
    def failing(path, mode="r", *args, **kwargs):
        if path.name == name and "r" not in mode:
            raise error
        return original(path, mode, *args, **kwargs)

    original = Path.open
    monkeypatch.setattr(Path, "open", failing)


@pytest.mark.parametrize("place", ["new/and/deep", "empty"])
@pytest.mark.parametrize(
    ("file", "error"),
    [
        ("README.md", OSError(errno.EACCES, "Permission denied")),
        ("test_backend.py", OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_a_failed_write_leaves_nothing(place, file, error, monkeypatch):
    Path("empty").mkdir()
    fail_to_open(monkeypatch, file, error)
    assert_refused("acme", "--dir", place, words=error.strerror)


def test_an_interrupted_write_leaves_nothing(monkeypatch):
    fail_to_open(monkeypatch, "visitors.py", KeyboardInterrupt)
    assert new_backend("acme").exit_code == 130
    assert not contents(Path())


def test_the_printed_commands_are_quoted(tmp_path):
    place = "Zoë's $HOME; [new] plugin"
    lines = new_backend("acme", "--dir", place).stdout.splitlines()
    change, install = lines[-4:-2]
    assert call("sh", "-c", f"{change} && pwd") == f"{tmp_path / place}\n"
    assert install.strip() == "pip install -e '.[test]'"
    assert shlex.split(lines[-1]) == ["offramp", "conform", "acme"]
