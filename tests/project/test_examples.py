"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, example, *arguments):
    command = [sys.executable, "-X", "importtime", EXAMPLES / example, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_resnet_sees_the_cat(tmp_path):
    printed = run(tmp_path, "classify_photo.py").stdout
    assert "xnnpack" in printed
    assert re.search(r"resnet50.offramp:\n.*% .*\bcat\b", printed)
    assert float(re.search(r"difference from eager: (\S+)", printed)[1]) < 1e-4
