"""Runs a `torch` partition."""

from collections.abc import Mapping, Sequence

from offramp._backends.torch.payload import node_for_op
from offramp._errors import OfframpError
from offramp._ir.execution import execute, schedule
from offramp._ir.graph import Node
from offramp._ir.values import Array
from offramp._plugin.delegate import Delegate, OpTime, RunSettings, RuntimeAdapter
from offramp._runtime.arrays import Boundary


class TorchAdapter(RuntimeAdapter):
    """Runs the nodes one by one with PyTorch's eager kernels."""

    concurrent = True

    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        self.graph = delegate.graph()
        self.nodes = [node_for_op(op) for op in self.graph.ops]
        self._outputs = Boundary(self.graph.outputs, _unexpected)
        self._schedule = schedule(self.nodes, self.graph.outputs, Node.runtime_values)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        return self._run(inputs, sizes, None)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[OpTime]:
        times: list[float] = []
        self._run(inputs, sizes, times)
        return [
            OpTime(type=node.op, origin=node.origin.name, seconds=seconds)
            for node, seconds in zip(self.nodes, times, strict=True)
        ]

    def _run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], seconds: list[float] | None
    ) -> Sequence[Array]:
        from offramp._backends.torch.interpreter import from_torch, run_node, to_torch

        known = {v: to_torch(v, item) for v, item in zip(self.graph.inputs, inputs, strict=True)}
        for node in execute(self._schedule, known, seconds):
            for value, result in zip(node.outputs, run_node(node, known, sizes), strict=False):
                if value is not None:
                    known[value] = result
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
