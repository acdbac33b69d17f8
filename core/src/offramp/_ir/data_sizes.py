"""Sizes that depend on data, such as the number of rows in `x[mask]`.

The inputs' shapes leave their symbols open. The first value that has such a symbol as the whole
size of an axis binds it, and later steps get it among their `sizes`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from offramp._ir.dims import Dim, Sym, symbols
from offramp._ir.executable import Symbol
from offramp._ir.graph import Node
from offramp._ir.values import Value

# PyTorch's names for unbacked sizes, and ours for sizes that integer arithmetic cannot express
# and for the groups of a grouped matmul.
DATA_SYMBOL = re.compile(r"(z?uf?|zf|opaque|group_rows)\d+")
# An ordered node of this op only keeps alive the value that binds a size. Placement drops it.
KEEP_SIZE = "aten.sym_size.int"


def is_marker(node: Node) -> bool:
    return node.op == KEEP_SIZE and node.ordered


def data_symbols(dims: Iterable[Dim]) -> frozenset[str]:
    return frozenset(filter(DATA_SYMBOL.fullmatch, symbols(dims)))


def in_shapes(values: Iterable[Value]) -> frozenset[str]:
    return data_symbols([size for value in values for size in value.shape if type(size) is Sym])


def in_node(node: Node) -> frozenset[str]:
    return in_shapes(node.runtime_values()) | data_symbols(node.sizes())


def bindings(value: Value) -> Iterator[tuple[str, int]]:
    """The symbols that the value's shape gives, each with its axis."""
    for axis, size in enumerate(value.shape):
        if isinstance(size, Sym) and DATA_SYMBOL.fullmatch(name := str(size)):
            yield name, axis


def measured(pairs: Iterable[tuple[Value, Any]]) -> dict[str, int]:
    """The sizes that some arrays or tensors give to the symbols of their values."""
    return {name: item.shape[axis] for value, item in pairs for name, axis in bindings(value)}


def declared(names: Iterable[str]) -> dict[str, Symbol]:
    """The symbols as plugins see them. They have no limit, and their example is nominal."""
    return {name: Symbol(name, example=2) for name in sorted(names)}
