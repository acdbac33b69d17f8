"""`offramp run`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from offramp._cli import names, options
from offramp._cli.arrays import read_arrays, write_arrays
from offramp._cli.progress import working
from offramp._errors import InputError, OfframpError
from offramp._ir.values import BIT_DTYPES, SCALAR_DTYPES, Array, Value
from offramp._plugin.discovery import plugin
from offramp._runtime.program import load


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.argument("inputs", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    help="Where to write the results: an .npy for a single one, or an .npz for any number.",
)
@click.option("--threads", type=click.IntRange(1), help="The threads that an engine may use.")
@options.simulate_option
@options.json_option
def run(
    file: Path,
    inputs: tuple[str, ...],
    output: Path | None,
    threads: int | None,
    simulate: bool,
    as_json: bool,
) -> None:
    """Call an .offramp file on .npy or .npz files.

    Each of INPUTS is NAME=FILE.npy; or FILE.npz, whose arrays are taken by name; or FILE.npy, for
    the first input that is still missing. Nested inputs have names like pair.0 and batch.mask. Give
    none to see the names and types.

    \b
      offramp run model.offramp image.npy -o scores.npy
      offramp run bert.offramp input_ids=ids.npy attention_mask=mask.npy -o out.npz
    """
    sources = [_split(text) for text in inputs]
    if output:
        options.check_output(output, [file, *(path for _, path in sources)])
    with working(f"Running {file}"):
        program = load(file, threads=threads, simulate=simulate)
        signature, main = program._executable.signature, program._executable.main
        # The block has the state after its inputs, and what it updates after its results.
        takes = dict(zip(names.leaf_names(signature.arguments), main.inputs, strict=False))
        gives = dict(zip(names.leaf_names(signature.results, "output"), main.outputs, strict=False))
        if output:
            _check_fits(output, gives)
        result = program(**names.nest(signature.arguments, iter(_gather(sources, takes))))
        leaves = map(np.asarray, names.leaves_of(signature.results, result))
        results = dict(zip(gives, leaves, strict=True))
        if output:
            write_arrays(output, results)

    described = {
        name: {"dtype": _dtype(gives[name], array), "shape": list(array.shape)}
        for name, array in results.items()
    }
    stand_ins = _stand_ins(partition.backend for partition in program.plan.partitions)
    if as_json:
        options.echo_json(
            {"output": output and str(output), "results": described, "stand_ins": stand_ins}
        )
        return
    for name, entry in described.items():
        click.echo(f"{name}: {entry['dtype']}{entry['shape']}")
    for backend, stand_in in stand_ins.items():
        click.echo(f"{backend} ran on its {stand_in}")
    if output:
        click.echo(f"Wrote {click.format_filename(output)}")


def _split(text: str) -> tuple[str | None, Path]:
    """The name, if any, and the file. A file's own name may hold an equals sign."""
    name, equals, path = text.partition("=")
    if equals and not os.path.exists(text):
        return name, Path(path).expanduser()
    return None, Path(text)


def _gather(sources: Sequence[tuple[str | None, Path]], takes: Mapping[str, Value]) -> list[Any]:
    """The program's flat inputs."""

    def mismatch(problem: str) -> InputError:
        wanted = ", ".join(f"{name}: {value}" for name, value in takes.items())
        return InputError(f"{problem}; the program takes {wanted or 'no arrays'}")

    found: list[tuple[str | None, Array]] = []
    for name, path in sources:
        arrays = read_arrays(path)
        if not isinstance(arrays, dict):
            found.append((name, arrays))
        elif name is not None:
            raise InputError(f"{name}={path}: a name goes with an .npy file; an .npz has its own")
        else:
            for key, array in arrays.items():
                unnamed = key not in takes and re.fullmatch(r"arr_\d+", key)
                found.append((None if unnamed else key, array))

    given: dict[str, Array] = {}
    for name, array in found:
        if name is None:
            continue
        if name not in takes:
            raise mismatch(f"there is no input named {name!r}")
        if name in given:
            raise mismatch(f"input {name!r} is given twice")
        given[name] = array
    if len(found) > len(takes):
        raise mismatch(f"{len(found)} arrays are too many")
    unclaimed = (name for name in takes if name not in given)
    given |= zip(unclaimed, (array for name, array in found if name is None), strict=False)
    if missing := [name for name in takes if name not in given]:
        raise mismatch(f"missing {', '.join(missing)}")
    return [
        given[name][()] if value.dtype in SCALAR_DTYPES else given[name]
        for name, value in takes.items()
    ]


def _check_fits(output: Path, gives: Mapping[str, Value]) -> None:
    suffix = output.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise OfframpError(f"cannot write {output}: its name must end in .npy or .npz")
    if suffix == ".npy" and len(gives) != 1:
        raise OfframpError(f"the program has {len(gives)} results; write them to an .npz file")
    for name, value in gives.items():
        if value.dtype in BIT_DTYPES:
            raise OfframpError(
                f"result {name!r} is {value.dtype}, which NumPy files cannot hold; convert it in "
                "the model, or call the program from Python"
            )


def _dtype(value: Value, array: Array) -> str:
    return value.dtype if value.dtype in BIT_DTYPES else array.dtype.name


def _stand_ins(backends: Iterable[str]) -> dict[str, str | None]:
    found = {name: plugin(name).availability() for name in dict.fromkeys(backends)}
    return {name: here.stand_in for name, here in found.items() if not here.native}
