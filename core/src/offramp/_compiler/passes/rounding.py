"""Finds where a model relies on the rounding of float16 or bfloat16.

Elsewhere, skipping a rounding only makes the result more accurate.
"""

from offramp._compiler.importer.readers import view_of
from offramp._ir.graph import Graph, Node
from offramp._ir.half import HALF_DTYPES
from offramp._ir.values import Value, is_float
from offramp._ir.views import elementwise, movement

CAST = "aten._to_copy.default"

_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
# A change in the last bit of an operand can make the result of these jump.
_DISCONTINUOUS = _COMPARISONS | frozenset(
    [
        *("floor", "ceil", "round", "trunc", "fix", "frac", "floor_divide", "remainder", "fmod"),
        *("isinf", "isposinf", "isneginf", "isfinite", "nan_to_num", "isclose", "isin", "equal"),
        *("bucketize", "searchsorted", "histc", "mode", "unique_consecutive", "unique_dim"),
        *("_unique", "_unique2", "threshold", "hardshrink", "item", "_local_scalar_dense"),
    ]
)
# These only move elements, and have no view.
_MOVES = frozenset(
    [
        *("copy", "select_scatter", "stack", "unbind", "chunk", "repeat", "roll", "narrow"),
        *("repeat_interleave", "tile", "index_copy"),
    ]
)


def is_half(value: Value) -> bool:
    return value.dtype in HALF_DTYPES


def name_of(node: Node) -> str:
    """An ATen op without its namespace and overload, or the empty string."""
    return node.op.split(".")[1] if node.op.startswith("aten.") else ""


def only_moves(node: Node) -> bool:
    """Whether each element of the node's results is an element of an operand, of the same dtype."""
    floats = [value for value in (*node.values(), *node.results()) if is_float(value.dtype)]
    if len({value.dtype for value in floats}) != 1 or not all(map(is_half, node.results())):
        return False
    view = view_of(node)
    if view is None:
        return name_of(node) in _MOVES
    if isinstance(view, movement.IndexPut):
        return not view.accumulate
    makes_elements = isinstance(view, movement.Pad | movement.Full | movement.Arange)
    return type(view).__module__ == movement.__name__ and not makes_elements


def is_elementwise(node: Node) -> bool:
    return name_of(node) in ("add", "sub", "rsub", "mul", "div", "pow", "arange", "full") or (
        type(view_of(node)).__module__ in (elementwise.__name__, movement.__name__)
    )


def from_inputs(graph: Graph) -> set[Node]:
    """The nodes that the inputs reach by elementwise ops and data movement alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        floats = (value for value in node.operands() if is_float(value.dtype))
        sources = (graph.producers[value] for value in floats if value in graph.producers)
        if all(source in found for source in sources) and is_elementwise(node):
            found.add(node)
    return found


def rounding_nodes(graph: Graph, early: set[Node]) -> set[Node]:
    """The nodes that must see their operands rounded to 16 bits, as they do in eager mode.

    Where such an operand comes from `early` nodes, those round too, so it has eager's very bits.
    """
    found: set[Node] = set()
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        if _is_discontinuous(node) or (node in early and not exact.isdisjoint(node.results())):
            found.add(node)
            exact.update(node.operands())
        elif node.op == CAST and is_half(result := node.results()[0]):
            found.update(_round_trip(graph, node.args["self"], result))
    return found


def _is_discontinuous(node: Node) -> bool:
    name = name_of(node)
    if node.op == CAST:
        return node.results()[0].dtype.startswith(("int", "uint"))
    if name in _COMPARISONS and isinstance(other := node.args["other"], int | float):
        return other != 0  # Rounding keeps the sign.
    if name == "view":  # It reads the bits. Other views have become reshapes.
        return True
    return name in _DISCONTINUOUS or node.args.get("rounding_mode") is not None


def _round_trip(graph: Graph, source: Value, rounded: Value) -> list[Node]:
    """The readers of a cast that is there to round: `x.half().float()`, or `x - x.half()`."""
    if not is_float(source.dtype):
        return []
    readers, pending = [], [rounded]
    while pending:
        for user in filter(None, graph.users[pending.pop()]):
            if only_moves(user):
                pending += user.results()
            else:
                readers.append(user)
    casts = [node for node in readers if node.op == CAST]
    later = [user for cast in casts for user in graph.users[cast.results()[0]] if user]
    takes_error = any(
        name_of(node) in ("sub", "rsub") and source in node.operands() for node in readers + later
    )
    return readers if takes_error or casts == readers else []
