"""`offramp run`."""

from collections.abc import Mapping
from pathlib import Path

import click
import numpy as np

from offramp._errors import OfframpError
from offramp._format import kinds
from offramp._ir.values import BIT_DTYPES, Array, Value
from offramp._program import load
from offramp._tools.cli import names, options
from offramp._tools.cli.arrays import write_arrays
from offramp._tools.cli.imports import import_modules
from offramp._tools.cli.inputs import gather, inputs_of, source_of
from offramp._tools.cli.progress import working
from offramp._tools.methods import method_name, variant_for
from offramp._tools.report.data import engines_here
from offramp._tools.report.text import one_line, stand_ins


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.argument("inputs", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    help="Where to write the results: an .npy for a single one, or an .npz for any number.",
)
@options.method_option
@options.threads_option
@options.simulate_option
@options.run_option
@options.import_option
@options.json_option
def run(
    file: Path,
    inputs: tuple[str, ...],
    output: Path | None,
    method: str | None,
    threads: int | None,
    simulate: bool,
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Call an .offramp file on .npy or .npz files.

    Each of INPUTS is NAME=FILE.npy; or FILE.npz, whose arrays are taken by name; or FILE.npy, for
    the input that it is named after, or else the first that is still missing. Nested inputs have
    names like pair.0 and batch.mask. Give none to see the names and types.

    \b
      offramp run model.offramp image.npy -o scores.npy
      offramp run bert.offramp input_ids=ids.npy attention_mask=mask.npy -o out.npz
    """
    sources = [source_of(text) for text in inputs]
    options.check_outputs([(output, kinds.ARRAYS)], [file, *(path for _, path in sources)])
    with working(f"Running {file}"):
        import_modules(modules)
        program = load(file, threads=threads, simulate=simulate)
        call = program.methods[method_name(method, program.methods)]
        signature, takes = call._executable.signature, inputs_of(call._executable)
        arguments = names.nest(signature.arguments, iter(gather(sources, takes)))
        variant = variant_for(call, (), arguments)
        paths = names.leaf_names(variant.signature.results, "output")
        gives = dict(zip(paths, variant.results, strict=True))
        if output:
            _check_fits(output, gives)
        leaves = map(np.asarray, names.leaves_of(variant.signature.results, call(**arguments)))
        results = dict(zip(gives, leaves, strict=True))
        if output:
            write_arrays(output, results)

    described = {
        name: {"dtype": _dtype(gives[name], array), "shape": list(array.shape)}
        for name, array in results.items()
    }
    engines = engines_here(variant.summary)
    if as_json:
        options.echo_json(
            {"output": output and str(output), "results": described, "engines": engines}
        )
        return
    for name, entry in described.items():
        click.echo(one_line(f"{name}: {entry['dtype']}{entry['shape']}"))
    for line in stand_ins(engines):
        click.echo(line)
    if output:
        click.echo(f"Wrote {click.format_filename(output)}")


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
