"""Makes a cache update in place again.

    new = index_put(old, ...)        writes into `old`

if `old` is state that nothing else reads, and `new` is that state's next value.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Value
from offramp._lowering.partitioner import Region

_UPDATES = ("index_put", "slice_scatter")


def overwritable(region: Region, state_count: int) -> dict[Value, Value]:
    """Each state that has one reader, and its next value. State comes last on both sides."""
    reads = Counter(
        v for part in region.parts for claim in part.claims for v in claim.node.values()
    )
    reads.update(region.outputs)
    pairs = zip(region.inputs[::-1][:state_count], region.outputs[::-1], strict=False)
    return {old: new for old, new in pairs if reads[old] == 1}


def update_in_place(graph: Subgraph, states: Mapping[Value, Value]) -> Subgraph:
    """Marks the updates in a partition of `host`."""

    def marked(op: Op) -> Op:
        if op.type in _UPDATES and states.get(op.inputs[0]) is op.outputs[0]:
            return dataclasses.replace(op, attributes={**op.attributes, "in_place": True})
        return op

    return dataclasses.replace(graph, ops=tuple(map(marked, graph.ops)))
