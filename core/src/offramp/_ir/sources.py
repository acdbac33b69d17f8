"""Places in the model's code, without what is private: folders, source text and comments."""

import re

_PLACE = re.compile(r"(.*?):(\d+)(?:: .*)?", re.DOTALL)
_INSTALLED = re.compile(r".*(?:^|/)(?:site|dist)-packages/(?!.*\.\./)(.+)")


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
