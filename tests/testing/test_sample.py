"""A seeded sample of the conformance kit on each bundled backend. `make conform` runs it all."""

import offramp
from offramp.testing import conform, operators

RUNNABLE = {info.name for info in offramp.backends() if info.can_run or info.stand_in}


def test_a_seeded_sample_is_right_everywhere():
    backends = [name for name in ("xnnpack", "qnn", "mps", "enn") if name in RUNNABLE]
    report = conform(backends, operators(pick=40, seed=0), samples=3, seed=0)
    report.assert_ok()
    assert all(report.delegated(backend) for backend in backends)
