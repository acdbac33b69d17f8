"""Finds Samsung's SDK, without loading it, and says what this machine has."""

import os
from pathlib import Path

from offramp.sdk import Availability
from offramp_enn import binding

ROOT_VARIABLE = "EXYNOS_AI_LITECORE_ROOT"


def libraries() -> Path:
    platform = "arm64-v8a" if binding.IS_ANDROID else "x86_64-linux"
    return Path(os.environ[ROOT_VARIABLE], "lib", platform).absolute()


def missing() -> str:
    """Why nothing can be compiled here, or "" if the SDK is in place."""
    if not os.environ.get(ROOT_VARIABLE):
        return f"compiling needs {ROOT_VARIABLE} set to Samsung's Exynos AI LiteCore SDK"
    from offramp_enn.binding.litecore import LIBRARIES

    for name in LIBRARIES:
        if not os.path.isfile(libraries() / name):
            return f"{ROOT_VARIABLE} is not Samsung's SDK: there is no {libraries() / name}"
    return ""


def availability() -> Availability:
    no_runtime, no_sdk = binding.missing(), missing()
    reason = "; ".join(filter(None, (no_runtime, no_sdk)))
    return Availability(
        native=not no_runtime, stand_in="simulator", compiles=not no_sdk, reason=reason
    )
