"""Whole models, in the simulator."""

from pathlib import Path

import pytest
import torch

import lowering_checks
import offramp
from cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    lowering_checks.run_case(name, ["enn"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50", "convnext_tiny", "minilm"])
def test_reference_model_is_one_partition(name):
    from benchmarks.reference_models import MODELS

    model, args = MODELS[name]()
    program = offramp.lower(model, args, backends=["enn"], fallback=False, simulate=True)
    assert [partition.backend for partition in program.plan.partitions].count("enn") == 1
    with torch.no_grad():
        lowering_checks.assert_close(program(*args), model(*args))


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = Path(__file__).parents[1].joinpath("README.md").read_text()
    exec(readme.split("```python\n")[1].split("```")[0], {})
    assert offramp.load("model.offramp").plan.partitions[0].backend == "enn"
