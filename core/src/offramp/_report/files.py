"""Writes reports."""

import os

from offramp._errors import OfframpError
from offramp._format.container import PathLike, replacing


def write_text(path: PathLike, text: str) -> None:
    """A failure keeps the old file."""
    try:
        with replacing(os.fspath(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror or error}") from error
