"""Warnings that point at the user's own line."""

import itertools
import sys
import traceback
import warnings


def warn(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    ours = itertools.takewhile(lambda package: package in ("offramp", "contextlib"), packages)
    warnings.warn(message, stacklevel=1 + len(list(ours)))
