"""Strips folders and source text, which are private, from source locations and messages."""

import re

_PLACE = re.compile(r"(.*?):(\d+)(?:: .*)?", re.DOTALL)
_INSTALLED = re.compile(r".*(?:^|/)(?:site|dist)-packages/(?!.*\.\./)(.+)")
_ROOT = r"(?:file://)?(?:~?/(?=[\w.])|[A-Za-z]:[\\/]|\\\\)"
_QUOTED_PATH = re.compile(rf"""(['"`])({_ROOT}[^'"`\n]{{0,1000}})\1""")
# Up to its last separator. A folder's name may hold a few spaces, as "Program Files" does.
_WORD = r"""[^\s\\/'"`:;,<>|]+"""
_BARE_PATH = re.compile(
    rf"(?<![\w./\\)\]])(?<!http:)(?<!https:){_ROOT}(?:{_WORD}(?: {_WORD}){{0,2}}[\\/]+)+{_WORD}"
)


def short_path(path: str) -> str:
    """The path within an installed package, or else the file's name. It may be from any OS."""
    path = re.sub(r"^[A-Za-z]:", "", path.replace("\\", "/"))
    installed = _INSTALLED.fullmatch(path)
    return installed[1] if installed else path.rpartition("/")[2]


def file_and_line(source: str) -> str:
    """`file:line` alone. Files of format version 1 also hold folders and the line's text."""
    place = _PLACE.fullmatch(source)
    if place is None:
        return source
    path = place[1]
    outside = re.match(r"[/~]|[A-Za-z]:", path) or "\\" in path or "../" in path
    return f"{short_path(path) if outside else path}:{place[2]}"


def without_folders(text: str) -> str:
    """A message, such as an engine's error, with each absolute path cut to its last name."""
    if "/" not in text and "\\" not in text:
        return text
    text = _QUOTED_PATH.sub(lambda path: path[1] + short_path(path[2]) + path[1], text)
    return _BARE_PATH.sub(lambda path: short_path(path[0]), text)
