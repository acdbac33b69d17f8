"""A Griffe extension that keeps the reference short: a class's fields become one listing."""

from typing import Any

import griffe


class Fields(griffe.Extension):
    """`constructors` names the classes whose `__init__` is public and not made of their fields."""

    def __init__(self, constructors: list[str]) -> None:
        self.constructors = constructors
        self.fields: dict[str, dict[str, str]] = {}

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if "__init__" in cls.members and cls.name not in self.constructors:
            cls.del_member("__init__")
        lines: dict[str, str] = {}
        for owner in reversed([cls, *cls.mro()]):
            if owner.path not in self.fields:
                self.fields[owner.path] = _take_fields(owner)
            lines |= self.fields[owner.path]
        if lines and cls.docstring:
            listing = "\n".join(lines.values())
            cls.docstring.value = f"```python\n{listing}\n```\n\n{cls.docstring.value}"


def _take_fields(cls: griffe.Class) -> dict[str, str]:
    """Remove the class's own fields, and give the declaration of each public one."""
    lines = {}
    for name, member in list(cls.members.items()):
        if isinstance(member, griffe.Attribute) and "property" not in member.labels:
            if member.annotation and not name.startswith("_"):
                has_default = member.value and not member.source.startswith("self.")
                default = f" = {member.value}" if has_default else ""
                lines[name] = f"{name}: {member.annotation}{default}"
            cls.del_member(name)
    return lines
