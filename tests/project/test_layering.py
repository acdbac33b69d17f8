"""The core names no vendor, and the contracts that `make lint` checks can fail."""

import graphlib
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import grimp
import pytest

from environments import ROOT

VENDORS = re.compile(
    r"xnn|qnn|qualcomm|snapdragon|hexagon|samsung|exynos|mpsgraph|onnx|openvino"
    r"|(?<![a-z])(apple|enn|htp|metal|mps)(?![a-z])",
    re.IGNORECASE,
)
CORE = "The core imports no plugin and no vendor's library"
SDK_ONLY = "Plugins import only the SDK, and no torch"
APART = "Plugins do not import each other"
STAGES = "Each stage imports only earlier ones"
LAYERS = "Each layer imports only lower ones"
NO_TORCH = "The runtime and its dependencies import no torch"


def test_the_core_names_no_vendor():
    files = [path for path in ROOT.glob("core/**/*.*") if "__pycache__" not in path.parts]
    assert len(files) > 100
    found = {path: VENDORS.search(path.read_text("utf-8")) for path in files}
    assert not {path: match[0] for path, match in found.items() if match}


def broken_contracts(sources):
    command = [Path(sysconfig.get_path("scripts"), "lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(sources), "COLUMNS": "200"}
    command += ["--config", ROOT / "pyproject.toml"]
    done = subprocess.run(command, cwd=sources, env=environment, capture_output=True, text=True)
    broken = re.findall(r"^(.*) BROKEN", done.stdout, re.MULTILINE)
    assert done.returncode == bool(broken), done.stdout + done.stderr
    return broken


@pytest.mark.parametrize(
    ("file", "statement", "contracts"),
    [
        ("offramp/_api.py", "import math", []),
        ("offramp/_api.py", "import offramp_qnn", [CORE]),
        ("offramp/_tools/cli/run.py", "import onnxruntime", [CORE]),
        ("offramp_mps/runtime.py", "from offramp._ir import graph", [SDK_ONLY]),
        ("offramp_extension/__init__.py", "from offramp import lower", [SDK_ONLY]),
        ("offramp_onnxruntime/runtime.py", "import torch.nn", [SDK_ONLY]),
        ("offramp_extension/__init__.py", "from offramp_xnnpack import binding", [APART]),
        ("offramp/_format/codec.py", "import torch", [NO_TORCH]),
        ("offramp/_runtime/session.py", "import offramp._compiler.options", [NO_TORCH, LAYERS]),
        ("offramp/_compiler/passes/clamps.py", "import offramp._compiler.link", [STAGES]),
    ],
)
def test_a_planted_import_breaks_its_contract(file, statement, contracts, tmp_path):
    for pattern in ("core/src", "plugins/*/src", "examples/*/src"):
        for folder in ROOT.glob(pattern):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(folder, tmp_path, ignore=ignore, dirs_exist_ok=True)
    (tmp_path / file).write_text(f"{(tmp_path / file).read_text('utf-8')}{statement}\n", "utf-8")
    assert broken_contracts(tmp_path) == contracts


def test_no_module_imports_itself_in_a_cycle():
    """Imports inside functions count, and so do those for annotations."""
    graph = grimp.build_graph("offramp", cache_dir=None)
    # The top-level package only re-exports, on first use.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    del imports["offramp"]
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_pytorchs_private_modules_are_used_in_one_package():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|check\b)|from torch\S* import _|\._schema\b")
    lines = {
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in ROOT.glob("core/**/*.py")
        if "_torch_internals" not in path.parts
        for line in path.read_text("utf-8").splitlines()
        if private.search(re.sub(r'".*"|`.*`|#.*|torch\.ops\.\S*', "", line))
    }
    assert not lines
