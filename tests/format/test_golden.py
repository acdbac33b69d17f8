"""Files that an earlier release saved still open and give eager's results."""

from pathlib import Path

import numpy as np
import pytest

import offramp

FILES = sorted(Path(__file__).parents[1].joinpath("golden").glob("*.offramp"))


def test_every_bundled_backend_has_one():
    assert {path.stem.split("-")[1] for path in FILES} == {"xnnpack", "qnn", "mps", "enn"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path):
    _, backend, *scheme = path.stem.split("-")
    program, saved = offramp.load(path, simulate=True), np.load(path.with_suffix(".npz"))
    assert {"host", backend, "torch"} == {part.backend for part in program.plan.partitions}
    (info,) = (info for info in offramp.backends() if info.name == backend)
    if not (info.can_run or info.stand_in):
        pytest.skip(info.reason)
    results = program(saved["image"], token=saved["token"])
    tolerance = 5e-3 if scheme or backend == "qnn" else 1e-5
    for name in ("scores", "gamma"):
        np.testing.assert_allclose(results[name], saved[name], atol=tolerance, rtol=0)
