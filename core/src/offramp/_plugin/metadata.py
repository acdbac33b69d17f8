"""Reads what installed distributions declare, without importing them."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING

import importlib_metadata

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint, IDistribution


def entry_points() -> list[EntryPoint]:
    """Those in Offramp's groups, by package. Of two copies of a package, the first on the path.

    `importlib_metadata.entry_points()` parses every package's file, and fails if one is damaged.
    """
    seen: set[str] = set()
    found: list[EntryPoint] = []
    for dist in importlib_metadata.distributions():
        try:
            if "[offramp." in (dist.read_text("entry_points.txt") or ""):
                name = re.sub(r"[-_.]+", "-", _header(dist, "Name")).lower()
                if name and name not in seen:
                    seen.add(name)
                    found += [e for e in dist.entry_points if e.group.startswith("offramp.")]
        except (TypeError, ValueError):
            warnings.warn(
                f"the entry points of {_header(dist, 'Name')} are damaged; reinstall it",
                stacklevel=2,
            )
    return sorted(found, key=package)


def package(entry: EntryPoint) -> str:
    """The distribution that declares `entry`. A built-in one has none, and is the core's."""
    return _header(entry.dist, "Name") if entry.dist else "offramp"


def version(entry: EntryPoint) -> str:
    return _header(entry.dist or importlib_metadata.distribution("offramp"), "Version")


def _header(dist: IDistribution, field: str) -> str:
    """`dist.metadata` imports the `email` package, which makes `backends()` about 18% slower."""
    text = dist.read_text("METADATA") or dist.read_text("PKG-INFO") or ""
    match = re.search(rf"^{field}: *(\S+)", text, re.MULTILINE)
    return match[1] if match else ""
