"""Removes what identifies a user or a machine from text that will be posted in public."""

import contextlib
import getpass
import os
import platform
import re
from typing import Any

from offramp._ir.sources import without_folders

HIDDEN = "[hidden]"
_SECRET = re.compile(r"(?i)key|token|secret|passw|credential|auth|serial(?!iz)|cookie|proxy")
_IDENTIFIER = re.compile(
    r"(?i)serial(?!iz)|uu?id\b|udid|imei|host_? ?name|user_? ?name|^(host|user)$"
)
_PATTERNS = re.compile(
    r"""(?ix)
      (?P<label> \b (?: serial (?:[ _.-]?(?:number|num|no))? | s/n | imei | udid | password )
        ["']? \s* [:=] \s* | \b serial \s (?:number\s)? (?=\S*\d) ) \S+
    | (?<=://) [^\s/]+ (?=@)                          # The credentials in a URL.
    | \b [\w.+-]{1,64} @ [a-z][\w-]* (?:\.[\w-]+)+    # An email address.
    | \b [0-9a-f]{8} (?:-[0-9a-f]{4}){3} - [0-9a-f]{12} \b
    | \b [0-9a-f]{2} (?::[0-9a-f]{2}){5} \b
    """
)
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SHORTEST_SECRET = 6


def scrub(text: str) -> str:
    """`text` without folders, user and host names, serial numbers and the environment's secrets."""
    text = _CONTROL.sub("", text)
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    # A long message is cut short, perhaps in the middle of a secret.
    text = re.sub(
        r"(?=\w*\d)\w{8,}",
        lambda word: HIDDEN if any(word[0] in secret for secret in secrets) else word[0],
        text,
    )
    home = os.path.expanduser("~").rstrip("/")
    text = without_folders(_replace_word(text, home, "~"))
    text = _PATTERNS.sub(lambda found: (found["label"] or "") + HIDDEN, text)
    host = platform.node()
    names = {os.path.basename(home), host, host.lower(), host.partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    for name in sorted(names, key=len, reverse=True):
        text = _replace_word(text, name, HIDDEN)
    return text


def scrub_setting(name: str, value: Any) -> Any:
    """An option's value, or a fact about the machine. Its name may say that it is private."""
    if value and not isinstance(value, bool) and _IDENTIFIER.search(name):
        return HIDDEN
    if not value or not isinstance(value, str):
        return value
    return HIDDEN if _SECRET.search(name) else scrub(value)


def _replace_word(text: str, word: str, new: str) -> str:
    return re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", new, text) if word else text
