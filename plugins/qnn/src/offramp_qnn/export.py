"""Writes a partition as a context binary and a manifest, for an app that calls QNN itself."""

import json
from pathlib import Path

from offramp.sdk import Delegate
from offramp_qnn.binding.htp import GRAPH_NAME, Port
from offramp_qnn.compiler import compile_delegate, stored_binary


def export_native(delegate: Delegate, stem: Path) -> list[Path]:
    binary = stored_binary(delegate) or compile_delegate(delegate)
    binary_path = stem.with_name(f"{stem.name}.bin")
    manifest_path = stem.with_name(f"{stem.name}.json")
    manifest = {
        "context_binary": binary_path.name,
        "graph": GRAPH_NAME,
        "soc": delegate.options.soc,
        "sdk_version": binary.sdk_version,
        "inputs": [_describe(port) for port in binary.inputs],
        "outputs": [_describe(port) for port in binary.outputs],
    }
    binary_path.write_bytes(binary.data)
    manifest_path.write_text(json.dumps(manifest, indent=2) + "\n")
    return [binary_path, manifest_path]


def _describe(port: Port) -> dict[str, object]:
    entry: dict[str, object] = {
        "id": port.id,
        "name": port.name,
        "dtype": port.dtype,
        "shape": port.shape,
    }
    if qparams := port.quantization:
        entry |= {"scale": qparams.scale.item(), "zero_point": qparams.zero_point.item()}
    return entry
