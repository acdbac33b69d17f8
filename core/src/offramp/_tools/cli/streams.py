"""Keeps stdout for a command's result."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def stdout_to_stderr(until_exit: bool = False) -> Iterator[TextIO]:
    """Send to stderr what Python, native code and child processes print. Yields the real stdout."""
    stdout = sys.stdout
    replaced = stdout is None or id(stdout) != id(sys.__stdout__)  # As by a test runner.
    with contextlib.redirect_stdout(sys.stderr):
        if replaced:
            yield stdout
            return
        _flush(stdout)
        with open(os.dup(1), "w", encoding=stdout.encoding) as reserved:
            os.dup2(2, 1)
            try:
                yield reserved
            finally:
                _flush(stdout)
                if not until_exit:
                    os.dup2(reserved.fileno(), 1)


def _flush(stdout: TextIO) -> None:
    """Python's buffer, and C's."""
    stdout.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
