"""Finds the XNNPACK library, and reports whether the backend can run."""

import os
import sys
from pathlib import Path

from offramp.sdk import Availability, EngineError
from offramp_xnnpack import binding

# hatch_build.py puts it there, beside the two libraries that it links to.
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_BUNDLED = Path(__file__).with_name("lib") / f"libofframp_et_backend_xnnpack{_SUFFIX}"


def locate() -> Path:
    """The path of the user's own build if one is set, or else of the bundled library."""
    if named := os.environ.get(binding.LIBRARY_VARIABLE):
        return Path(named)
    if not _BUNDLED.is_file():
        raise EngineError(f"the XNNPACK library {_BUNDLED} is missing: {binding.REMEDY}")
    return _BUNDLED


def availability() -> Availability:
    """A user's own build is self-tested now. The bundled one is tested when a program loads."""
    try:
        if os.environ.get(binding.LIBRARY_VARIABLE):
            from offramp_xnnpack.selftest import tested_library

            tested_library()
        else:
            binding.load(locate())
    except EngineError as error:
        return Availability(native=False, reason=str(error))
    return Availability()
