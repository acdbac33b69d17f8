"""Progress bars on stderr, for a person at a terminal or in a notebook."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def tracked(items: Sequence[_T], doing: str) -> Iterable[_T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    return track(items, doing, console=console, transient=True) if shown else items
