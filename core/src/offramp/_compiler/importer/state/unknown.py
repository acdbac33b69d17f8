"""A placeholder for state that differs on every call, such as a counter or a growing list.

If `forward` traces to the same graph on every branch that tests the placeholder, then no value of
the state can change a result.
"""

import builtins
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

from offramp._compiler.importer.state.logs import is_only_logged
from offramp._torch_internals import pytree

_MAX_TESTS = 10_000


class DependsError(Exception):
    """The results depend on the state with these names."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self.names = names


class Branches:
    """Decides the branches on unknown values during one call, by their place in the code.

    Attributes:
        taken: The outcome at each place. One that is not given beforehand is False.
        used: The names of the unknown values that the call touched.
        needed: Those whose value it asked for, even if it then caught the error.
    """

    def __init__(self, taken: Mapping[Any, bool] | None = None) -> None:
        self.taken: dict[Any, bool] = dict(taken or {})
        self.used: set[str] = set()
        self.needed: set[str] = set()
        self.tests = 0

    def alternatives(self, given: int) -> list[dict[Any, bool]]:
        """The paths that leave this one at a place after the first `given`."""
        decided = list(self.taken.items())
        return [{**dict(decided[:i]), decided[i][0]: True} for i in range(given, len(decided))]


class Unknown:
    """Whatever is computed from it is unknown too. What needs its value raises `DependsError`."""

    _name: str
    _branches: Branches

    def __init__(self, name: str, branches: Branches) -> None:
        vars(self).update(_name=name, _branches=branches)

    def _derive(self, *args: Any, **kwargs: Any) -> "Unknown":
        self._branches.used.add(self._name)
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._branches.needed.add(self._name)
        raise DependsError(self._name)

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return self._derive()

    def __bool__(self) -> bool:
        branches = self._derive()._branches
        branches.tests += 1
        if branches.tests > _MAX_TESTS:  # A loop that it bounds.
            self._refuse()
        caller = sys._getframe(1)
        return branches.taken.setdefault((caller.f_code, caller.f_lasti), False)

    def __format__(self, spec: str = "") -> str:
        if not is_only_logged(sys._getframe(1)):
            self._refuse()
        return f"<{self._derive()._name}>"

    __repr__ = __format__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "Unknown":
        found = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Unknown))
        name = getattr(function, "__name__", "").partition(".")[0]
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if (in_place and not isinstance(args[0], Unknown)) or "out" in (kwargs or {}):
            found._refuse()
        return found._derive()

    __array_ufunc__ = None


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BINARY = (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift")
_WRITES = ("__setitem__", *(f"__i{name}__" for name in _BINARY))
for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "round", "contains"),
    *("call", "next", "getitem", "setitem", "delitem", "setattr"),
):
    setattr(Unknown, f"__{_name}__", Unknown._derive)
for _name in ("index", "int", "float", "complex", "hash", "iter", "len", "array"):
    setattr(Unknown, f"__{_name}__", Unknown._refuse)


def unknown_builtins() -> Any:
    """A context in which an unknown value has an unknown length and type."""
    return mock.patch.multiple(builtins, len=_len, isinstance=_isinstance)


def _len(item: Any, real: Callable[[Any], int] = len) -> Any:
    return item._derive() if type(item) is Unknown else real(item)


def _isinstance(item: Any, kind: Any, real: Callable[[Any, Any], bool] = isinstance) -> Any:
    if type(item) is not Unknown:
        return real(item, kind)
    package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    return real(item, kind) if package in ("torch", "offramp") else item._derive()


def require_known(items: Any) -> None:
    for leaf in pytree.tree_leaves(items):
        if isinstance(leaf, Unknown):
            leaf._refuse()
