"""The versions and the hardware that a report names. Imports no torch."""

import contextlib
import json
import os
import platform
import re
import sys
from urllib.parse import unquote, urlparse

import importlib_metadata

from offramp._errors import OfframpError
from offramp._plugin import discovery, metadata
from offramp._tools.machine import cpu_name, output_or_empty, read_or_empty, sysctl


def software(backend: str) -> dict[str, str]:
    """The versions of Offramp, the plugin, its extensions, and the packages that they need."""
    entries = (entry for entry in metadata.entry_points() if entry.name == backend)
    ours = list(dict.fromkeys(["offramp", *map(metadata.package, entries)]))
    required = [
        re.split(r"[^\w.-]", requirement)[0]
        for package in ours[1:]
        for requirement in importlib_metadata.requires(package) or ()
    ]
    versions = {}
    for package in dict.fromkeys([*ours, "torch", "numpy", *required]):
        with contextlib.suppress(importlib_metadata.PackageNotFoundError):
            dist = importlib_metadata.distribution(package)
            versions[package] = dist.version + (_commit(dist) if package in ours else "")
    return versions | {"Python": platform.python_version()}


def _commit(dist: "importlib_metadata.IDistribution") -> str:
    """Every install from a clone has the same version, so add the commit that the clone is at."""
    origin = json.loads(dist.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id", "")[:12]
    if "dir_info" in origin:
        folder = unquote(urlparse(origin["url"]).path)
        commit = output_or_empty(
            "git", "-C", folder, "describe", "--always", "--dirty", "--exclude=*"
        )
    return f" (source at {commit})" if commit else ""


def hardware() -> dict[str, str]:
    if sys.platform == "darwin":
        system = f"macOS {platform.mac_ver()[0]} ({sysctl('kern.osversion')})"
        board = sysctl("hw.model")
    else:
        system = f"{platform.system()} {platform.release()}"
        with contextlib.suppress(OSError):
            system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
        board = read_or_empty("/proc/device-tree/model")
        board = board or read_or_empty("/sys/devices/soc0/machine")
    facts = {
        "OS": system,
        "CPU": f"{cpu_name()} ({platform.machine()}, {os.cpu_count()} cores)",
    }
    with contextlib.suppress(ValueError, OSError):
        size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        facts["Memory"] = f"{size / 2**30:.0f} GiB"
    return facts | ({"Board": board} if board else {})


def from_plugin(backend: discovery.ConfiguredBackend) -> dict[str, str]:
    """What the plugin says of the machine. This may load the vendor's libraries."""
    plugin = discovery.plugin(backend.name)
    with discovery.blame(plugin.package, "describing the machine"):
        facts = plugin.hook.offramp_describe_machine(
            options=backend.options, run_options=plugin.run_options()
        )
        return {str(label): str(fact) for label, fact in (facts or {}).items()}


def engine_and_reason(name: str) -> tuple[str, str]:
    """What runs the backend here ("native", "simulator" or "emulator"), and what is missing."""
    here = discovery.plugin(name).availability()
    found = "native" if here.native else here.stand_in
    if found is None:
        raise OfframpError(f"backend {name!r} cannot run on this machine: {here.reason}")
    return found, here.reason
