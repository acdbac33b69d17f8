"""Files that an earlier release saved still open and give eager's results."""

from pathlib import Path

import numpy as np
import pytest

import offramp
from fake_programs import read_table

GOLDEN = Path(__file__).parents[1] / "golden"
FILES = sorted(GOLDEN.glob("v1-*.offramp"))


def test_every_bundled_backend_has_one():
    assert {path.stem.split("-")[1] for path in FILES} == {"xnnpack", "qnn", "mps", "enn"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path):
    backend = path.stem.split("-")[1]
    program, saved = offramp.load(path, simulate=True), np.load(path.with_suffix(".npz"))
    assert {"host", backend, "torch"} == {part.backend for part in program.plan.partitions}
    (info,) = (info for info in offramp.backends() if info.name == backend)
    if not (info.can_run or info.stand_in):
        pytest.skip(info.reason)
    results = program(saved["image"], token=saved["token"])
    tolerance = 5e-3 if "int8" in path.stem or backend == "qnn" else 1e-5
    for name in ("scores", "gamma"):
        np.testing.assert_allclose(results[name], saved[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "versions"),
    [("v1-xnnpack", (1, 1)), ("v1-xnnpack-payload2", (1, 2)), ("v2-xnnpack-strides", (2, 2))],
)
def test_each_format_and_payload_version_has_one(name, versions):
    table, _ = read_table(GOLDEN / f"{name}.offramp")
    delegates = [step.delegate for step in table.main.steps]
    assert {(table.version, d.payload_version) for d in delegates if d.backend == "xnnpack"} == {
        versions
    }


def test_version_2_keeps_its_input_checks():
    path = GOLDEN / "v2-xnnpack-strides.offramp"
    program, saved = offramp.load(path), np.load(path.with_suffix(".npz"))
    x = saved["x"]
    np.testing.assert_allclose(program(x, x), saved["result"], atol=1e-5, rtol=0)
    with pytest.raises(offramp.InputError, match="strides"):
        program(*[np.asfortranarray(x)] * 2)
    with pytest.raises(offramp.InputError, match="one tensor as both"):
        program(x, x + 1)


METHODS = GOLDEN / "v2-enn-methods.offramp"


def test_version_2_keeps_methods_variants_state_and_metadata():
    program, saved = offramp.load(METHODS, simulate=True), np.load(METHODS.with_suffix(".npz"))
    encode, decode = program.methods["encode"], program.methods["decode"]
    assert read_table(METHODS)[0].version == 2
    assert program.metadata == {"labels": ["chat", "hérisson"]}
    assert encode.variants == [{"rows": 2}, {"rows": 4}, {}, {"rows": 1}]
    assert encode.ranges == {"rows": (0, 8)}
    assert encode.inputs == [offramp.TensorSpec("x", "float32", ("rows", 4))]
    assert [part.backend for part in encode.plan.partitions] == ["enn"] * 2 + ["xnnpack"] * 2
    for rows in range(1, 6):
        np.testing.assert_allclose(encode(saved["x"][:rows]), saved[f"rows{rows}"], atol=1e-5)
    np.testing.assert_allclose(decode(saved["x"][:1]), saved["decoded"], atol=1e-5)
    np.testing.assert_allclose(program.get_state()["memory"], saved["memory"], atol=1e-5)
