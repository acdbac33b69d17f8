"""Describes the library and the CPU's features, for `offramp conform --report`."""

import os
import sys

from offramp.sdk import EngineError
from offramp_xnnpack import binding, selftest

# NumPy's names for the features by which XNNPACK chooses its kernels.
_FEATURES = (
    *("SSE41", "AVX", "F16C", "FMA3", "AVX2", "AVX512F", "AVX512_SKX", "AVX512VBMI"),
    *("AVX512VNNI", "AVX512FP16", "NEON", "ASIMDHP", "ASIMDDP", "SVE"),
)


def describe() -> dict[str, str]:
    # NumPy has no public name for this table, so do without it if it moves.
    has = getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", {})

    own = os.environ.get(binding.LIBRARY_VARIABLE)
    try:
        fp16 = "yes" if selftest.has_fp16_kernels() else "no"
    except EngineError:
        fp16 = "unknown, since the library does not start"
    return {
        "XNNPACK": "the user's own build" if own else "the bundled build",
        "CPU features": " ".join(name for name in _FEATURES if has.get(name)),
        "fp16 kernels": fp16,
    }
