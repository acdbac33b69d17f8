"""The payload of the `torch` backend, which is the default op list.

An op's type is the node's op, and its attributes are the node's arguments, in which
`Named("value", "2")` stands for the op's third input.
"""

from typing import Any

from offramp._errors import FormatError
from offramp._ir.graph import Named, Node, Origin, map_leaves
from offramp._ir.subgraph import Op
from offramp._ir.values import Value

# For each of the node's results, whether it is among the op's outputs.
_USED = "$used"


def op_for_node(node: Node) -> Op:
    """The node as an operation of this backend."""
    positions = {value: str(i) for i, value in enumerate(dict.fromkeys(node.values()))}

    def refer(leaf: Any) -> Any:
        return Named("value", positions[leaf]) if isinstance(leaf, Value) else leaf

    attributes = {name: map_leaves(refer, argument) for name, argument in node.args.items()}
    attributes[_USED] = tuple(value is not None for value in node.outputs)
    return Op(node.op, tuple(positions), tuple(node.results()), attributes, node.origin.name)


def node_for_op(op: Op) -> Node:
    inputs = {Named("value", str(i)): value for i, value in enumerate(op.inputs)}
    args = {
        name: map_leaves(lambda leaf: inputs.get(leaf, leaf), attribute)
        for name, attribute in op.attributes.items()
    }
    used = args.pop(_USED, None)
    if not isinstance(used, tuple) or sum(map(bool, used)) != len(op.outputs):
        raise FormatError(f"the results of {op.type} are damaged")
    outputs = iter(op.outputs)
    return Node(op.type, args, tuple(next(outputs) if u else None for u in used), Origin(op.origin))
