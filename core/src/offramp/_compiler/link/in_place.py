"""Makes the update of a KV cache an in-place write again.

    new = index_put(old, ...)        writes into `old`

if `old` is state that nothing reads later, and `new` is that state's next value.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from offramp._compiler.partition.claims import Claim
from offramp._compiler.partition.regions import Region
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Value
from offramp._ir.views.elementwise import Cast

_UPDATES = ("index_put", "slice_scatter")


def overwritable_state(region: Region, state_count: int) -> dict[Value, Value]:
    """Maps each state that its update may overwrite to its next value."""
    readers: dict[Value, list[Claim]] = defaultdict(list)
    for part in region.parts:
        for claim in part.claims:
            for value in claim.node.values():
                readers[value].append(claim)

    def is_dead_after_last_reader(old: Value) -> bool:
        # A vendor's results and casts are copies. Other results may be views of the state.
        if not readers[old]:
            return False
        *earlier, last = readers[old]
        copies = (claim.target.is_vendor or isinstance(claim.view, Cast) for claim in earlier)
        return last.target.is_host and all(copies)

    pairs = zip(region.inputs[::-1][:state_count], region.outputs[::-1], strict=False)
    return {
        old: new
        for old, new in pairs
        if is_dead_after_last_reader(old) and old not in region.outputs
    }


def update_in_place(graph: Subgraph, states: Mapping[Value, Value]) -> Subgraph:
    """Marks the updates in a partition of `host`."""

    def marked(op: Op) -> Op:
        if op.type in _UPDATES and states.get(op.inputs[0]) is op.outputs[0]:
            return dataclasses.replace(op, attributes={**op.attributes, "in_place": True})
        return op

    return dataclasses.replace(graph, ops=tuple(map(marked, graph.ops)))
