"""Reads and writes .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from offramp._errors import InputError
from offramp._ir.values import Array
from offramp._tools.report.files import writing


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The one array of an .npy file, or the named ones of an .npz file, in native byte order."""
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise InputError(f"cannot read {path}: {problem}")
    with path.open("rb") as file:
        if not file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise InputError(f"{path} is not an .npy or .npz file; write it with numpy.save")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                if file.read(1):
                    raise ValueError("more follows its first array; save one array, or an .npz")
                return _numbers(loaded)
            return {name: _numbers(loaded[name]) for name in loaded}
        # NumPy passes on the errors of zipfile, zlib and Python's own parser.
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"cannot read {path} as NumPy arrays: {cause}") from error


def _numbers(array: object) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise ValueError("it holds something other than arrays of numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write all to an .npz file, or the only one to an .npy file. A failure changes nothing."""
    with writing(path) as file:
        if path.suffix.lower() == ".npy":
            (array,) = arrays.values()
            np.save(file, array, allow_pickle=False)
            return
        # numpy.savez would take an array named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
