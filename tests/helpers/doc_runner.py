"""Follows a page of the manual as a reader would, from top to bottom, in an empty folder.

| block | what happens |
|---|---|
| any with `title="PATH"` | It becomes that file. With `title="add to PATH"`, it is appended. |
| `diff` with a title | It edits that file. A line `@@` separates its hunks. |
| `python` | It runs, and shares its names with the page's blocks since the last `pip install`. |
| `sh` | `offramp`, `cd` and `pip install -e` run; `python` and `pytest` too, after a file. |

A command must succeed, unless its comment says "exits with status 1". Before a block, a line
`<!-- not run: WHY -->` leaves it out, and `<!-- slow -->` leaves it to the slow tests. Outside
`docs/`, commands are meant for a clone of the repository, and do not run. An example is installed
before its README is followed.

As a script, this imports torch once, and then follows each page that stdin names in a fork.
"""

import gc
import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATTERNS = "README.md", "docs/**/*.md", "plugins/*/README.md", "examples/*/README.md"
PAGES = [page for pattern in _PATTERNS for page in sorted(ROOT.glob(pattern))]
_BLOCK = re.compile(
    r'^(?:<!-- (slow|not run)[^\n]*-->\n)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```', re.S | re.M
)


@dataclass(frozen=True)
class Step:
    """`kind` is a block's language, or "$" and a program. `mark` is "slow" or "not run"."""

    kind: str
    text: str
    line: int
    mark: str = ""
    title: str = ""

    @property
    def args(self):
        return shlex.split(self.text, comments=True)[1:]


def steps_of(page):
    text, steps = page.read_text("utf-8"), []
    if page.is_relative_to(ROOT / "examples"):
        steps.append(Step("$ pip", shlex.join(["pip", "install", "-e", str(page.parent)]), 0))
    for block in _BLOCK.finditer(text):
        mark, language, title, code = block.groups("")
        line = text.count("\n", 0, block.start(4)) + 1
        if title or language == "python":
            steps.append(Step(language, code, line, mark, title))
        elif language == "sh":
            for number, command in enumerate(code.splitlines(), line):
                kind = "$ " + command.partition(" ")[0]
                runs = command.startswith(("offramp ", "cd ", "pip install -e "))
                runs |= kind in ("$ pytest", "$ python") and any(step.title for step in steps)
                runs &= page.is_relative_to(ROOT / "docs")
                steps.append(Step(kind, command, number, mark if runs else "not run"))
    return steps


def forked(function, *args):
    """The exit status of a call in a process of its own."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        function(*args)
        status = 0
    except SystemExit as stop:
        status = int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def command(step):
    if step.kind == "$ python":
        sys.argv = step.args
        runpy.run_path(step.args[0], run_name="__main__")
    else:
        sys.argv = [step.kind[2:], *step.args]
        runpy.run_module(sys.argv[0], run_name="__main__")


def install(step, site):
    """A real editable install, into a folder that only this page and its children see."""
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *step.args, *flags], check=True)
    paths = [str(site), *(line for f in site.glob("*.pth") for line in f.read_text().splitlines())]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    importlib.invalidate_caches()
    # A reader starts Python after installing, but this process has already listed the plugins.
    importlib.import_module("offramp._plugin.discovery")._entry_points.cache_clear()


def edit(step):
    path = Path(step.title.removeprefix("add to "))
    if step.kind == "diff":
        text = path.read_text()
        for hunk in step.text.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] or x for x in lines if x[0] != other) for other in "+-")
            assert text.count(old) == 1, f"{path} must have this once:\n{old}"
            text = text.replace(old, new)
    elif step.title.startswith("add to "):
        text = f"{path.read_text()}\n\n{step.text}"
    else:
        text = step.text
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()


def session(page, steps):
    names = {"__name__": "__main__"}
    for step in steps:
        if step.title:
            edit(step)
        elif step.kind == "python":
            exec(compile("\n" * (step.line - 1) + step.text, page, "exec"), names)
        else:
            print(f"$ {step.text}")
            status = forked(command, step)
            assert status == int("exits with status 1" in step.text), f"{page}:{step.line}"


def follow(page, folder, slow):
    os.chdir(folder)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.path[0] = ""
    sys.dont_write_bytecode = True
    pending = []
    for step in steps_of(Path(page)):
        if step.mark == "not run" or (step.mark == "slow" and not slow):
            continue
        if step.kind not in ("$ pip", "$ cd"):
            pending.append(step)
            continue
        assert forked(session, page, pending) == 0
        pending = []
        if step.kind == "$ cd":
            os.chdir(*step.args)
        else:
            install(step, Path(folder, "site"))
    session(page, pending)


if __name__ == "__main__":
    import torch

    # The first export imports much of torch. A thread pool would not survive the forks.
    torch.set_num_threads(1)
    # `torch.manual_seed` would seed the GPU's generator too, and Metal does not survive a fork.
    torch.default_generator.manual_seed(0)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    for module in "offramp._api", "pytest", "torch.export.pt2_archive._package":
        importlib.import_module(module)
    gc.freeze()
    for request in sys.stdin:
        print(forked(follow, *json.loads(request)), flush=True)
