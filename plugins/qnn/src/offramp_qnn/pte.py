"""Partitions as delegates of ExecuTorch's `QnnBackend`: a context binary behind a short header."""

import re
import struct
import warnings
from collections.abc import Mapping
from importlib import metadata

from offramp.sdk import Delegate, OfframpError, Op, PteDelegate, PteWriter
from offramp_qnn.binding.htp import GRAPH_NAME
from offramp_qnn.compiler import compile_delegate, stored_binary
from offramp_qnn.socs import SOCS

_MAGIC, _SIGNATURE_OFFSET, _HEADER_BYTES = 0x5678ABCD, 4, 256
# The QAIRT SDK that each release of ExecuTorch is built with by default.
_DEFAULT_SDKS: dict[tuple[int, ...], tuple[int, ...]] = {(1, 5): (2, 37), (1, 6): (2, 51)}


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
        spec = _compile_spec(self.options.soc)
        # The runtime looks for a graph with the name of the method that it is running.
        stored = stored_binary(delegate) if self.method == GRAPH_NAME else None
        binary = stored or compile_delegate(delegate, self.method)
        _warn_of_an_older_sdk(binary.sdk_version)
        header = struct.pack("<IqQ", _MAGIC, 0, len(binary.data)).ljust(_HEADER_BYTES, b"\0")
        return PteDelegate(
            backend_id="QnnBackend",
            payload=header + binary.data,
            compile_specs={"qnn_compile_spec": spec},
            # Payloads with one signature share a context, which the first to be unloaded frees.
            id_offset=_SIGNATURE_OFFSET,
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _warn_of_an_older_sdk(version: str) -> None:
    """Not an error, since the app may be built with a newer SDK than ExecuTorch's default."""
    executorch, ours = metadata.version("executorch"), _release(version)
    if (theirs := _DEFAULT_SDKS.get(_release(executorch))) and theirs < ours:
        needed, default = (".".join(map(str, release)) for release in (ours, theirs))
        warnings.warn(
            f"this .pte needs QAIRT {needed} or later in the app, but ExecuTorch {executorch} is "
            f"built with {default} by default. Build the app with QAIRT {needed}, or set "
            "QNN_SDK_ROOT to the app's SDK and write the file again",
            stacklevel=1,
        )


def _compile_spec(soc: str) -> bytes:
    # Import only these: ExecuTorch's other Qualcomm modules may start to download the SDK.
    from executorch.backends.qualcomm.serialization import qc_schema as schema
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

    if (chip := SOCS.get(soc)) is None:
        raise OfframpError(
            f"a .pte states its chip's Hexagon version and VTCM, which are not known for {soc}. "
            "Name a listed chip, or write an .offramp file"
        )
    htp = schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=schema.QnnExecuTorchHtpPrecision.kHtpFp16,
    )
    options = schema.QnnExecuTorchOptions(
        # Plain numbers, since ExecuTorch's own table lacks some of these chips.
        soc_info=schema.SocInfo(chip.number, schema.HtpInfo(chip.hexagon, chip.vtcm_mb)),
        backend_options=schema.QnnExecuTorchBackendOptions(
            backend_type=schema.QnnExecuTorchBackendType.kHtpBackend, htp_options=htp
        ),
        log_level=schema.QnnExecuTorchLogLevel.kLogLevelError,
    )
    return bytes(option_to_flatbuffer(options))
