"""The manual builds, its examples run (see `doc_runner.py`), and it agrees with the product."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from importlib import import_module

import click
import pytest

import doc_runner
from doc_runner import PAGES, ROOT, steps_of
from offramp._tools.cli import main

CONTEXT = click.Context(main)
REFERENCE = {
    "offramp": "api",
    "offramp.sdk": "sdk",
    "offramp.sdk.hookspecs": "hooks",
    "offramp.sdk.ops": "ops",
    "offramp.sdk.kernels": "kernels",
    "offramp.testing": "testing",
    "offramp.transformers": "transformers",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def runs():
    """Each page with code runs by default, and again in the slow tests if it has slow blocks."""
    for page in PAGES:
        marks = {step.mark for step in steps_of(page)}
        if "" in marks:
            yield pytest.param(page, False, id=name_of(page))
        if "slow" in marks:
            yield pytest.param(page, True, id=f"{name_of(page)}-whole", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def reader():
    settings = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, doc_runner.__file__], env=os.environ | settings, **pipes
    ) as process:
        yield process


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(("page", "slow"), list(runs()))
def test_examples_run(page, slow, reader, tmp_path):
    print(json.dumps([str(page), str(tmp_path), slow]), file=reader.stdin, flush=True)
    assert reader.stdout.readline() == "0\n", (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_even_the_code_that_does_not_run_parses(page):
    for step in steps_of(page):
        if step.kind == "python":
            compile(step.text, name_of(page), "exec")
        elif step.kind == "$ offramp":
            name, *args = step.args
            main.get_command(CONTEXT, name).make_parser(CONTEXT).parse_args(args)


@pytest.mark.parametrize("name", main.list_commands(CONTEXT))
def test_the_reference_has_each_command_with_its_options(name):
    parts = re.split(r"^##+ (.*)", (ROOT / "docs/cli.md").read_text(), flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    text = sections[name] + "".join(sections[title] for title in sections if f"`{name}`" in title)
    parameters = main.get_command(CONTEXT, name).params
    real = {flag for p in parameters for flag in p.opts + p.secondary_opts if flag[0] == "-"}
    cells = " ".join(re.findall(r"^\| (`-.*?) \|", text, re.M))
    assert set(re.findall(r"`(-[\w-]+)", cells)) == real - {"--json"}


@pytest.mark.parametrize("module", REFERENCE)
def test_the_reference_has_each_public_name_and_field(module, site):
    page = (site / f"docs/reference/{REFERENCE[module]}.html").read_text()
    parts = re.split(rf'<h\d id="{re.escape(module)}\.(\w+)"', page)
    entries = dict(zip(parts[1::2], parts[2::2], strict=True))
    public = import_module(module)
    assert set(entries) == {name for name in public.__all__ if f"{module}.{name}" not in REFERENCE}
    for name, entry in entries.items():
        if dataclasses.is_dataclass(item := getattr(public, name)):
            fields = {field.name for field in dataclasses.fields(item) if field.name[0] != "_"}
            assert fields <= set(re.findall(r"(\w+): ", re.sub("<[^>]*>", "", entry))), name


def test_the_site_loads_nothing_from_the_network(site):
    loads = re.compile(r'<(?:script|img|link)[^>]* (?:src|href)="(?:https?:)?//[^"]*')
    assert [url for page in site.rglob("*.html") for url in loads.findall(page.read_text())] == []
