"""The manual's Python examples run, each page from top to bottom in a process of its own."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def install(folder):
    """What installing the page's own pyproject.toml would leave for discovery."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {module}" for name, module in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def as_python(line):
    """Runs an `offramp` command in the page's process, and checks the status that it states."""
    _, *args = shlex.split(line, comments=True)
    return f"""
from click.testing import CliRunner
from offramp._cli import main
done = CliRunner().invoke(main, {args!r}, catch_exceptions=False)
print(done.output)
assert done.exit_code == {int("exits with status 1" in line)}, done.output
"""


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/guide.md", "docs/quantization.md", "docs/sdk.md", "docs/debugging.md"),
        pytest.param("docs/deploy.md", marks=pytest.mark.slow),
    ],
)
def test_examples_run(page, tmp_path):
    script = []
    for language, name, code in BLOCK.findall((ROOT / page).read_text()):
        if name:
            (tmp_path / name).write_text(code)
        elif language == "python":
            script.append(code)
        elif language == "sh" and page == "docs/debugging.md":
            script += map(as_python, code.splitlines())
    assert script
    if (tmp_path / "pyproject.toml").exists():
        install(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(script))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
    for page in pages:
        prose = BLOCK.sub("", page.read_text())
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
