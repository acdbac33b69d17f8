"""Makes the update of a KV cache an in-place write again.

    new = index_put(old, ...)        writes into `old`

if `old` is state that nothing reads later, and `new` is that state's next value.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from offramp._compiler.partition.regions import Region
from offramp._compiler.targets import Target
from offramp._ir.subgraph import Op, Subgraph
from offramp._ir.values import Value

_UPDATES = ("index_put", "slice_scatter")


def overwritable_state(region: Region, state_count: int) -> dict[Value, Value]:
    """Maps each state that its update may overwrite to its next value."""
    readers: dict[Value, list[Target]] = defaultdict(list)
    for part in region.parts:
        for value in (value for claim in part.claims for value in claim.node.values()):
            readers[value].append(part.target)

    def is_dead_after_last_reader(old: Value) -> bool:
        # A vendor's results are copies. Results of the built-in backends may be views of the state.
        if not readers[old]:
            return False
        *earlier, last = readers[old]
        return last.is_host and all(target.is_vendor for target in earlier)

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
