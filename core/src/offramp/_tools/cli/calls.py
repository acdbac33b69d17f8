"""Calls of an exported program, from files: for `check`, and for calibration."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp._errors import InputError, OfframpError
from offramp._ir.values import SCALAR_DTYPES, Value
from offramp._tools.cli import names
from offramp._tools.cli.inputs import Source, gather, inputs_of
from offramp._tools.cli.sizes import symbol_sizes

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from offramp._compiler.importer.model import Model
    from offramp._program import Method


def call_of(
    exported: ExportedProgram, method: Method, sources: Sequence[Source]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in the model's own classes. With no files, they are the export's examples."""
    from offramp._compiler.importer.export import own_tensor
    from offramp._torch_internals import pytree

    if not sources and exported.example_inputs is not None:
        args, kwargs = exported.example_inputs
        return args, kwargs
    leaves = (
        own_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf.item()
        for leaf in gather(sources, inputs_of(method._executable))
    )
    flat = list(names.flat(method._executable.signature.arguments, leaves))
    if len(flat) != exported.call_spec.in_spec.num_leaves:
        raise OfframpError("the program takes other inputs than the model; lower the model again")
    args, kwargs = pytree.tree_unflatten(flat, exported.call_spec.in_spec)
    return args, kwargs


def resolved(settings: Mapping[str, Any], exports: Mapping[str, ExportedProgram]) -> dict[str, Any]:
    """The settings as `partition` takes them: calibration files read, and axes as symbols."""
    from offramp._compiler.importer.model import import_program

    imported = functools.cache(lambda name: import_program(exports[name]))
    paths: dict[str, list[Path]] = {}
    for name, path in settings["calibration"]:
        if name not in exports and (name is not None or len(exports) > 1):
            raise OfframpError(
                f"say which method {path} is for, as in --calibration METHOD={path}; the methods "
                f"are {', '.join(exports)}"
            )
        paths.setdefault(name or next(iter(exports)), []).append(path)
    calls = {name: _calls(own, imported(name)) for name, own in paths.items()}
    calibration = calls if len(exports) > 1 else next(iter(calls.values()), None)
    sizes = settings["sizes"]
    if sizes:
        sizes = symbol_sizes(sizes, [_inputs(imported(name)) for name in exports])
    return {**settings, "calibration": calibration if calls else None, "sizes": sizes}


def _inputs(model: Model) -> dict[str, Value]:
    return dict(zip(names.leaf_names(model.signature.arguments), model.graph.inputs, strict=False))


def _calls(paths: Sequence[Path], model: Model) -> list[dict[str, Any]]:
    from offramp._compiler.quantize.calibration import batch_of

    arguments, takes = model.signature.arguments, _inputs(model)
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
