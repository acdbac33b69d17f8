"""The conformance kit: tests any installed backend against eager PyTorch.

`docs/conformance.md` is the guide.
"""

from offramp._extras import require_torch
from offramp.testing._results import Report, Result
from offramp.testing._run import assert_conforms, conform, operators, run_options

require_torch("offramp.testing")

__all__ = ["Report", "Result", "assert_conforms", "conform", "operators", "run_options"]
