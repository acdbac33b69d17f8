"""Dynamic sizes, between the graph's symbols and those of a new export."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim as ExportedDim

from offramp._compiler.importer.model import Model
from offramp._errors import OfframpError
from offramp._ir.dims import Atom, Dim, Sym, evaluate, substitute, symbols
from offramp._ir.executable import Symbol, Tree
from offramp._ir.values import Value
from offramp._torch_internals.tools import assume

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "==": lambda a, b: torch.sym_ite(a == b, 1, 0),
    "<": lambda a, b: torch.sym_ite(a < b, 1, 0),
}


def leaves_of(tree: Tree) -> list[Tree]:
    """The leaves and the literals. ExecuTorch takes and returns both, in this order."""
    if tree.kind in ("leaf", "literal"):
        return [tree]
    return [leaf for child in tree.children for leaf in leaves_of(child)]


def require_bounds(model: Model) -> None:
    """ExecuTorch plans all memory ahead, and would take the example's size for a missing bound."""
    arguments = model.signature.arguments
    names = [
        name
        for name, tree in zip(arguments.keys, arguments.children, strict=True)
        for leaf in leaves_of(tree)
        if leaf.kind == "leaf"
    ]
    unbounded = {symbol.name for symbol in model.signature.symbols if symbol.maximum is None}
    for name, value in zip(names, model.graph.inputs, strict=False):
        if value.dtype == "py_int":
            raise OfframpError(
                f"input {name!r} is a dynamic Python int, which a .pte file cannot take: pass it "
                "as a tensor, or leave it out of dynamic_shapes"
            )
        for axis, dim in enumerate(value.shape):
            if symbols([dim]) & unbounded:
                raise OfframpError(
                    f"axis {axis} of input {name!r} has no upper bound, and ExecuTorch plans its "
                    "memory ahead: export with Dim(name, max=...) or Dim.DYNAMIC(max=...)"
                )


def ranges_of(value: Value, known: Iterable[Symbol]) -> dict[int, Any]:
    """An input's entry in `dynamic_shapes`."""
    maxima = {symbol.name: symbol.maximum or 0 for symbol in known}
    return {
        axis: ExportedDim.DYNAMIC(max=evaluate(dim, maxima))
        for axis, dim in enumerate(value.shape)
        if isinstance(dim, Sym)
    }


def traced_size(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """As `evaluate`, where the sizes are PyTorch's symbolic ints."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, str):
            return sizes[atom]
        return _FUNCTIONS[atom[0]](traced_size(atom[1], sizes), traced_size(atom[2], sizes))

    return substitute(dim, value_of)


def bind(values: Sequence[Value | None], tensors: Sequence[Any], sizes: dict[str, Any]) -> None:
    """Add the symbols that these tensors' shapes give. Each is `(size - offset) / scale`."""
    for dim, size in _dynamic_axes(values, tensors):
        name, *others = symbols([dim])
        if not others and name not in sizes:
            offset = evaluate(dim, {name: 0})
            scale = evaluate(dim, {name: 1}) - offset
            sizes[name] = size if (scale, offset) == (1, 0) else (size - offset) // scale


def relate(values: Sequence[Value], tensors: Sequence[Any], sizes: Mapping[str, Any]) -> None:
    """Tell the export which of its input sizes go together."""
    for dim, size in _dynamic_axes(values, tensors):
        assume(size == traced_size(dim, sizes))


def _dynamic_axes(values: Sequence[Value | None], tensors: Sequence[Any]) -> list[tuple[Sym, Any]]:
    return [
        (dim, tensor.shape[axis])
        for value, tensor in zip(values, tensors, strict=False)
        for axis, dim in enumerate(value.shape if value else ())
        if isinstance(dim, Sym)
    ]
