"""Atomic writes of output files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from offramp._errors import OfframpError
from offramp._format.container import PathLike, replacing
from offramp._format.kinds import Kind, check_output


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds. An `OSError` becomes an `OfframpError`."""
    try:
        with replacing(os.fspath(path)) as file:
            yield file
    except OSError as error:
        raise OfframpError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: PathLike, text: str, kind: Kind) -> None:
    check_output(path, kind)
    with writing(path) as file:
        file.write(text.encode())
