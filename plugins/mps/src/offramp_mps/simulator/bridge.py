"""Objects that accept only the selectors, argument types and constants that Apple declares.

The two tables beside this file were generated from PyObjC's scan of the macOS 26.5 SDK.
"""

from __future__ import annotations

import csv
import functools
from collections.abc import Callable, Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any

from offramp.sdk import EngineError

Row = dict[str, str]
# Implementations by class and selector. Each takes the receiver, then all arguments except `name:`.
Methods = dict[tuple[str, str], Callable[..., Any]]

_NULLABLE = {"name", "gammaTensor", "betaTensor", "targetOperations", "executionDescriptor"}
_RANGES = {
    "NSUInteger": range(2**64),
    "NSInteger": range(-(2**63), 2**63),
    "uint32_t": range(2**32),
    "uint64_t": range(2**64),
}
_EXACT = {"BOOL": bool, "double": float, "float": float, "NSString *": str, "NSNumber *": int}


class Violation(EngineError):
    """A call that a Mac would reject or abort on, or that the simulator does not implement."""

    def __init__(self, complaint: str) -> None:
        super().__init__(f"MPSGraph simulator: {complaint}")


def need(condition: object, complaint: str) -> None:
    if not condition:
        raise Violation(complaint)


def _table(name: str) -> list[Row]:
    text = resources.files("offramp_mps.simulator").joinpath(name).read_text("utf-8")
    return list(csv.DictReader(text.splitlines(), delimiter="\t"))


SELECTORS = {(row["class"], row["selector"]): row for row in _table("mpsgraph-selectors.tsv")}
_ENUMS = _table("mpsgraph-enums.tsv")


class Constant(int):
    """An enum constant that records its enum, so that mixing up two enums is caught."""

    enum: str
    name: str

    @classmethod
    def of(cls, row: Row) -> Constant:
        constant = cls(row["value"])
        constant.enum, constant.name = row["enum"], row["name"]
        return constant


CONSTANTS = {row["name"]: Constant.of(row) for row in _ENUMS}


class Object:
    """An Objective-C object, or a class if `_kind` says so. `fields` are its properties."""

    def __init__(self, mac: Mac, name: str, kind: str, fields: dict[str, Any]) -> None:
        self.mac, self.class_name, self._kind, self.fields = mac, name, kind, fields

    def __getattr__(self, method: str) -> Callable[..., Any]:
        selector = method.replace("_", ":")
        row = SELECTORS.get((self.class_name, selector))
        if (self._kind, selector) == ("class", "alloc"):
            return lambda: Object(self.mac, self.class_name, "allocated", {})
        if (self._kind, selector, row) == ("allocated", "init", None):
            return lambda: self.mac.new(self.class_name)
        if row is None or row["note"] == "unavailable" or self._kind != _receiver(row):
            raise AttributeError(f"{self._kind} {self.class_name} has no selector {selector}")
        release = tuple(map(int, row["min_macos"].split(".")))
        need(release <= self.mac.release, f"{selector} needs macOS {row['min_macos']}")
        return functools.partial(self._send, row)

    def _send(self, row: Row, *arguments: Any) -> Any:
        selector = row["selector"]
        labels = selector.split(":")[:-1]
        need(len(arguments) == len(labels), f"{selector} takes {len(labels)} arguments")
        for label, declared, argument in zip(
            labels, row["arg_types"].split("; "), arguments, strict=False
        ):
            if not (label in _NULLABLE if argument is None else _fits(argument, declared)):
                raise Violation(f"{label} of {selector} must be {declared}, not {argument!r:.80}")
        implementation = self.mac.methods.get((self.class_name, selector))
        if implementation is None:
            return self._by_convention(selector, labels, arguments)
        try:
            return implementation(self, *arguments[: len(labels) - (labels[-1:] == ["name"])])
        except ValueError as error:
            raise Violation(f"a Mac would abort in {selector}: {error}") from error

    def _by_convention(self, selector: str, labels: list[str], arguments: tuple[Any, ...]) -> Any:
        """Initializers, factories, setters and getters, which only store and return properties."""
        if self._kind != "instance":
            names = [_lower(label.rpartition("With")[2]) for label in labels]
            return self.mac.new(self.class_name, **dict(zip(names, arguments, strict=True)))
        if selector.startswith("set") and len(labels) == 1:
            self.fields[_lower(labels[0].removeprefix("set"))] = arguments[0]
            return None
        need(selector in self.fields, f"{self.class_name} {selector} is not simulated")
        return self.fields[selector]

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


def _lower(name: str) -> str:
    return name[:1].lower() + name[1:]


def _receiver(row: Row) -> str:
    return "allocated" if row["selector"].startswith("init") else row["kind"]


def _fits(argument: Any, declared: str) -> bool:
    """Exact Python types only: PyObjC does not take NumPy's numbers for Objective-C's."""
    if declared in _RANGES:
        return type(argument) is int and argument in _RANGES[declared]
    if declared in _EXACT:
        return type(argument) is _EXACT[declared]
    if declared == "MPSShape *" or declared.startswith("NSArray<"):
        item = "NSNumber *" if declared == "MPSShape *" else declared[len("NSArray<") : -len("> *")]
        return type(argument) is list and all(_fits(entry, item) for entry in argument)
    if declared == "MPSGraphTensorShapedTypeDictionary *":
        return type(argument) is dict and all(
            _fits(key, "MPSGraphTensor *") and _fits(entry, "MPSGraphShapedType *")
            for key, entry in argument.items()
        )
    if isinstance(argument, Object):
        name = argument.class_name
        return argument._kind == "instance" and declared in (f"{name} *", f"id<{name}>")
    return isinstance(argument, Constant) and argument.enum == declared


class Mac:
    """One release of macOS, with the methods that are simulated."""

    def __init__(self, release: tuple[int, int], methods: Methods) -> None:
        self.release, self.methods = release, methods

    def new(self, class_name: str, /, **fields: Any) -> Object:
        return Object(self, class_name, "instance", fields)

    def module(self, framework: str, **functions: Callable[[], Any]) -> SimpleNamespace:
        members: Mapping[str, Any] = {
            row["name"]: CONSTANTS[row["name"]] for row in _ENUMS if row["framework"] == framework
        }
        names = {name for name, _ in SELECTORS if name.startswith("MPSGraph")}
        classes = {name: Object(self, name, "class", {}) for name in names}
        owned = classes if framework == "MetalPerformanceShadersGraph" else {}
        return SimpleNamespace(**members, **owned, **functions)
