"""Who may run a node whose sizes depend on data."""

from collections.abc import Hashable, Set

from offramp._compiler.targets import Target
from offramp._errors import Refused
from offramp._ir import data_sizes
from offramp._ir.dims import replace_symbols
from offramp._ir.graph import Node
from offramp._ir.values import Value

_REASON = "its shape depends on data"


def bound_by(node: Node) -> set[str]:
    return {name for value in node.results() for name, _ in data_sizes.bindings(value)}


def obstacle(node: Node, bound: Set[str]) -> Refused | None:
    """Why only PyTorch can run the node, given the symbols that earlier nodes bind."""
    read = data_sizes.in_shapes(node.operands()) | data_sizes.data_symbols(node.sizes())
    if read <= bound and data_sizes.in_shapes(node.results()) <= bound | bound_by(node):
        return None
    return Refused(_REASON, kind="data_dependent")


def _is_empty(value: Value, zeros: Set[str]) -> bool:
    try:
        return replace_symbols(value.numel, dict.fromkeys(zeros, 0)) == 0
    except ZeroDivisionError:
        return True


def require_fit_for_engine(node: Node, target: Target) -> None:
    """An engine gets sizes that its operands have, and never computes a result from no rows."""
    names = data_sizes.in_node(node)
    if not names:
        return
    fixed = target.pte is not None or not target.plugin.backend.dynamic_shapes
    if fixed or not names <= data_sizes.in_shapes(node.operands()):
        raise Refused(_REASON, kind="data_dependent")
    for zeros in (names, *({name} for name in names)):
        reads_nothing = any(_is_empty(value, zeros) for value in node.operands())
        if reads_nothing and not all(_is_empty(value, zeros) for value in node.results()):
            reason = f"{_REASON}, and it has a result even if no row is chosen"
            raise Refused(reason, kind="data_dependent")


def partition_key(node: Node) -> Hashable:
    """Nodes share an engine's partition only if their results are empty in the same calls.

    The runtime then skips it as a whole, and the engine prepares for each expert's sizes apart.
    """
    names = data_sizes.in_node(node)
    return names, bool(names) and all(_is_empty(value, names) for value in node.results())
