"""Sizes that are known only when a program is called.

A `Sym` is a polynomial in canonical form over atoms, so that `batch * 2` and `batch + batch`
compare equal. An atom is a symbol's name, or an integer function of two sizes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, TypeAlias, overload

from offramp._errors import FormatError, Refused

Atom: TypeAlias = "str | tuple[str, Dim, Dim]"
Monomial: TypeAlias = "tuple[Atom, ...]"

MAX_TOKENS = 512
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "max": max,
    "min": min,
    "==": lambda a, b: int(a == b),
    "<": lambda a, b: int(a < b),
}


@dataclass(frozen=True, repr=False)
class Sym:
    """A dynamic size.

    It supports `+ - * // %`, and `==` tells whether two sizes are always equal. Ordering it, or
    using it as an int or a bool, refuses the node being visited. `evaluate` gives its value in one
    call. It is hashable, and only Offramp makes one. Its symbols have the names of the user's
    `Dim`s, or else PyTorch's own, such as "s21".
    """

    _terms: tuple[tuple[Monomial, int], ...]

    def to_text(self) -> str:
        """The size as a payload should store it. Every later release reads this; `str` may vary."""
        return to_text(self)

    @staticmethod
    def from_text(text: str) -> Dim:
        """The inverse of `to_text`. Raises `FormatError` for any other text."""
        return from_text(text)

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self._terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect(
            (tuple(sorted(left + right, key=repr)), a * b)
            for left, a in self._terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return apply("//", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return apply("//", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return apply("%", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return apply("%", other, self)

    def _refuse(self, *_: object) -> NoReturn:
        raise Refused("a size that must be fixed is dynamic")

    __index__ = __int__ = __float__ = __bool__ = __truediv__ = __rtruediv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    @cached_property
    def _symbols(self) -> frozenset[str]:
        return frozenset().union(
            *(
                {atom} if isinstance(atom, str) else symbols(atom[1:])
                for monomial, _ in self._terms
                for atom in monomial
            )
        )

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def show(atom: Atom) -> str:
            if isinstance(atom, str):
                return atom
            name, a, b = atom
            if name.isalpha():
                return f"{name}({a}, {b})"
            left, right = (f"({x})" if " " in str(x) or "*" in str(x) else x for x in (a, b))
            return f"({left} {name} {right})"

        return " + ".join(
            "*".join([str(scale)] * (scale != 1 or not monomial) + [show(a) for a in monomial])
            for monomial, scale in self._terms
        ).replace("+ -", "- ")


Dim: TypeAlias = int | Sym
"""The size of one axis."""
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Sym):
        return dim._terms
    if isinstance(dim, float):
        raise Refused("a size that must be fixed is dynamic")
    return (((), operator.index(dim)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, scale in terms:
        total[monomial] = total.get(monomial, 0) + scale
    kept = sorted((t for t in total.items() if t[1]), key=lambda t: (-len(t[0]), repr(t[0])))
    return Sym(tuple(kept)) if kept and kept[0][0] else total.get((), 0)


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where `b` is one term that divides every term of `a`."""
    (divisor, scale), *more = _terms(b)
    if more or not scale:
        return None
    terms = []
    for monomial, factor in _terms(a):
        if factor % scale or any(monomial.count(x) < divisor.count(x) for x in divisor):
            return None
        rest = list(monomial)
        for atom in divisor:
            rest.remove(atom)
        terms.append((tuple(rest), factor // scale))
    return _collect(terms)


def symbol(name: str) -> Sym:
    return Sym((((name,), 1),))


def apply(function: str, a: Dim, b: Dim) -> Dim:
    """One of `// % max min == <` on two sizes. Comparisons give 0 or 1."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return _FUNCTIONS[function](a, b)
    if function in ("//", "%"):
        exact = 1 if a == b else _quotient(a, b)
        if exact is not None:
            return exact if function == "//" else 0
    elif isinstance(gap := a - b, int):
        result = _FUNCTIONS[function](gap, 0)
        return b + result if function.isalpha() else result
    return Sym(((((function, a, b),), 1),))


def symbols(dims: Iterable[Dim]) -> frozenset[str]:
    """The names that these sizes depend on."""
    return frozenset().union(*(dim._symbols for dim in dims if isinstance(dim, Sym)))


def is_nonnegative(dim: Dim) -> bool:
    """Whether the size is never below zero, as far as its form shows."""
    return all(
        scale >= 0 and all(map(_is_nonnegative_atom, monomial)) for monomial, scale in _terms(dim)
    )


def _is_nonnegative_atom(atom: Atom) -> bool:
    if isinstance(atom, str) or atom[0] in ("==", "<"):
        return True
    function, left, right = atom[0], is_nonnegative(atom[1]), is_nonnegative(atom[2])
    return {"%": right, "max": left or right}.get(function, left and right)


def substitute(dim: Dim, value_of: Callable[[Atom], Any]) -> Any:
    """The polynomial's value, given each atom's."""
    if not isinstance(dim, Sym):
        return dim
    return sum(scale * math.prod(map(value_of, monomial)) for monomial, scale in dim._terms)


def replace_symbols(dim: Dim, replacements: Mapping[str, Dim]) -> Dim:
    """The size with some of its symbols replaced by other sizes."""

    def value_of(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return replacements[atom] if atom in replacements else symbol(atom)
        return apply(atom[0], *(replace_symbols(operand, replacements) for operand in atom[1:]))

    replaced: Dim = substitute(dim, value_of)
    return replaced


@overload
def evaluate(item: Dim, sizes: Mapping[str, int], /) -> int: ...
@overload
def evaluate(item: tuple[Dim, ...], sizes: Mapping[str, int], /) -> tuple[int, ...]: ...
@overload
def evaluate(item: object, sizes: Mapping[str, int], /) -> Any: ...
def evaluate(item: Any, sizes: Mapping[str, int], /) -> Any:
    """A size, a shape or an attribute of an `Op`, with each `Sym` as its value in one call.

    `sizes` are those that `RuntimeAdapter.run` receives. Only an edited payload can make this raise
    `KeyError` or `ZeroDivisionError`.
    """
    if isinstance(item, tuple):
        return tuple([evaluate(each, sizes) for each in item])
    if not isinstance(item, Sym):
        return item

    def value_of(atom: Atom) -> int:
        if isinstance(atom, str):
            return sizes[atom]
        return _FUNCTIONS[atom[0]](evaluate(atom[1], sizes), evaluate(atom[2], sizes))

    return int(substitute(item, value_of))


def broadcast_shapes(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """NumPy's function of this name, for sizes that may be dynamic. The shapes must fit."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def _tokens(dim: Dim) -> Iterator[str]:
    for position, (monomial, scale) in enumerate(_terms(dim)):
        yield str(scale)
        for atom in monomial:
            if isinstance(atom, str):
                yield atom
            else:
                yield from (*_tokens(atom[1]), *_tokens(atom[2]), atom[0])
            yield "*"
        if position:
            yield "+"


def to_text(dim: Dim) -> str:
    """The size in postfix notation, as files store it."""
    return " ".join(_tokens(dim))


def from_text(text: str) -> Dim:
    """The inverse of `to_text`, for untrusted text."""
    tokens = text.split(" ", MAX_TOKENS)
    stack: list[Dim] = []
    try:
        for token in tokens:
            if token in ("+", "*", *_FUNCTIONS):
                b, a = stack.pop(), stack.pop()
                stack.append(
                    a + b if token == "+" else a * b if token == "*" else apply(token, a, b)
                )
                if len(repr(stack[-1])) > 4 * MAX_TOKENS:
                    raise ValueError(token)
            elif len(token) > 32:
                raise ValueError(token)
            else:
                stack.append(symbol(token) if token.isidentifier() else int(token))
        (dim,) = stack
    except (IndexError, ValueError, ZeroDivisionError, RecursionError):
        raise FormatError(f"{text[:60]!r} is not a size expression within the limits") from None
    return dim
