"""Progress on stderr, for a person at a terminal or in a notebook."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

_T = TypeVar("_T")

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


def _console() -> Console | None:
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_terminal or console.is_jupyter else None


def tracked(items: Sequence[_T], doing: str) -> Iterator[_T]:
    from rich.progress import track

    console, check = _console(), _check.get()
    shown: Iterable[_T] = track(items, doing, console=console, transient=True) if console else items
    for item in shown:
        if check:
            check()
        yield item


def say(line: str) -> None:
    if console := _console():
        console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each item of every `tracked` loop. It raises to stop the work."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)
