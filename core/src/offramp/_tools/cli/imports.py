"""`--import`: the user's modules, which register operators and classes with PyTorch."""

import importlib
import os
import sys
from collections.abc import Sequence

from offramp._errors import OfframpError
from offramp._tools.cli.streams import stdout_to_stderr


def import_modules(modules: Sequence[str]) -> None:
    """Those in the current folder are found too, as they are by `python -m offramp`."""
    if modules:
        sys.path.append(os.getcwd())
    for module in modules:
        if module.endswith(".py"):
            raise OfframpError(f"--import takes a module's name, not a file's, as {module} is")
        try:
            with stdout_to_stderr():  # Stdout is for the result alone.
                importlib.import_module(module)
        except Exception as error:
            raise OfframpError(f"cannot import {module}: {root_cause(error)}") from error


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error!s:.300}".splitlines()[0]
