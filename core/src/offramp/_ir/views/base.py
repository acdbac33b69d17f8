"""What all views share: they are read-only, and they notice which fields a visitor reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Self, dataclass_transform

from offramp._ir.graph import Node, values_in
from offramp._ir.values import Value

_RESULTS = ("output", "outputs", "indices_output", "mean_output", "rstd_output")


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
class View:
    """The meaning of a node, with defaults filled, axes non-negative and lists expanded.

    If a visitor never reads a field that has a default and is not at it, the node is refused in
    that field's name. So a visitor cannot drop an argument, or one that a later release adds.
    """

    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._defaults = {f.name: f.default for f in fields if f.default is not MISSING}

    def __getattribute__(self, name: str) -> Any:
        if name[0] != "_":
            self.__dict__.setdefault("_read", set()).add(name)
        return object.__getattribute__(self, name)

    def _fields(self) -> dict[str, Any]:
        return {name: item for name, item in self.__dict__.items() if name[0] != "_"}

    def _replace(self, **changes: Any) -> Self:
        """A copy that has not been read yet."""
        return type(self)(**{**self._fields(), **changes})

    def _is_default(self, name: str) -> bool:
        return bool(self.__dict__[name] == self._defaults[name])

    def _unread(self) -> dict[str, Any]:
        read = self.__dict__.get("_read", ())
        return {
            name: self.__dict__[name]
            for name in self._defaults
            if name not in read and not self._is_default(name)
        }

    def _operands(self) -> list[Value]:
        return list(values_in(tuple(v for k, v in self._fields().items() if k not in _RESULTS)))

    def _results(self) -> list[Value]:
        return list(values_in(tuple(self.__dict__.get(name) for name in _RESULTS)))


class Window(View):
    """A view whose `stride`, `padding` and `dilation` have one entry per spatial axis.

    One that is left out is filled with entries that change nothing, and those are its default.
    """

    def __post_init__(self) -> None:
        for name, default in self._defaults.items():
            if default == () and not self.__dict__[name]:
                self.__dict__[name] = self._neutral(name)

    def _neutral(self, name: str) -> tuple[Any, ...]:
        pairs = name == "padding" and "weight" in self.__dict__
        entry = (0, 0) if pairs else 0 if name.endswith("padding") else 1
        return (entry,) * (len(self.__dict__["input"].shape) - 2)

    def _is_default(self, name: str) -> bool:
        if self._defaults[name] == ():
            return tuple(self.__dict__[name]) == self._neutral(name)
        return super()._is_default(name)


class Call(View):
    """A node as PyTorch has it, for a visitor that targets an op by name.

    `node["factor"]` is an argument by its name in the op's schema: a `Value`, a number, a `Sym`, a
    string, None, or a tuple of those. Leaving one unread that is not at its default refuses the
    node. A result that nothing uses is None in `outputs`.
    """

    op: str
    outputs: tuple[Value | None, ...]
    arguments: Mapping[str, Any]
    defaults: frozenset[str]

    def __getitem__(self, name: str) -> Any:
        self.__dict__.setdefault("_taken", set()).add(name)
        return self.__dict__["arguments"][name]

    @property
    def output(self) -> Value:
        """The result of an op that has one."""
        (value,) = self._results()
        return value

    def _unread(self) -> dict[str, Any]:
        if "arguments" in self.__dict__.get("_read", ()):
            return {}
        handled = self.defaults | self.__dict__.get("_taken", set())
        return {name: item for name, item in self.arguments.items() if name not in handled}

    def _operands(self) -> list[Value]:
        return list(values_in(tuple(self.__dict__["arguments"].values())))


def call_of(node: Node) -> Call:
    return Call(op=node.op, outputs=node.outputs, arguments=node.args, defaults=node.defaults)
