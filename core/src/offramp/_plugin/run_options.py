"""The run options in effect, so that code far from a `Program` uses the same device as it does.

Lowering verifies and calibrates on the engines, and reports ask what can run here.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

# The options that the user gave, by backend and then by name.
RunOptions: TypeAlias = Mapping[str, Mapping[str, Any]]

_current: ContextVar[RunOptions | None] = ContextVar("run_options", default=None)


def current() -> RunOptions:
    return _current.get() or {}


@contextmanager
def using(options: RunOptions) -> Iterator[None]:
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
