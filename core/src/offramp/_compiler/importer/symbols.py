"""Converts PyTorch's symbolic sizes to `Sym`."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from offramp._ir.data_sizes import DATA_SYMBOL, data_symbols
from offramp._ir.dims import Dim, apply, symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NO_NAMES: Mapping[Any, Dim] = {}


class NotInteger(Exception):
    """The expression cannot be written in integer arithmetic."""


def _fold(function: str) -> Callable[..., Dim]:
    return lambda *dims: functools.reduce(functools.partial(apply, function), dims)


# By the names of sympy's classes and of Python's syntax nodes. A condition is 0 or 1.
_BY_NAMES: dict[str, Any] = {
    "Add": lambda *dims: sum(dims),
    "Sub": lambda a, b: a - b,
    "USub": lambda a: -a,
    "Mul Mult And": lambda *dims: math.prod(dims),
    "FloorDiv CleanDiv": _fold("//"),
    "CeilDiv": lambda a, b: -(-a // b),
    "Mod PythonMod": _fold("%"),
    "Max max Or": _fold("max"),
    "Min min": _fold("min"),
    "Abs abs": lambda a: apply("max", a, -a),
    "Identity": lambda a: a,
    "Not": lambda a: 1 - a,
    "Equality Eq": _fold("=="),
    "Unequality NotEq": lambda a, b: 1 - apply("==", a, b),
    "StrictLessThan Lt": _fold("<"),
    "StrictGreaterThan Gt": lambda a, b: apply("<", b, a),
    "LessThan LtE": lambda a, b: 1 - apply("<", b, a),
    "GreaterThan GtE": lambda a, b: 1 - apply("<", a, b),
}
FUNCTIONS: dict[str, Callable[..., Dim]] = {
    name: function for names, function in _BY_NAMES.items() for name in names.split()
}


def _ratio(expression: Any, names: Mapping[Any, Dim]) -> tuple[Dim, Dim]:
    """A float expression as a numerator and a denominator, where floats would be exact."""
    kind, args = type(expression).__name__, expression.args
    if kind == "ToFloat":
        return from_sympy(args[0], names), 1
    if kind == "IntTrueDiv":
        return from_sympy(args[0], names), from_sympy(args[1], names)
    if expression.is_Number and (exact := Fraction(float(expression))).denominator <= 1024:
        return exact.numerator, exact.denominator
    if (
        kind == "Mul"
        and len(args) == 2
        and args[0].is_Number
        and args[1].func.__name__ == "ToFloat"
    ):
        (scale, divisor), (size, _) = _ratio(args[0], names), _ratio(args[1], names)
        return scale * size, divisor
    raise NotInteger


def from_sympy(expression: Any, names: Mapping[Any, Dim] = NO_NAMES) -> Dim:
    """`names` says what some of sympy's symbols stand for; the others keep their own names."""
    kind = type(expression).__name__
    if expression in (sympy.true, sympy.false):
        return int(bool(expression))
    if getattr(expression, "is_Integer", False):
        return int(expression)
    if expression.is_Symbol and expression.is_integer:
        return names[expression] if expression in names else symbol(expression.name)
    if kind in ("Pow", "PowByNatural") and expression.args[1] in range(1, 9):
        return math.prod([from_sympy(expression.args[0], names)] * int(expression.args[1]))
    if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
        numerator, denominator = _ratio(expression.args[0], names)
        if kind == "CeilToInt":
            return -(-numerator // denominator)
        if kind == "FloorToInt" or expression.args[0].is_nonnegative or _only_sizes(expression):
            return numerator // denominator
    elif kind in FUNCTIONS:
        return FUNCTIONS[kind](*(from_sympy(argument, names) for argument in expression.args))
    raise NotInteger


def _only_sizes(expression: Any) -> bool:
    """Whether it is made of positive numbers and symbols alone, so that truncating is flooring."""
    return all(atom.is_nonnegative for atom in expression.atoms())


def dim_of(size: Any, names: Mapping[Any, Dim] = NO_NAMES) -> Dim:
    """One size of a tensor. If we cannot compute it, it gets a symbol that depends on data."""
    if isinstance(size, int):
        return size
    try:
        return from_sympy(size.node.expr, names)
    except NotInteger:
        return symbol(f"opaque{zlib.crc32(str(size.node.expr).encode())}")


def depends_on_data(dims: Iterable[Dim]) -> bool:
    """Whether the shapes of the inputs leave any of these open."""
    return bool(data_symbols(dims))


def is_usable_name(name: str) -> bool:
    """Whether a symbol can have the name that the user gave its `Dim`."""
    reserved = DATA_SYMBOL.fullmatch(name) or re.fullmatch(r"s\d+|max|min", name)
    return name.isidentifier() and len(name) <= 32 and not reserved
