"""The built-in `torch` backend, which runs whatever is left in PyTorch itself.

Its payload is the default op list. An op's type is the node's op, and its attributes are the node's
arguments, in which `Named("value", "2")` stands for the op's third input.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from offramp._errors import FormatError, OfframpError
from offramp._ir.graph import Named, Node, Origin, map_leaves
from offramp._ir.subgraph import Op
from offramp._ir.values import Array, Value
from offramp._plugin.delegate import Delegate, OpTime, RunSettings, RuntimeAdapter
from offramp._runtime.arrays import Boundary
from offramp._runtime.clock import clocked

# For each of the node's results, whether it is among the op's outputs.
_USED = "$used"


def record(node: Node) -> Op:
    """The node as an operation of this backend."""
    positions = {value: str(i) for i, value in enumerate(dict.fromkeys(node.values()))}

    def refer(leaf: Any) -> Any:
        return Named("value", positions[leaf]) if isinstance(leaf, Value) else leaf

    attributes = {name: map_leaves(refer, argument) for name, argument in node.args.items()}
    attributes[_USED] = tuple(value is not None for value in node.outputs)
    return Op(node.op, tuple(positions), tuple(node.results()), attributes, node.origin.name)


def _node(op: Op) -> Node:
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


class TorchAdapter(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self.graph = delegate.graph()
        self.nodes = [_node(op) for op in self.graph.ops]
        self._outputs = Boundary(self.graph.outputs, _unexpected)
        last_use = {value: node for node in self.nodes for value in node.operands()}
        self.dead_after: dict[Node, list[Value]] = {node: [] for node in self.nodes}
        for value in last_use.keys() - set(self.graph.outputs):
            self.dead_after[last_use[value]].append(value)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        return self._run(self.nodes, inputs, sizes)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        times: list[float] = []
        self._run(clocked(self.nodes, times), inputs, sizes)
        return [
            OpTime(type=node.op, origin=node.origin.name, seconds=seconds)
            for node, seconds in zip(self.nodes, times, strict=True)
        ]

    def _run(
        self, nodes: Iterable[Node], inputs: Sequence[Array], sizes: Mapping[str, int]
    ) -> Sequence[Array]:
        from offramp._runtime.interpreter import from_torch, run_node, to_torch

        known = {v: to_torch(v, item) for v, item in zip(self.graph.inputs, inputs, strict=True)}
        for node in nodes:
            for value, result in zip(node.outputs, run_node(node, known, sizes), strict=False):
                if value is not None:
                    known[value] = result
            for value in self.dead_after[node]:
                known.pop(value, None)
        try:
            outputs = [from_torch(value, known[value]) for value in self.graph.outputs]
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _unexpected(str(error)) from error
        return self._outputs.check(outputs, sizes)


def _unexpected(problem: str) -> OfframpError:
    return OfframpError(
        f"PyTorch gave other results than the export declares: {problem}. A torch._check on a size "
        "may have failed, or the fake kernel of a custom op may be wrong"
    )
