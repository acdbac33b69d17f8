"""What a new backend may be called, and the names that follow from it."""

import keyword
import re
from dataclasses import dataclass

import importlib_metadata

from offramp._errors import OfframpError
from offramp._plugin import discovery

_LONGEST = 40
# What is at once an entry point's name, a bare TOML key, and the end of a distribution's name.
_VALID = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")


@dataclass(frozen=True)
class Names:
    """A backend's name, that of its distribution, and that of the package to import."""

    name: str
    distribution: str
    package: str


def names_for(name: str) -> Names:
    """Raises `OfframpError` if `name` is not fit for a backend, or is in use here."""
    if len(name) > _LONGEST:
        raise OfframpError(f"a backend's name has at most {_LONGEST} characters, not {len(name)}")
    if not _VALID.fullmatch(name):
        raise OfframpError(
            f"{name!r} cannot name a backend: start with a letter, and use lower-case ASCII "
            "letters and digits, joined by single hyphens or underscores, as in acme-npu"
        )
    if keyword.iskeyword(name):
        raise OfframpError(f"{name!r} is a Python keyword; choose another name")
    names = Names(name, f"offramp-{_normalized(name)}", f"offramp_{name.replace('-', '_')}")
    if _normalized(name).partition("-")[0] == "offramp":
        raise OfframpError(
            f"{name!r} would make a package called {names.distribution}; leave out 'offramp'"
        )
    for taken in discovery.names():
        if _normalized(taken) == _normalized(name):
            raise OfframpError(f"there is already a backend named {taken!r}; choose another name")
    if any(importlib_metadata.distributions(name=names.distribution)):
        raise OfframpError(
            f"installing the new package would replace {names.distribution}, which is installed; "
            "choose another name"
        )
    return names


def _normalized(name: str) -> str:
    """To pip, names that differ only in their separators are one name."""
    return name.replace("_", "-")
