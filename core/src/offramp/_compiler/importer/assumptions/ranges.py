"""The sizes that an export holds for: each symbol's range, and its value in the example call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.importer.symbols import depends_on_data, is_usable_name
from offramp._ir.dims import Dim, Sym, apply
from offramp._ir.executable import Symbol
from offramp._ir.graph import Graph, leaves

_UNBOUNDED = 2**62


def symbolic_sizes(exported: ExportedProgram) -> Iterator[Any]:
    for node in exported.graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        for size in getattr(example, "shape", [example]):
            if isinstance(size, torch.SymInt):
                yield size.node


def example_sizes(exported: ExportedProgram, bound: frozenset[str]) -> dict[str, int]:
    sizes = dict.fromkeys(bound, 2)
    for size in symbolic_sizes(exported):
        hints = size.shape_env.backed_var_to_val
        sizes |= {s.name: int(hints[s]) for s in size.expr.free_symbols if s in hints}
    return sizes


def _dim_names(exported: ExportedProgram, roots: bool = False) -> Iterator[tuple[Any, str]]:
    """Each size that the user gave a named `Dim`, with that name. A saved export has lost them.

    `roots` adds the `n` of a `2*n` where no axis is `n` itself. Export raises its minimum to 2.
    """
    for size in symbolic_sizes(exported):
        names = size.shape_env.source_name_to_debug_name
        for symbol in size.expr.free_symbols:
            for source in size.shape_env.var_to_sources.get(symbol, ()):
                if source.name in names:
                    yield symbol, names[source.name]
                elif roots and (root := getattr(source, "source_name", None)):
                    yield symbol, root


def user_names(exported: ExportedProgram) -> dict[str, str]:
    """The user's name for each of PyTorch's symbols that has one."""
    named = _dim_names(exported, roots=True)
    by_name = {name: symbol.name for symbol, name in named if is_usable_name(name)}
    return {symbol: name for name, symbol in reversed(by_name.items())}


def symbol_ranges(exported: ExportedProgram, bound: frozenset[str]) -> tuple[Symbol, ...]:
    """Export traces as if no size were 0 or 1, and reports 2 where it was given no minimum.

    Those two sizes are allowed unless the user ruled them out.
    """
    ranges = {str(name): limits for name, limits in exported.range_constraints.items()}
    named = {symbol.name for symbol, _ in _dim_names(exported)}
    examples = example_sizes(exported, bound)
    found = []
    for name in sorted(bound):
        minimum, maximum = 0, None
        if name in ranges:
            lower, upper = int(max(ranges[name].lower, 0)), ranges[name].upper
            minimum = 0 if lower == 2 and name not in named else lower
            maximum = int(upper) if upper < _UNBOUNDED else None
        found.append(Symbol(name, minimum, maximum, examples[name]))
    return tuple(found)


def squeeze_guards(graph: Graph) -> Iterator[Dim]:
    """Export assumes that a squeeze keeps every dynamic axis, which it would not at size 1."""
    for node in graph.nodes:
        if node.op.startswith("aten.squeeze"):
            x = node.args["self"]
            dims = node.args.get("dim", tuple(range(x.rank)))
            for dim in leaves(dims) if x.rank else ():
                if isinstance(size := x.shape[dim], Sym) and not depends_on_data([size]):
                    yield 1 - apply("==", size, 1)
