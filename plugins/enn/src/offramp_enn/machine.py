"""What `offramp conform --report` says about this machine."""

import re
import subprocess

from offramp.sdk import ChildProcess, OfframpError
from offramp_enn import binding, installation


def describe(chipset: str) -> dict[str, str]:
    return {
        "Chip": android_property("ro.soc.model") or "not found",
        "Phone": android_property("ro.product.model") or "not found",
        "Android": android_property("ro.build.version.release") or "not found",
        "Compiling for": chipset,
        "Exynos AI LiteCore": "not found" if installation.missing() else _sdk_version(),
        "ENN runtime": "not found" if binding.missing() else _runtime_version(),
    }


def android_property(name: str) -> str:
    """Its value, or "" if it has none or this is not Android."""
    try:
        return subprocess.check_output(["getprop", name], text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _sdk_version() -> str:
    """The SDK is not known to have a function for it. Its archive's folder is named after it."""
    found = re.search(r"v(\d+(\.\d+)+)", installation.libraries().parents[1].resolve().name)
    return found[1] if found else "found, but the name of its folder has no version"


def _runtime_version() -> str:
    # In a child, so that this process can still fork one that uses the NPU.
    child = ChildProcess("the ENN runtime")
    try:
        return child.call(_ask_runtime, timeout=30)
    except OfframpError as error:
        return f"found, but {error}"
    finally:
        child.close()


def _ask_runtime() -> str:
    try:
        return binding.Library().version()
    except AttributeError:
        return "found, but it has no EnnGetMetaInfo"
