"""Writes reports."""

import os

from offramp._errors import OfframpError
from offramp._format.container import PathLike, replacing
from offramp._format.kinds import Kind, check_output


def write_text(path: PathLike, text: str, kind: Kind) -> None:
    """A failure keeps the old file."""
    check_output(path, kind)
    try:
        with replacing(os.fspath(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror or error}") from error
