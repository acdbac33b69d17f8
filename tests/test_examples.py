"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(example, folder):
    command = [sys.executable, EXAMPLES / example]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_resnet_sees_the_cat(tmp_path):
    printed = output_of("classify_photo.py", tmp_path)
    assert "xnnpack" in printed
    assert re.search(r"resnet50.offramp:\n.*% .*\bcat\b", printed)
    assert float(re.search(r"difference from eager: (\S+)", printed)[1]) < 1e-4


def test_language_model_gives_eagers_tokens(tmp_path):
    printed = output_of("continue_text.py", tmp_path)
    assert "xnnpack" in printed
    assert "The same tokens as eager: yes" in printed
