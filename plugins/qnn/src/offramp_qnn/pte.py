"""Partitions as delegates of ExecuTorch's `QnnBackend`: a context binary behind a short header."""

import hashlib
import struct
from collections.abc import Mapping

from offramp.sdk import Delegate, Op, PteDelegate, PteWriter
from offramp_qnn.compiler import compile_delegate, stored_binary
from offramp_qnn.options import SOCS

_MAGIC, _HEADER_BYTES = 0x5678ABCD, 256


class QnnPteWriter(PteWriter):
    """Writes the delegates, and refuses the ops that only the plugin's adapter gets right."""

    def validate(self, op: Op) -> str | None:
        if "_index_range" in op.attributes and not op.inputs[0].is_constant:
            return "indices: ExecuTorch's QNN delegate would not notice one that is out of range"
        # The binary declares these as float32, and only the plugin's own adapter converts them.
        if any(v.dtype == "float16" and not v.is_constant for v in (*op.inputs, *op.outputs)):
            return "dtype float16: ExecuTorch's QNN delegate would read its buffers as float32"
        return None

    def write(self, delegate: Delegate, sizes: Mapping[str, int]) -> PteDelegate:
        binary = (stored_binary(delegate) or compile_delegate(delegate)).data
        # The runtime shares one context between payloads with the same signature.
        signature = int.from_bytes(hashlib.sha256(binary).digest()[:8]) >> 1
        header = struct.pack("<IqQ", _MAGIC, signature, len(binary)).ljust(_HEADER_BYTES, b"\0")
        return PteDelegate(
            backend_id="QnnBackend",
            payload=header + binary,
            compile_specs={"qnn_compile_spec": _compile_spec(self.options.soc)},
        )


def _compile_spec(soc: str) -> bytes:
    # Import only these: ExecuTorch's other Qualcomm modules may start to download the SDK.
    from executorch.backends.qualcomm.serialization import qc_schema as schema
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

    htp = schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=schema.QnnExecuTorchHtpPrecision.kHtpFp16,
    )
    options = schema.QnnExecuTorchOptions(
        soc_info=schema._soc_info_table[schema.QcomChipset(SOCS[soc])],
        backend_options=schema.QnnExecuTorchBackendOptions(
            backend_type=schema.QnnExecuTorchBackendType.kHtpBackend, htp_options=htp
        ),
        log_level=schema.QnnExecuTorchLogLevel.kLogLevelError,
    )
    return bytes(option_to_flatbuffer(options))
