"""Reads the .pt2 files that `torch.export.save` writes."""

from __future__ import annotations

import importlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from offramp._cli.progress import working
from offramp._errors import OfframpError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def is_exported(path: Path) -> bool:
    """Whether this is such an archive. It takes no torch to tell."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("archive_format") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def read_exported(path: Path, modules: Iterable[str]) -> ExportedProgram:
    """`modules` are imported first, for the operators and classes that they register."""
    if not is_exported(path):
        raise OfframpError(
            f"{path} is not an exported program, or is cut short; write one with "
            "torch.export.save(torch.export.export(model, args), 'model.pt2')"
        )
    with working(f"Reading {path}"), path.open("rb") as file:
        for module in modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise OfframpError(f"cannot import {module}: {_root_cause(error)}") from error

        # torch.export.load wraps this, but logs the cause of a failure and raises another error.
        from torch.export.pt2_archive._package import load_pt2

        try:
            return load_pt2(file).exported_programs["model"]
        except Exception as error:
            raise OfframpError(
                f"PyTorch cannot read {path}: {_root_cause(error)}\n"
                "If it uses custom operators or classes, name their module with --import."
            ) from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error!s:.300}".splitlines()[0]
