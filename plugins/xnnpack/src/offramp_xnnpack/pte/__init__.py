"""Partitions as delegates of ExecuTorch's `XnnpackBackend`, which has only some of the nodes."""

from collections.abc import Mapping

from offramp.sdk import Delegate, OfframpError, Op, PteDelegate, PteWriter, Refused
from offramp_xnnpack.pte.compose import composed
from offramp_xnnpack.runtime.hazards import has_denormal_number


class XnnpackPteWriter(PteWriter):
    runs_on_host = True

    def validate(self, op: Op) -> str | None:
        try:
            composed(op)
        except Refused as refusal:
            return str(refusal)
        return None

    def write(self, delegate: Delegate, sizes: Mapping[str, int]) -> PteDelegate:
        from offramp_xnnpack.pte.overflow import nan_on_overflow
        from offramp_xnnpack.pte.payload import Payload

        graph = nan_on_overflow(delegate.graph(), delegate.options.fp16)
        payload = Payload(graph.inputs, graph.outputs, sizes)
        for op in graph.ops:
            if has_denormal_number(op):
                raise OfframpError(
                    f"node {op.origin!r} uses a denormal number (below 1.2e-38), which "
                    "ExecuTorch's XNNPACK delegate takes for zero. Use a larger one, or keep that "
                    "node and those that read its result off xnnpack with `exclude_modules` or "
                    "`exclude_ops`"
                )
            for piece in composed(op):
                payload.add(piece)
        return payload.finish()
