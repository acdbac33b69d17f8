"""A program's arguments, from the files that a command names."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from offramp._errors import InputError
from offramp._ir.executable import Executable
from offramp._ir.values import SCALAR_DTYPES, Array, Value
from offramp._tools.cli import names
from offramp._tools.cli.arrays import read_arrays

# An input's name, if it is given, and its file.
Source: TypeAlias = tuple[str | None, Path]


def inputs_of(executable: Executable) -> dict[str, Value]:
    """The program's flat inputs by name, without its state."""
    leaves = names.leaf_names(executable.signature.arguments)
    return dict(zip(leaves, executable.main.inputs, strict=False))


def source_of(text: str) -> Source:
    """Parse NAME=FILE or FILE. A file's own name may hold an equals sign."""
    name, equals, path = text.partition("=")
    if equals and not os.path.exists(text):
        return name, Path(path).expanduser()
    return None, Path(text)


def gather(sources: Sequence[Source], takes: Mapping[str, Value]) -> list[Any]:
    """The program's flat inputs."""

    def mismatch(problem: str) -> InputError:
        wanted = ", ".join(f"{name}: {value}" for name, value in takes.items())
        return InputError(f"{problem}; the program takes {wanted or 'no arrays'}")

    named: list[tuple[str, Array]] = []
    unnamed: list[tuple[Path, Array]] = []
    for name, path in sources:
        arrays = read_arrays(path)
        if not isinstance(arrays, dict):
            unnamed.append((path, arrays)) if name is None else named.append((name, arrays))
        elif name is not None:
            raise InputError(f"{name}={path}: a name goes with an .npy file; an .npz has its own")
        else:
            numbered = [key for key in arrays if key not in takes and re.fullmatch(r"arr_\d+", key)]
            numbered.sort(key=lambda key: int(key.removeprefix("arr_")))
            unnamed += [(path, arrays.pop(key)) for key in numbered]
            named += arrays.items()

    given: dict[str, Array] = {}
    for name, array in named:
        if name not in takes:
            raise mismatch(f"there is no input named {name!r}")
        if name in given:
            raise mismatch(f"input {name!r} is given twice")
        given[name] = array
    if len(named) + len(unnamed) > len(takes):
        raise mismatch(f"{len(named) + len(unnamed)} arrays are too many")
    places = _assign_files([path for path, _ in unnamed], list(takes), given)
    given |= zip(places, (array for _, array in unnamed), strict=True)
    if missing := [name for name in takes if name not in given]:
        raise mismatch(f"missing {', '.join(missing)}")
    return [
        given[name][()] if value.dtype in SCALAR_DTYPES else given[name]
        for name, value in takes.items()
    ]


def _assign_files(
    files: Sequence[Path], inputs: Sequence[str], given: Collection[str]
) -> list[str]:
    """The input for each file: by position, unless the files' names say otherwise."""
    in_order = [name for name in inputs if name not in given][: len(files)]
    hints = [_inputs_suggested_by(file.stem, inputs) for file in files]
    agreed = {name for name, hint in zip(in_order, hints, strict=True) if name in hint}
    misplaced = [i for i, hint in enumerate(hints) if hint and agreed.isdisjoint(hint)]
    if not misplaced:
        return in_order
    by_name = [hint[0] for hint in hints if len(hint) == 1 and hint[0] not in given]
    if len(set(by_name)) == len(files):
        return by_name
    file, place, meant = files[misplaced[0]], in_order[misplaced[0]], hints[misplaced[0]][0]
    raise InputError(
        f"{file} is named after the input {meant!r}, but is in the place of {place!r}; say which "
        f"input each file is for, as in {place}=FILE.npy"
    )


def _inputs_suggested_by(stem: str, inputs: Sequence[str]) -> list[str]:
    """The inputs that a file's name suggests.

    "Attention Mask", "val_attention_mask_0" and "mask" all suggest `attention_mask`.
    """
    if stem in inputs:
        return [stem]
    own, words = _words(stem), {name: _words(name) for name in inputs}
    whole = [name for name in inputs if words[name] in own]
    # "decoder_input_ids" holds "input_ids" too.
    longest = [a for a in whole if not any(words[a] in words[b] != words[a] for b in whole)]
    return longest or [name for name in inputs if own in words[name] and own.strip(" 0123456789")]


def _words(name: str) -> str:
    """In lower case and without accents, with a space on each side of every word and number."""
    letters = "".join(
        c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c)
    )
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", letters).casefold()
    return " ".join(["", *re.findall(r"[^\W\d_]+|\d+", spaced), ""])
