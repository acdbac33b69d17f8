"""A program's arguments, from the files that a command names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from offramp._cli import names
from offramp._cli.arrays import read_arrays
from offramp._errors import InputError
from offramp._ir.executable import Executable
from offramp._ir.values import SCALAR_DTYPES, Array, Value

# An input's name, if it is given, and its file.
Source: TypeAlias = tuple[str | None, Path]


def inputs_of(executable: Executable) -> dict[str, Value]:
    """By name. The block has the state after these."""
    leaves = names.leaf_names(executable.signature.arguments)
    return dict(zip(leaves, executable.main.inputs, strict=False))


def source_of(text: str) -> Source:
    """From NAME=FILE or FILE. A file's own name may hold an equals sign."""
    name, equals, path = text.partition("=")
    if equals and not os.path.exists(text):
        return name, Path(path).expanduser()
    return None, Path(text)


def gather(sources: Sequence[Source], takes: Mapping[str, Value]) -> list[Any]:
    """The program's flat inputs."""

    def mismatch(problem: str) -> InputError:
        wanted = ", ".join(f"{name}: {value}" for name, value in takes.items())
        return InputError(f"{problem}; the program takes {wanted or 'no arrays'}")

    found: list[tuple[str | None, Array]] = []
    for name, path in sources:
        arrays = read_arrays(path)
        if not isinstance(arrays, dict):
            found.append((name, arrays))
        elif name is not None:
            raise InputError(f"{name}={path}: a name goes with an .npy file; an .npz has its own")
        else:
            for key, array in arrays.items():
                unnamed = key not in takes and re.fullmatch(r"arr_\d+", key)
                found.append((None if unnamed else key, array))

    given: dict[str, Array] = {}
    for name, array in found:
        if name is None:
            continue
        if name not in takes:
            raise mismatch(f"there is no input named {name!r}")
        if name in given:
            raise mismatch(f"input {name!r} is given twice")
        given[name] = array
    if len(found) > len(takes):
        raise mismatch(f"{len(found)} arrays are too many")
    unclaimed = (name for name in takes if name not in given)
    given |= zip(unclaimed, (array for name, array in found if name is None), strict=False)
    if missing := [name for name in takes if name not in given]:
        raise mismatch(f"missing {', '.join(missing)}")
    return [
        given[name][()] if value.dtype in SCALAR_DTYPES else given[name]
        for name, value in takes.items()
    ]
