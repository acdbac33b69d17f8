"""Partitions as delegates of ExecuTorch's `XnnpackBackend`, which has only some of the nodes."""

from collections.abc import Mapping

from offramp.sdk import Delegate, Op, PteDelegate, PteWriter, Refused
from offramp_xnnpack.pte.compose import composed


class XnnpackPteWriter(PteWriter):
    runs_on_host = True

    def validate(self, op: Op) -> str | None:
        try:
            composed(op)
        except Refused as refusal:
            return str(refusal)
        return None

    def write(self, delegate: Delegate, sizes: Mapping[str, int]) -> PteDelegate:
        from offramp_xnnpack.pte.payload import Payload

        graph = delegate.graph()
        payload = Payload(graph.inputs, graph.outputs, sizes)
        for op in graph.ops:
            for piece in composed(op):
                payload.add(piece)
        return payload.finish()
