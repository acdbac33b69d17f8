"""What goes to `host` although a vendor's backend might take it.

Masks and integer arithmetic on the inputs run on `host` before the engine, where they split no
partition. `on_host` has the values that exist outside every engine. It is True for those that are
bool or integer, or computed only from such values. It also has the masks that an engine computes in
place of `host`, so that `host` can still take the steps which that engine refuses.
"""

from collections.abc import Iterable, Mapping, Sequence

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim
from offramp._compiler.targets import HOST_TARGET, Target
from offramp._errors import Refused
from offramp._ir.graph import Node
from offramp._ir.values import Value, is_float
from offramp._ir.views import movement
from offramp._ir.views.elementwise import Where

_LOOKUPS = (movement.Gather, movement.GatherElements, movement.Index)


def takes_whole_graph(target: Target) -> bool:
    """Whether the backend goes before `host` even for this work."""
    return target.whole_graph or _asks_for_whole_graph(target)


def _asks_for_whole_graph(target: Target) -> bool:
    declared = target.plugin.backend.whole_graph
    return bool(declared(target.options) if callable(declared) else declared)


def is_discrete(value: Value) -> bool:
    return not is_float(value.dtype) and value.quantization is None


def _all_masks(values: Iterable[Value], on_host: Mapping[Value, bool]) -> bool:
    return all(map(on_host.get, values))


def results_on_host(claim: Claim, on_host: Mapping[Value, bool]) -> dict[Value, bool]:
    """The entries of `on_host` for the results of a claim."""
    is_vendor = claim.target.is_vendor
    if is_vendor and not (
        _asks_for_whole_graph(claim.target) and _all_masks(claim.operands, on_host)
    ):
        return {}
    derived = (
        (claim.target.is_host or is_vendor)
        and not isinstance(claim.view, _LOOKUPS)
        and _all_masks(claim.operands, on_host)
    )
    return {value: derived or is_discrete(value) for value in claim.results}


def reads_only_masks(node: Node, on_host: Mapping[Value, bool]) -> bool:
    return _all_masks(node.operands(), on_host)


def prefers_host(node: Node, on_host: Mapping[Value, bool]) -> bool:
    """True of mask and index arithmetic, but not of a lookup in a float table."""
    if not _all_masks(node.operands(), on_host):
        return False
    view = view_of(node)
    return not (isinstance(view, _LOOKUPS) and is_float(view.output.dtype))


def owners_of_piece(node: Node, target: Target, on_host: Mapping[Value, bool]) -> list[Target]:
    """Who may run an op of a decomposition: `target`, or `host` for a mask that needs no engine."""
    if not target.is_vendor:
        return [target]
    operands = node.operands()
    if not target.whole_graph and prefers_host(node, on_host):
        # An engine that saturates -inf cannot find the rows that a float mask hides completely.
        is_inexact = target.saturates and not all(map(is_discrete, operands))
        if not _asks_for_whole_graph(target) or is_inexact:
            return [HOST_TARGET, target]
    needs_no_engine = all(value in on_host for value in operands)
    is_mask = _all_masks(operands, on_host) or is_discrete(node.results()[0])
    return [target, HOST_TARGET] if needs_no_engine and is_mask else [target]


def require_worth_decomposing(
    node: Node, pieces: Sequence[Claim], on_host: Mapping[Value, bool]
) -> None:
    """`host` does not decompose float arithmetic: PyTorch's one kernel is faster, and exact."""
    all_floats = not any(map(is_discrete, (*node.operands(), *node.results())))
    only_moves = all(
        isinstance(piece.view, Where) or type(piece.view).__module__ == movement.__name__
        for piece in pieces
    )
    if all_floats and not only_moves and not _all_masks(node.operands(), on_host):
        raise Refused(f"PyTorch's kernel for {node.op} is faster than NumPy", kind="not_worthwhile")
