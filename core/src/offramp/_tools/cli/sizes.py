"""`--size`, which names a dynamic size by its symbol or by an input's axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from offramp._errors import OfframpError
from offramp._ir import dims
from offramp._ir.dims import Sym
from offramp._ir.values import Value


def symbol_sizes(
    given: Mapping[str, Sequence[int]], methods: Sequence[Mapping[str, Value]]
) -> dict[str, list[int]]:
    """The `sizes=` for `given`. `methods` has each method's inputs by name."""
    axes = [
        (f"{name}:{axis}", f"{name}:{axis - value.rank}", dim)
        for inputs in methods
        for name, value in inputs.items()
        for axis, dim in enumerate(value.shape)
        if isinstance(dim, Sym)
    ]
    sizes: dict[str, list[int]] = {}
    for key, choices in given.items():
        found = [dim for *places, dim in axes if key in places]
        if any(key in dims.symbols([dim]) for *_, dim in axes):
            found = [dims.symbol(key)]
        if not found:
            listed = ", ".join(dict.fromkeys(f"{place} ({dim})" for place, _, dim in axes))
            raise OfframpError(
                f"--size: {key!r} is not a dynamic axis; as INPUT:AXIS, the model has "
                f"{listed or 'none'}"
            )
        for dim in dict.fromkeys(found):
            name = min(dims.symbols([dim]))
            sizes.setdefault(name, []).extend(_solved(key, dim, name, choices))
    return sizes


def _solved(key: str, dim: dims.Dim, name: str, choices: Sequence[int]) -> Iterator[int]:
    """The symbol's values. An input's axis is `scale * symbol + offset`."""
    offset = dims.evaluate(dim, {name: 0})
    scale = dims.evaluate(dim, {name: 1}) - offset
    for size in choices:
        if (size - offset) % scale:
            raise OfframpError(f"--size: the axis {key} is {dim}, so it cannot be {size}")
        yield (size - offset) // scale
