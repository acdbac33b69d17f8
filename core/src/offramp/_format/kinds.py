"""Detects file types, so that an output never replaces a file of another kind."""

import os
import re
import zipfile
from typing import NamedTuple

from offramp._errors import OfframpError

IDENTIFIER = b"OFRP"

# The extra file that marks a `.pt2` as a reproducer, and so as no model of the user's.
REPRODUCER_MARK = "offramp_reproducer"


class Kind(NamedTuple):
    """A file type. `start` is a pattern for a file's first bytes.

    With `by_suffix`, a file of no known kind counts as a damaged one of this kind, if named so.
    """

    name: str
    suffixes: tuple[str, ...]
    start: bytes = rb"(?!)"
    by_suffix: bool = True


PROGRAM = Kind("an Offramp program", (".offramp",), b"...." + IDENTIFIER)
PTE = Kind("an ExecuTorch program", (".pte",), rb"....ET\d\d")
ARRAYS = Kind("a NumPy file", (".npy", ".npz"), rb"\x93NUMPY")
PAGE = Kind("an HTML page", (".html", ".htm"), rb"(?i)\s*<(!doctype )?html")
TRACE = Kind("a trace", (".json",), rb'\{.*"traceEvents"')
RESULTS = Kind("conformance results", (".jsonl", ".json"), rb'\{"offramp_conformance"')
TABLE = Kind("an operator table", (".md",), rb"# Operators\r?\n", by_suffix=False)
HARDWARE_REPORT = Kind(
    "a hardware report", (".md",), rb"# Offramp hardware report: ", by_suffix=False
)
REPRODUCER = Kind("a reproducer", (".pt2",))
_EXPORT = Kind("an exported model", (".pt2",))
_ARCHIVE = Kind("an archive", (".zip",), rb"PK\x03\x04")
_KINDS = (
    *(PROGRAM, PTE, ARRAYS, PAGE, TRACE, RESULTS, TABLE, HARDWARE_REPORT, _ARCHIVE),
    Kind("a JSON file", (".json",), rb"\s*[{[]"),
    Kind("a document or a script", (".md", ".py"), rb"#"),
)
_SUFFIXES = {
    *(".ckpt", ".gguf", ".pt", ".pt2", ".pth", ".safetensors", ".tflite"),
    *(suffix for kind in _KINDS for suffix in kind.suffixes),
}


def check_output(path: str | os.PathLike[str], kind: Kind) -> None:
    """Refuse another format's suffix, and an existing file that is not of this kind.

    A file that is of no known kind, as a damaged one is, may count as what its suffix says.
    """
    name = os.fsdecode(path)
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _SUFFIXES and suffix not in kind.suffixes:
        raise OfframpError(
            f"cannot write {name}: it would hold {kind.name}, which is not what {suffix} means. "
            f"End its name in {' or '.join(kind.suffixes)}"
            + (
                ", or write ExecuTorch's format with offramp.to_pte"
                if (kind, suffix) == (PROGRAM, ".pte")
                else ""
            )
        )
    if not os.path.isfile(name) or not os.path.getsize(name):
        return
    found = _kind_of(name)
    # Behind a link, the name that counts is the target's.
    named = kind.by_suffix and os.path.realpath(name).lower().endswith(kind.suffixes)
    if found != kind and (found or not named):
        raise OfframpError(
            f"cannot write {name}: that file exists, and is {f'{found.name}, ' if found else ''}"
            f"not {kind.name}. Choose another name, or delete it first"
        )


def _kind_of(name: str) -> Kind | None:
    try:
        with open(name, "rb") as file:
            start = file.read(256)
        found = next((kind for kind in _KINDS if re.match(kind.start, start, re.DOTALL)), None)
        if found != _ARCHIVE:
            return found
        with zipfile.ZipFile(name) as archive:
            members = archive.namelist()
    except OSError as error:
        raise OfframpError(f"cannot write {name}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    if any(member.endswith("/archive_format") for member in members):
        marked = any(member.endswith(f"/extra/{REPRODUCER_MARK}") for member in members)
        return REPRODUCER if marked else _EXPORT
    return ARRAYS if all(member.endswith(".npy") for member in members) else _ARCHIVE
