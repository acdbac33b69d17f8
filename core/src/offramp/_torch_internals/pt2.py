"""Loads a .pt2 without running code from it.

`torch.export.load` runs the archive's pickles, loads its compiled libraries, and evaluates or
imports some of the text in its graph.
"""

import contextlib
import os
import pickle
import re
from collections.abc import Iterator
from typing import Any, BinaryIO
from unittest import mock

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package, constants

from offramp._torch_internals import pytree
from offramp._torch_internals.pt2_text import RunsCode, require_plain_keys, require_plain_text

__all__ = ["RunsCode", "load_pt2"]

_MODEL = "model"


def load_pt2(file: BinaryIO, trusted: bool) -> ExportedProgram:
    """The archive's exported program. Unless it is `trusted`, this raises `RunsCode` first."""
    archive = _package.PT2ArchiveReader(file)
    if (version := archive.archive_version()) != int(constants.ARCHIVE_VERSION_VALUE):
        raise ValueError(f"its archive version is {version}")
    text = archive.read_bytes(constants.MODELS_FILENAME_FORMAT.format(_MODEL))
    program = serialize._bytes_to_dataclass(schema.ExportedProgram, text)
    if not trusted:
        require_plain_text(program)
        _require_tensor_constants(archive)
    with contextlib.nullcontext() if trusted else _weights_only():
        exported: ExportedProgram = serialize.ExportedProgramDeserializer().deserialize(
            program,
            _package._load_state_dict(archive, _MODEL),
            _package._load_constants(archive, _MODEL),
            archive.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL)),
        )
    if not trusted:
        require_plain_keys(exported.example_inputs)
    return exported


def _require_tensor_constants(archive: Any) -> None:
    """Any other constant is unpickled without `torch.load`."""
    name = constants.CONSTANTS_CONFIG_FILENAME_FORMAT.format(_MODEL)
    if name in archive.get_file_names():
        for constant, payload in _package._load_payload_config(archive, name).config.items():
            if not payload.path_name.startswith(constants.TENSOR_CONSTANT_FILENAME_PREFIX):
                raise RunsCode(f"the pickled object {constant!r:.80}")


@contextlib.contextmanager
def _weights_only() -> Iterator[None]:
    """Every `torch.load` makes only tensors, plain data and the registered classes of inputs."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    registered = {*pytree.SUPPORTED_NODES, *pytree.SUPPORTED_SERIALIZED_TYPES}
    classes: list[Any] = [kind for kind in registered if isinstance(kind, type)]
    # Leaving `safe_globals` removes its classes, even those that were allowed before.
    classes = [kind for kind in classes if kind not in torch.serialization.get_safe_globals()]
    try:
        with mock.patch.dict(os.environ, forced), torch.serialization.safe_globals(classes):
            yield
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
        raise RunsCode(f"a pickle of {named[1] if named else 'more than tensors'}") from error
