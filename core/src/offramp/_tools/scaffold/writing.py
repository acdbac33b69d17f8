"""Fills in the templates, and writes all of them or none."""

import dataclasses
import os
from contextlib import ExitStack
from pathlib import Path
from string import Template

from offramp._errors import OfframpError
from offramp._tools.scaffold.names import Names

_TEMPLATES = Path(__file__).with_name("template")


def render(names: Names) -> dict[Path, str]:
    """The text of each file, by its path in the new project."""
    files = {}
    for template in sorted(_TEMPLATES.rglob("*.tmpl")):
        parts = template.relative_to(_TEMPLATES).with_suffix("").parts
        path = Path(*(names.package if part == "package" else part for part in parts))
        files[path] = Template(template.read_text("utf-8")).substitute(dataclasses.asdict(names))
    return files


def write(files: dict[Path, str], folder: Path) -> None:
    """Write into a new or empty folder. A failure removes whatever was created.

    Renaming a finished folder into place would strand a shell that stands in the empty one.
    """
    try:
        _require_room(folder)
        with ExitStack() as undo:
            for path, text in files.items():
                _create(folder / path, text, undo)
            undo.pop_all()
    except OSError as error:
        raise OfframpError(
            f"cannot write in {folder}: {error.strerror or error}; choose another folder"
        ) from error


def _require_room(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise OfframpError(f"{nearest} is in the way, and is not a folder; choose another folder")
    if nearest == folder and any(folder.iterdir()):
        raise OfframpError(f"{folder} is not empty; choose a new or empty folder")


def _create(path: Path, text: str, undo: ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(parent.rmdir)
    with path.open("x", encoding="utf-8") as file:
        undo.callback(path.unlink)
        file.write(text)
