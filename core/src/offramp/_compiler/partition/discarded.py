"""Finds values whose saturation does not reach a partition's results, so no probe may report it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from offramp._compiler.importer.readers import view_of
from offramp._compiler.partition.claims import Claim
from offramp._compiler.passes.norms import scalar_of
from offramp._ir.values import Value
from offramp._ir.views.elementwise import Binary, Clamp, Unary, Where


class Branch(NamedTuple):
    """One side of a `where`. Its elements count only where `condition` equals `side`."""

    where: Claim
    condition: Value
    side: bool


def branches(group: Sequence[Claim], crossing: set[Value]) -> dict[Value, Branch | None]:
    """The branch of each value that feeds nothing else, as `a / b` in `where(b > 0, a / b, 0)`."""
    found: dict[Value, Branch | None] = {}
    for claim in reversed(group):
        view = None if claim.node.members else claim.view or view_of(claim.node)
        for value in claim.operands:
            branch = None
            if value in crossing or any(result.is_dynamic for result in claim.results):
                pass
            elif isinstance(view, Where) and view.if_true is not view.if_false:
                branch = Branch(claim, view.condition, value is view.if_true)
            elif isinstance(view, Binary | Unary | Clamp):
                branch = found.get(view.output)
            found[value] = branch if found.get(value, branch) == branch else None
    return found


def sigmoid_divisors(group: Sequence[Claim], crossing: set[Value]) -> set[Value]:
    """`exp(x)` and `1 + exp(x)` in `y / (1 + exp(x))`, which is about 0 if they saturate."""
    readers: dict[Value, list[object]] = defaultdict(list)
    powers = []
    for claim in group:
        view = claim.view or view_of(claim.node)
        for value in claim.operands:
            readers[value].append(view)
        if isinstance(view, Unary) and view.function == "exp":
            powers.append(view.output)

    def divides(x: Value, view: object) -> bool:
        if isinstance(view, Binary):
            return view.function == "div" and view.left is not x
        return isinstance(view, Unary) and view.function == "reciprocal"

    found: set[Value] = set()
    for power in powers:
        sums = [
            view.output
            for view in readers[power]
            if isinstance(view, Binary) and view.function == "add"
            if 1 in (scalar_of(view.left), scalar_of(view.right))
        ]
        only_divide = all(divides(x, view) for x in sums for view in readers[x])
        if only_divide and len(sums) == len(readers[power]) and crossing.isdisjoint(sums):
            found.update((power, *sums))
    return found
