"""Partitions as delegates of ExecuTorch's `EnnBackend`, whose payload is the compiled model."""

from collections.abc import Mapping

from offramp.sdk import Delegate, Op, PteDelegate, PteWriter
from offramp_enn import compiler


class EnnPteWriter(PteWriter):
    def validate(self, op: Op) -> str | None:
        if op.type == "GATHER" and not op.inputs[1].is_constant:
            return "indices: ExecuTorch's ENN delegate would not notice one that is out of range"
        return None

    def write(self, delegate: Delegate, sizes: Mapping[str, int]) -> PteDelegate:
        from executorch.backends.samsung.serialization.compile_options import (
            gen_samsung_backend_compile_spec,
        )

        compiled = delegate.compiled or compiler.compile_model(delegate)
        spec = gen_samsung_backend_compile_spec(self.options.chipset)
        return PteDelegate(
            backend_id="EnnBackend", payload=compiled.data, compile_specs={spec.key: spec.value}
        )
