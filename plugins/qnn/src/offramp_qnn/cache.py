"""A folder of the context binaries that were compiled at load time, for the next process."""

import contextlib
import hashlib
import json
import os
import uuid
import warnings
from pathlib import Path

from offramp.sdk import Compiled, Delegate
from offramp_qnn import installation
from offramp_qnn.binding.htp import GRAPH_OPTIONS


def entry_for(folder: str, delegate: Delegate) -> Path:
    """Its name is a digest of all that the compiler is given, and of the library's identity."""
    library = installation.library()
    status = library.stat()
    identity = str(library), status.st_size, status.st_mtime_ns, delegate.options.soc, GRAPH_OPTIONS
    digest = hashlib.sha256(repr(identity).encode() + bytes(delegate.payload))
    # The payload only refers to its weights and scales, by number.
    for op in delegate.graph().ops:
        for value in (*op.inputs, *op.outputs):
            if value.is_constant:
                digest.update(value.data.tobytes())
            if value.quantization:
                digest.update(value.quantization.scale.tobytes())
                digest.update(value.quantization.zero_point.tobytes())
    return Path(folder).expanduser() / f"{digest.hexdigest()}.qnn"


def read(entry: Path) -> Compiled | None:
    """None if it is missing or damaged."""
    try:
        checksum, _, body = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(body):
        return None
    info, _, data = body.partition(b"\n")
    return Compiled(data=data, info=json.loads(info))


def write(entry: Path, compiled: Compiled) -> None:
    """Other processes see the whole entry or none. A failure costs only the next one's time."""
    body = json.dumps(dict(compiled.info)).encode() + b"\n" + compiled.data
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(body) + b"\n" + body)
        os.replace(partial, entry)
    except OSError as error:
        warnings.warn(f"cannot write to QNN's cache folder {entry.parent}: {error}", stacklevel=1)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
