"""Scenarios: small models that are called several times, each group aimed at one kind of fault."""

from collections.abc import Callable

from offramp.testing._grids.base import Samples
from offramp.testing._scenarios import calls, floats, fusion, integers

SCENARIOS: dict[str, Callable[[], Samples]] = {
    "int64": integers.int64,
    "bad_index": integers.bad_index,
    "dynamic": calls.dynamic,
    "state": calls.state,
    "aliasing": calls.aliasing,
    "half": floats.half,
    "long_sums": floats.long_sums,
    "float_range": floats.float_range,
    "fusion": fusion.fusion,
}
