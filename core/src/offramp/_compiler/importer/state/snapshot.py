"""The Python state that a module can reach: what changed in it, and how to put it back."""

import enum
import functools
import io
import logging
import operator
import queue
import random
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from offramp._compiler.importer.state import contents
from offramp._compiler.importer.state.unknown import Unknown
from offramp._torch_internals.importing import CALL_OVERRIDE, MODULE_TABLES, FakeTensor

ABSENT: Any = object()
_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_NOT_STATE = (
    *(types.ModuleType, enum.Enum, io.IOBase, logging.Filterer, Unknown, FakeTensor),
    *(threading.Thread, threading.Condition, threading.Event, queue.Queue),
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


@dataclass(frozen=True)
class Slot:
    """A place that holds one value: an attribute, an item, a global or a closure's variable."""

    holder: Any = field(compare=False)
    identity: int
    key: Any
    name: str = field(compare=False)

    def get(self) -> Any:
        items = self.holder if type(self.holder) is dict else _items(self.holder)
        return items.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict | list | deque):
            if value is ABSENT:
                del self.holder[self.key]
            else:
                self.holder[self.key] = value
        else:
            kind: Any = type if isinstance(self.holder, type) else object
            if value is ABSENT:
                kind.__delattr__(self.holder, self.key)
            else:
                kind.__setattr__(self.holder, self.key, value)


@dataclass
class _Record:
    """What one object held. `path` has a `{}` for a key, and `parent` is where the object is."""

    holder: Any
    path: str
    parent: Slot | None
    # Whether the keys are names of variables, so that a new one is no change of structure.
    named: bool
    saved: Any = None
    # Of a Python module's globals, those that a function names.
    only: tuple[str, ...] | None = None

    def items(self) -> dict[Any, Any]:
        if self.only is None:
            return _items(self.holder)
        return {key: self.holder[key] for key in self.only if key in self.holder}

    def slot(self, key: Any) -> Slot:
        label = str(key) if self.named else repr(key)
        return Slot(self.holder, id(self.holder), key, label.join(self.path.rsplit("{}", 1)))


