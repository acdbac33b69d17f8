"""Maps shared decomposed ops back to their source nodes. A claim names only the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from offramp._compiler.partition.claims import Claim
from offramp._ir.graph import Node
from offramp._ir.values import Value


@dataclass(frozen=True)
class Decomposed:
    """A node that a backend took decomposed, and the values that replace its results."""

    node: Node
    backend: str
    results: Sequence[Value]


def pieces_in_use(
    decomposed: Sequence[Decomposed], claims: Sequence[Claim]
) -> Iterator[tuple[Node, Claim]]:
    """Pairs each decomposed node with every claim of its backend that helps to compute it."""
    writers = {value: claim for claim in claims for value in claim.results}
    for whole in decomposed:
        seen, pending = set(whole.node.operands()), list(whole.results)
        while pending:
            value = pending.pop()
            claim = writers.get(value)
            if value in seen or claim is None or claim.node is claim.root:
                continue
            seen.add(value)
            pending += claim.operands
            if claim.backend == whole.backend:
                yield whole.node, claim
