"""Makes a call fail at sizes that the export does not hold for.

ExecuTorch checks only the maximum of a dynamic size, and drops assertions. So the file computes
the conditions itself, and indexes out of range if one is false. It computes them on tensors,
since export would prove them from its own assumptions on sizes, and leave them out.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from offramp._ir.dims import Atom, Dim, Sym, apply, substitute, symbol
from offramp._ir.executable import Signature

_FUNCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "//": functools.partial(torch.div, rounding_mode="floor"),
    "%": torch.remainder,
    "max": torch.maximum,
    "min": torch.minimum,
    "==": lambda a, b: (a == b).long(),
    "<": lambda a, b: (a < b).long(),
}


def conditions_of(signature: Signature) -> list[Dim]:
    """Each is 0 for a call that the file must refuse."""
    minima = (apply("<", s.minimum - 1, symbol(s.name)) for s in signature.symbols if s.minimum > 1)
    return [*signature.guards, *minima]


def checked(conditions: Sequence[Dim], sizes: Mapping[str, Any]) -> torch.Tensor:
    """A tensor of one element, whose kernel fails unless the conditions hold."""

    def number(size: Any) -> torch.Tensor:
        return torch.full((1,), size, dtype=torch.int64)

    @functools.cache
    def value_of(atom: Atom) -> torch.Tensor:
        if isinstance(atom, str):
            return number(sizes[atom])
        return _FUNCTIONS[atom[0]](tensor(atom[1]), tensor(atom[2]))

    def tensor(dim: Dim) -> torch.Tensor:
        return substitute(dim, value_of) if isinstance(dim, Sym) else number(dim)

    failed = (torch.cat([*map(tensor, conditions)]) == 0).sum(0, keepdim=True)
    return number(0).index_select(0, failed)
