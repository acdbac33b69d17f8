"""The base classes of views, which are read-only and record which fields a visitor reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Self, dataclass_transform

from offramp._ir.graph import Node, values_in
from offramp._ir.values import Value

_RESULTS = ("output", "outputs", "indices_output", "mean_output", "rstd_output")
# Where a view records the fields and the arguments that were read.
_MARKS = ("_read", "_taken")


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
class View:
    """The meaning of a node, with defaults filled, axes non-negative and lists expanded.

    If a visitor never reads a field that has a default and is not at it, the node is refused in
    that field's name. So a visitor cannot drop an argument, or one that a later release adds.
    Where a field changes nothing for your engine, say so by reading it: `_ = node.keepdim`.

    Views are frozen dataclasses with keyword fields. Make one, or `dataclasses.replace` one, to
    pass to `Builder.visit`. Copying a view reads all its fields; printing it reads none.
    """

    _defaults: ClassVar[dict[str, Any]] = {}
    # The allowed values of each string field. Released visitors may end in an `else`, so a new
    # function or mode needs a new view, or a new field with a default.
    _choices: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True, repr=False)(cls)
        fields = [f for f in dataclasses.fields(cls) if f.name[0] != "_"]  # type: ignore[arg-type]
        cls._defaults = {f.name: f.default for f in fields if f.default is not MISSING}

    def __post_init__(self) -> None:
        for name, choices in self._choices.items():
            if self.__dict__[name] not in choices:
                raise ValueError(f"{name} of {self!r} must be one of {', '.join(choices)}")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={item!r}" for name, item in self._fields().items())
        return f"{type(self).__name__}({fields})"

    def __getattribute__(self, name: str) -> Any:
        if name[0] != "_":
            self.__dict__.setdefault("_read", set()).add(name)
        return object.__getattribute__(self, name)

    def _fields(self) -> dict[str, Any]:
        return {name: item for name, item in self.__dict__.items() if name[0] != "_"}

    def _replace(self, **changes: Any) -> Self:
        """A copy that has not been read yet."""
        kept = {name: item for name, item in self.__dict__.items() if name not in _MARKS}
        return type(self)(**{**kept, **changes})

    def _as_channels_last(self, input: Value, output: Value) -> Self:
        return self._replace(input=input, output=output)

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


def one_of(**names: str) -> dict[str, tuple[str, ...]]:
    """A view's `_choices`, from the words that each field may be."""
    return {field: tuple(words.split()) for field, words in names.items()}


class Window(View):
    """A view whose `stride`, `padding` and `dilation` have one entry per spatial axis.

    One that is left out is filled with entries that change nothing, and those are its default.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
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
    string, a `Named`, None, or a tuple of those. Leaving one unread that is not at its default
    refuses the node.

    Attributes:
        op: Such as "mylib.swish.default".
        outputs: The results. One that nothing uses is None.
        arguments: All the arguments, in the schema's order. Reading this counts as reading each.
    """

    op: str
    outputs: tuple[Value | None, ...]
    arguments: Mapping[str, Any]
    _at_default: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Any:
        """The argument of that name."""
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
        handled = self._at_default | self.__dict__.get("_taken", set())
        return {name: item for name, item in self.arguments.items() if name not in handled}

    def _operands(self) -> list[Value]:
        return list(values_in(tuple(self.__dict__["arguments"].values())))


def call_of(node: Node) -> Call:
    return Call(op=node.op, outputs=node.outputs, arguments=node.args, _at_default=node.defaults)
