"""Reads the .pt2 files that `torch.export.save` writes."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offramp._errors import OfframpError
from offramp._extras import require_torch
from offramp._tools.cli.imports import import_modules, root_cause
from offramp._tools.cli.progress import working

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def is_exported(path: Path) -> bool:
    """Whether the file is a .pt2 archive. This does not import torch."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("archive_format") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def require_exported(path: Path) -> None:
    if not is_exported(path):
        raise OfframpError(
            f"{path} is not an exported program, or is cut short; write one with "
            "torch.export.save(torch.export.export(model, args), 'model.pt2')"
        )


def _require_intact(path: Path) -> None:
    """PyTorch reads weights without verifying their checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip()
    except Exception as error:  # Each of zipfile's decompressors has errors of its own.
        fault = root_cause(error)
    if fault:
        raise OfframpError(f"{path} is damaged ({fault}); copy or export it again")


def read_exported(path: Path, modules: Sequence[str], allow_pickle: bool) -> ExportedProgram:
    """`modules` are imported first, for the operators and classes that they register."""
    require_exported(path)
    require_torch(f"reading {path}")
    with working(f"Reading {path}"), path.open("rb") as file:
        import_modules(modules)
        _require_intact(path)
        from offramp._torch_internals.pt2 import RunsCode, load_pt2

        try:
            return load_pt2(file, trusted=allow_pickle)
        except RunsCode as error:
            raise OfframpError(
                f"reading {path} could run code: it holds {error}\n"
                "If that is a class of its inputs, name the module that registers it with "
                "--import. Otherwise pass --allow-pickle, but only if you trust the file."
            ) from error
        except Exception as error:
            raise OfframpError(
                f"PyTorch cannot read {path}: {root_cause(error)}\n"
                "If it uses custom operators or classes, name their module with --import."
            ) from error
