"""The kit's grids for ops on integers."""

import pytest

import offramp
from offramp.sdk import Builder
from offramp.testing import conform
from offramp.testing._catalog import samples_of
from offramp.testing._quantized import QuantizedTrial


@pytest.mark.parametrize(
    "backend",
    ["xnnpack", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qnn", "mps", "enn"))],
)
def test_bundled_backends(backend):
    report = conform(backend, ["quantized.*"])
    report.assert_ok()
    assert report.counts(backend)["delegated"] > 25


@pytest.mark.parametrize(("grid", "by_scheme"), [("conv", True), ("pt2e", False)])
def test_a_lost_bias_is_wrong_and_a_group_in_float_is_refused(grid, by_scheme, monkeypatch):
    trial = QuantizedTrial([samples_of(f"quantized.{grid}")["2"]], by_scheme)
    backend, honest = offramp.backend("xnnpack"), Builder.integer_bias
    assert trial.run(backend)[0].outcome == "delegated"

    monkeypatch.setattr(Builder, "integer_bias", lambda self, _, *rest: honest(self, None, *rest))
    (finding,) = trial.run(backend)
    assert finding.outcome == "wrong" and ("quantize='int8'" in finding.detail) == by_scheme

    monkeypatch.setattr(Builder, "integer_bias", lambda self, *_: self.refuse("no room"))
    (finding,) = trial.run(backend)
    assert finding.outcome == "refused" and "ran in float: no room" in finding.detail


def test_a_backend_without_schemes_refuses():
    trial = QuantizedTrial([samples_of("quantized.linear")["0"]], by_scheme=True)
    assert trial.run(offramp.backend("host"))[0][:2] == (
        "refused",
        "the backend declares no scheme",
    )
