"""Calls of an exported program, from files: for `check`, and for calibration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp._errors import InputError, OfframpError
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._tools.cli import names
from offramp._tools.cli.inputs import Source, gather, inputs_of

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from offramp._program import Program


def call_of(
    exported: ExportedProgram, program: Program, sources: Sequence[Source]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in the model's own classes. With no files, they are the export's examples."""
    from offramp._compiler.importer.export import own_tensor
    from offramp._torch_internals import pytree

    if not sources and exported.example_inputs is not None:
        args, kwargs = exported.example_inputs
        return args, kwargs
    leaves = (
        own_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf.item()
        for leaf in gather(sources, inputs_of(program._forward._executable))
    )
    flat = list(names.flat(program._forward._executable.signature.arguments, leaves))
    if len(flat) != exported.call_spec.in_spec.num_leaves:
        raise OfframpError("the program takes other inputs than the model; lower the model again")
    args, kwargs = pytree.tree_unflatten(flat, exported.call_spec.in_spec)
    return args, kwargs


def with_calibration(settings: Mapping[str, Any], exported: ExportedProgram) -> dict[str, Any]:
    """The settings, with the calls that the calibration files hold in place of their paths."""
    paths = settings["calibration"]
    return {**settings, "calibration": _calls(paths, exported) if paths else None}


def _calls(paths: Sequence[Path], exported: ExportedProgram) -> list[dict[str, Any]]:
    from offramp._compiler.importer.model import import_program
    from offramp._compiler.quantize.calibration import batch_of

    model = import_program(exported)
    arguments = model.signature.arguments
    takes = dict(zip(names.leaf_names(arguments), model.graph.inputs, strict=False))
    calls = []
    for file in (file for path in paths for file in _files(path)):
        try:
            rows = _unstacked(gather([(None, file)], takes), list(takes.values()))
            for call in (names.nest(arguments, iter(row)) for row in rows):
                batch_of(model, (), call)  # Checked here, where the file can be named.
                calls.append(call)
        except InputError as error:
            raise InputError(f"calibration file {file}: {error}") from None
    return calls


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A name that begins with a dot is a file manager's, such as macOS's "._photo.npy".
    files = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]
    if found := [file for file in files if file.suffix.lower() in (".npy", ".npz")]:
        return found
    raise InputError(f"the calibration folder {path} has no .npy or .npz file")


def _unstacked(arrays: Sequence[Any], inputs: Sequence[Value]) -> Iterator[Sequence[Any]]:
    """The calls of one file: several if each array has one axis more than its input."""
    pairs = list(zip(arrays, inputs, strict=True))
    if not all(array.ndim == value.rank + 1 for array, value in pairs):
        yield arrays
    elif len({len(array) for array in arrays}) > 1:
        raise InputError("its arrays stack different numbers of calls")
    else:
        for row in range(len(arrays[0])):
            yield [a[row] if v.dtype in SCALAR_DTYPES else a[row, ...] for a, v in pairs]
