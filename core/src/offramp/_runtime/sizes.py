"""Solves a program's symbols from the shapes of one call, and checks that call's sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from offramp._errors import InputError
from offramp._ir import dims
from offramp._ir.dims import Dim, Sym
from offramp._ir.executable import Signature, Symbol
from offramp._ir.values import Value
from offramp._runtime.trees import input_name

# An input's position, its axis (None for a Python int), the size it must have, and the one it has.
_Equation = tuple[int, int | None, Sym, int]


class SizeError(InputError):
    """The sizes of a call do not fit this variant. Another may take them."""


def bind_sizes(
    signature: Signature, inputs: Sequence[Value], arrays: Sequence[Any]
) -> dict[str, int]:
    """The value of each symbol, given the main block's inputs and a call's flat arguments.

    State may be left off `arrays`. Raises `InputError` unless the shapes fit the program.
    """
    equations = _equations(signature, inputs, arrays)
    sizes, sources = _solve(equations)

    def describe(equation: _Equation) -> str:
        position, axis, _, found = equation
        what = "is" if axis is None else "has size"
        where = "" if axis is None else f" on axis {axis}"
        return f"input {input_name(signature, position)} {what} {found}{where}"

    def because(dim: Dim) -> str:
        names = sorted(dims.symbols([dim]) & sizes.keys())
        return " and ".join(f"{describe(sources[name])} ({name})" for name in names)

    for guard, reason in zip(signature.guards, signature.reasons, strict=False):
        if _evaluate(guard, sizes) == 0:
            raise SizeError(f"{because(guard)}, which this program cannot take: {reason}")
    for symbol in signature.symbols:
        size = sizes.get(symbol.name, symbol.minimum)
        if size < symbol.minimum or (symbol.maximum is not None and size > symbol.maximum):
            source = sources.get(symbol.name)
            if source:
                raise SizeError(
                    f"{describe(source)}, outside the range that the model was exported for: "
                    f"{_range(source[2], symbol, sizes)}. Export it with a wider range"
                )
    for equation in equations:
        _, _, dim, found = equation
        if not dims.symbols([dim]) <= sizes.keys():
            raise SizeError(f"{describe(equation)}, but it must be of the form {dim}")
        if (wanted := _evaluate(dim, sizes)) != found:
            raise SizeError(
                f"{describe(equation)}, but it must be {dim} = {wanted}, since {because(dim)}"
            )
    for guard in signature.guards:
        if not _evaluate(guard, sizes):
            raise SizeError(
                f"the model was exported on the condition {guard}, which fails since "
                f"{because(guard) or 'no input gives its sizes'}"
            )
    return sizes


def _equations(
    signature: Signature, inputs: Sequence[Value], arrays: Sequence[Any]
) -> list[_Equation]:
    equations: list[_Equation] = [
        (position, None, dims.symbol(name), arrays[position])
        for position, name in signature.integers
    ]
    for position, (value, array) in enumerate(zip(inputs, arrays, strict=False)):
        shape = getattr(array, "shape", ())
        pairs = list(zip(value.shape, shape, strict=False))
        if len(shape) != value.rank or any(a != b for a, b in pairs if not isinstance(a, Sym)):
            raise SizeError(
                f"input {input_name(signature, position)} has shape {list(shape)}, but the model "
                f"was exported for {list(value.shape)}. To vary a size, lower with dynamic_shapes"
            )
        equations += [
            (position, axis, dim, found)
            for axis, (dim, found) in enumerate(pairs)
            if isinstance(dim, Sym)
        ]
    return equations


def _solve(equations: Sequence[_Equation]) -> tuple[dict[str, int], dict[str, _Equation]]:
    """Takes each symbol from the first size that is linear in it and has no other unknown."""
    sizes: dict[str, int] = {}
    sources: dict[str, _Equation] = {}
    solved = -1
    while solved < len(sizes):
        solved = len(sizes)
        for equation in equations:
            _, _, dim, found = equation
            unknown = dims.symbols([dim]).difference(sizes)
            if len(unknown) != 1:
                continue
            (name,) = unknown
            known = {other: sizes.get(other, 0) for other in dims.symbols([dim])}
            offset, next_up = _evaluate(dim, known), _evaluate(dim, known | {name: 1})
            if offset is None or next_up is None or offset == next_up:
                continue
            size = (found - offset) // (next_up - offset)
            if _evaluate(dim, known | {name: size}) == found:
                sizes[name], sources[name] = size, equation
    return sizes, sources


def _evaluate(dim: Dim, sizes: dict[str, int]) -> int | None:
    try:
        return dims.evaluate(dim, sizes)
    except (ZeroDivisionError, KeyError):
        return None


def _range(dim: Sym, symbol: Symbol, sizes: dict[str, int]) -> str:
    """The symbol's range, in terms of the size that it was solved from."""
    lowest = _evaluate(dim, sizes | {symbol.name: symbol.minimum})
    if symbol.maximum is None:
        return f"{lowest} or more"
    return f"{lowest} to {_evaluate(dim, sizes | {symbol.name: symbol.maximum})}"