class Snapshot:
    """Records attributes, containers, arrays, and the variables of code that is not installed.

    Attributes:
        tensors: The slots that hold tensors, with what they held.
        iterators: The slots that hold iterators, whose position cannot be saved.
    """

    def __init__(self, model: torch.nn.Module, earlier: "Snapshot | None" = None) -> None:
        """Reuses the copies of arrays and tensors in `earlier`, if no code has run since."""
        self._copies = {id(r.holder): r.saved for r in earlier._opaque} if earlier else {}
        # The names in the code that was visited, and the methods that it has not named so far.
        self._named = {"forward"}
        self._methods: dict[str, list[Any]] = defaultdict(list)
        self.tensors: dict[Slot, torch.Tensor] = {}
        self.iterators: list[Slot] = []
        self._keyed: list[_Record] = []
        self._opaque: list[_Record] = []
        # Most of a module's attributes are empty tables of hooks, which need no record each.
        self._empty: list[tuple[dict[Any, Any], _Record, Any]] = []
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[Any, str, Slot | None]] = deque([(model, "", None)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def changes(self) -> Iterator[tuple[Slot, Any, Any]]:
        """Each slot with its old and new value. Both are `ABSENT` if that changed inside."""
        for record in self._keyed:
            old, new = record.saved, record.items()
            if _identical(old, new):
                continue
            if not record.named and record.parent and list(old) != list(new):
                yield record.parent, ABSENT, ABSENT
                continue
            for key in old | new:
                before, after = old.get(key, ABSENT), new.get(key, ABSENT)
                if before is not after and not _equal_scalars(before, after):
                    yield record.slot(key), before, after
        yield from ((record.slot(key), ABSENT, ABSENT) for now, record, key in self._empty if now)
        for record in self._opaque:
            held = record.holder, record.saved
            if record.parent and contents.differs(*held) and not contents.is_traced(*held):
                yield record.parent, ABSENT, ABSENT

    def restore(self) -> None:
        for record in self._keyed:
            holder, old, new = record.holder, record.saved, record.items()
            if _identical(old, new):
                continue
            if isinstance(holder, list | deque):
                holder.clear()
                holder.extend(old.values())
                continue
            if isinstance(holder, dict) and not record.named and list(old) != list(new):
                holder.clear()
                new = {}
            for key in old | new:
                if old.get(key, ABSENT) is not new.get(key, ABSENT):
                    record.slot(key).set(old.get(key, ABSENT))
        for table, _, _ in self._empty:
            table.clear()
        for record in self._opaque:
            if contents.differs(record.holder, record.saved):
                contents.put_back(record.holder, record.saved)

    def _visit(self, item: Any, name: str, slot: Slot | None) -> None:
        kind = type(item)
        if slot and issubclass(kind, torch.Tensor):
            self.tensors[slot] = item
        if id(item) in self._seen or issubclass(kind, _NOT_STATE):
            return
        self._seen[id(item)] = item
        prefix = f"{name}." if name else ""
        if issubclass(kind, torch.nn.Module):
            self._visit_module(item, prefix, slot)
        elif issubclass(kind, torch.Tensor):
            # Export swaps a module's parameters and buffers for fakes, but may write to others.
            swapped = slot and self._seen.get(slot.identity) is MODULE_TABLES
            if kind is torch.Tensor and not swapped and contents.is_dense(item):
                self._record_contents(item, name, slot)
            else:
                del self._seen[id(item)]
        elif issubclass(kind, (set, bytearray, np.ndarray, *contents.GENERATORS)):
            if not issubclass(kind, (np.memmap, random.SystemRandom)):
                self._record_contents(item, name, slot)
        elif issubclass(kind, tuple):
            self._pending += [
                (each, f"{name}[{i}]", slot and Slot(slot.holder, slot.identity, slot.key, name))
                for i, each in enumerate(item)
                if type(each) not in _SCALARS
            ]
        elif issubclass(kind, dict | list | deque):
            self._record(_Record(item, f"{name}[{{}}]", slot, False))
            if kind.__module__ not in ("builtins", "collections"):
                self._visit_object(item, prefix, slot)
        elif kind is types.MethodType:
            self._pending += [(item.__self__, name, None), (item.__func__, name, None)]
        elif kind is functools.partial:
            self._pending.append(((item.func, item.args, item.keywords), name, slot))
        elif kind is types.FunctionType:
            self._visit_function(item)
        elif issubclass(kind, type):
            if _is_user_code(item.__module__):
                self._visit_class(item)
        elif kind in (staticmethod, classmethod, property):
            self._pending.append((item.fget if kind is property else item.__func__, name, None))
        elif kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self.iterators += [slot] if slot and slot.get() is item else []
        elif kind.__module__.partition(".")[0] != "torch":
            self._visit_object(item, prefix, slot)

    def _visit_module(self, module: torch.nn.Module, prefix: str, slot: Slot | None) -> None:
        attributes = vars(module)
        for name in MODULE_TABLES:
            if isinstance(members := attributes.get(name), dict):
                self._seen[id(members)] = MODULE_TABLES
                self._record(_Record(members, prefix + "{}", slot, True))
        self._visit_object(module, prefix, slot)

    def _visit_object(self, item: Any, prefix: str, slot: Slot | None) -> None:
        if type(item).__dictoffset__ and type(attributes := vars(item)) is dict:
            self._record(_Record(attributes, prefix + "{}", slot, True))
        if _slots(type(item)) and not isinstance(item, dict | list | deque):
            self._record(_Record(item, prefix + "{}", slot, True))
        self._pending.append((type(item), "", None))

    def _visit_class(self, kind: type) -> None:
        record = _Record(kind, f"{kind.__name__}.{{}}", None, True, _items(kind))
        self._keyed.append(record)
        for key, value in record.saved.items():
            if isinstance(value, _METHODS) and key not in self._named:
                self._methods[key].append(value)
            else:
                self._follow(record, {key: value})
        self._pending += [
            (each, "", None) for each in (*kind.__bases__, vars(kind).get("__call__"))
        ]

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append((getattr(function, "__wrapped__", None), "", None))
        if not _is_user_code(function.__globals__.get("__name__")):
            return
        code, name = function.__code__, function.__name__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._record(_Record(cell, variable, None, True))
        self._pending += [(vars(function), name, None), (function.__defaults__, name, None)]
        names = tuple(_names(code))
        self._record(_Record(function.__globals__, "{}", None, True, only=names))
        self._named.update(names)
        self._pending += [(each, "", None) for key in names for each in self._methods.pop(key, ())]

    def _record_contents(self, item: Any, name: str, slot: Slot | None) -> None:
        saved = self._copies[id(item)] if id(item) in self._copies else contents.save(item)
        self._opaque.append(_Record(item, name, slot, False, saved))

    def _record(self, record: _Record) -> None:
        record.saved = record.items()
        self._keyed.append(record)
        self._follow(record, record.saved)

    def _follow(self, record: _Record, items: Mapping[Any, Any]) -> None:
        for key, value in items.items():
            if type(value) in _SCALARS:
                continue
            if type(value) is OrderedDict and not value:
                self._empty.append((value, record, key))
            elif key != CALL_OVERRIDE:
                slot = record.slot(key)
                self._pending.append((value, slot.name, slot))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_user_code(module: Any) -> bool:
    """Whether the Python module of that name is the user's own, and not an installed library."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "offramp"):
        return False
    return not (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_LIBRARIES)


def _slots(kind: type) -> list[str]:
    declared = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in declared for member in vars(base).values())
    return [member.__name__ for member in members if type(member) is types.MemberDescriptorType]


def _items(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict((OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder))
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if isinstance(holder, type):
        return {key: value for key, value in vars(holder).items() if not key.startswith("__")}
    names = ["cell_contents"] if isinstance(holder, types.CellType) else _slots(type(holder))
    items = {}
    for name in names:
        try:
            items[name] = object.__getattribute__(holder, name)
        except (AttributeError, ValueError):
            continue
    return items


def _identical(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    return list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))


def _equal_scalars(old: Any, new: Any) -> bool:
    comparable = type(old) in _SCALARS or type(old) in (torch.dtype, torch.device)
    return comparable and type(old) is type(new) and repr(old) == repr(new)
