"""Makes a call fail at sizes that the export does not hold for.

ExecuTorch checks only the maximum of a dynamic size, and drops assertions. So the file computes
the conditions itself, and indexes out of range if one is false. It computes them on tensors,
since export would prove them from its own assumptions on sizes, and leave them out.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from offramp._ir.dims import Atom, Dim, Sym, apply, substitute, symbol, symbols
from offramp._ir.executable import Signature
from offramp._ir.values import Value

_FUNCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "//": functools.partial(torch.div, rounding_mode="floor"),
    "%": torch.remainder,
    "max": torch.maximum,
    "min": torch.minimum,
    "==": lambda a, b: (a == b).long(),
    "<": lambda a, b: (a < b).long(),
}


class SizeCheck:
    """The export's guards on input sizes, as ops in the file. False if there are none."""

    def __init__(self, signature: Signature, inputs: Sequence[Value]) -> None:
        bounded = (s for s in signature.symbols if s.minimum > 1)
        # Each is 0 for a call that the file must refuse.
        # A delegate fails on an empty tensor by itself.
        not_empty = {1 - apply("==", symbol(s.name), 0) for s in signature.symbols}
        self.conditions: list[Dim] = [g for g in signature.guards if g not in not_empty]
        self.conditions += [apply("<", s.minimum - 1, symbol(s.name)) for s in bounded]
        axes = [
            (position, axis, dim)
            for position, value in enumerate(inputs)
            for axis, dim in enumerate(value.shape)
            if isinstance(dim, Sym) and 0 not in value.shape
        ]
        uses = Counter(name for *_, dim in axes for name in symbols([dim]))
        free = {symbol(name) for name, count in uses.items() if count == 1}
        # The axes that share a size with another, or have one such as `2 * n`.
        self.related = [entry for entry in axes if entry[2] not in free]

    def __bool__(self) -> bool:
        return bool(self.conditions or self.related)

    def trace(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any]) -> torch.Tensor:
        """A tensor of one element, whose kernel fails unless the inputs' sizes are allowed."""

        @functools.cache
        def value_of(atom: Atom) -> torch.Tensor:
            if isinstance(atom, str):
                return _number(sizes[atom])
            return _FUNCTIONS[atom[0]](tensor(atom[1]), tensor(atom[2]))

        @functools.cache
        def tensor(dim: Dim) -> torch.Tensor:
            return substitute(dim, value_of) if isinstance(dim, Sym) else _number(dim)

        failures = [tensor(condition) == 0 for condition in self.conditions]
        failures += [_length(inputs[i], axis) != tensor(dim) for i, axis, dim in self.related]
        return _number(0).index_select(0, torch.cat(failures).sum(0, keepdim=True))


def _number(size: Any) -> torch.Tensor:
    return torch.full((1,), size, dtype=torch.int64)


def _length(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Counts along the axis. Export would read `x.shape` from any input that should have it."""
    for other in reversed(range(x.ndim)):
        if other != axis:
            x = torch.ops.aten.slice.Tensor(x, other, 0, 1)
    return torch.ones_like(x, dtype=torch.int64).sum().reshape(1)
