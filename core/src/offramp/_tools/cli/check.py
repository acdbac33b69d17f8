"""`offramp check`."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

import offramp
from offramp._extras import require_torch
from offramp._format import kinds
from offramp._ir.executable import FORWARD
from offramp._tools.cli import options
from offramp._tools.cli.calls import call_of, resolved
from offramp._tools.cli.exported import read_exported
from offramp._tools.cli.inputs import source_of
from offramp._tools.cli.progress import working
from offramp._tools.methods import method_name

_FLAGS = {"exclude_ops": "--exclude-op", "exclude_modules": "--exclude-module"}


@click.command()
@click.argument("model", type=options.EXISTING_FILE)
@click.argument("files", metavar="[PROGRAM] [INPUTS]...", nargs=-1)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="ERROR",
    help="The error that is allowed. The default is what the program's backends declare.",
)
@click.option(
    "--reproducer",
    type=options.NEW_FILE,
    help="Where to save a wrong node alone, as a .pt2. The default is in a temporary folder.",
)
@options.method_option
@options.partitioning
@options.quantizing
@options.threads_option
@options.simulate_option
@options.import_option
@options.pickle_option
@options.run_option
@options.json_option
def check(
    model: Path,
    files: tuple[str, ...],
    tolerance: float | None,
    reproducer: Path | None,
    method: str | None,
    threads: int | None,
    simulate: bool,
    modules: tuple[str, ...],
    allow_pickle: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare with PyTorch, and find the first wrong node.

    MODEL is a .pt2. PROGRAM is the .offramp file made from it; without one, MODEL is lowered as
    the options say, with no verification. INPUTS are as for `run`; without any, the export's
    examples are used. With --method, MODEL is that method's export. Exits with status 1 on a
    mismatch.

    \b
      offramp check model.pt2 model.offramp image.npy
      offramp check model.pt2 -b FIRST -b SECOND --simulate
    """
    require_torch("offramp check")
    sources = [source_of(text) for text in files]
    given = [model, *options.calibration_paths(settings), *(path for _, path in sources)]
    options.check_outputs([(reproducer, kinds.REPRODUCER)], given)
    program = None
    if sources and not sources[0][0] and sources[0][1].suffix.lower() not in (".npy", ".npz"):
        _, path = sources.pop(0)
        if options.any_given(settings):
            raise offramp.OfframpError(f"{path} is lowered already; leave it out to try options")
        program = offramp.load(path, threads=threads, simulate=simulate)
    exported = read_exported(model, modules, allow_pickle)
    if program is None:
        with working(f"Lowering {model}"):
            exports = {method or FORWARD: exported}
            plan = offramp.partition(exports, **resolved(settings, exports))
            program = plan.lower(threads=threads, simulate=simulate, verify=False)
    with working("Comparing"):
        name = method_name(method, program.methods)
        args, kwargs = call_of(exported, program.methods[name], sources)
        report = offramp.check(
            exported, program, args, kwargs, method=name, tolerance=tolerance, reproducer=reproducer
        )
    if as_json:
        options.echo_json(report.to_dict())
    else:
        click.echo(report)
        words = [
            w for key, names in report.exclusion.items() for n in names for w in (_FLAGS[key], n)
        ]
        if words and all(word.isprintable() for word in words):
            click.echo(f"On the command line: {shlex.join(words)}")
    if not report.ok:
        sys.exit(1)
