"""The vector instructions of this CPU, which decide the kernels that XNNPACK picks."""

import functools

import numpy as np


@functools.cache
def has(*names: str) -> bool:
    """Whether it has any of these extensions. NumPy 2.4 names them by level, as in X86_V3."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return not {*extensions.get("baseline", ()), *extensions.get("found", ())}.isdisjoint(names)
