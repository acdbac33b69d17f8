"""`offramp tune`."""

from pathlib import Path
from typing import Any

import click

import offramp
from offramp._extras import require_torch
from offramp._format import kinds
from offramp._tools.cli import options
from offramp._tools.cli.calls import resolved
from offramp._tools.cli.exported import read_exported
from offramp._tools.cli.lower import by_method, echo_written, output_for
from offramp._tools.cli.progress import working


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, callback=options.named_files)
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    metavar="PATH",
    help="The program to write. The default is MODEL with .offramp in place of .pt2.",
)
@options.calibrating
@click.option(
    "--time-limit",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="After this long, write the best program so far.",
)
@click.option("--html", type=options.NEW_FILE, help="Write the plan, with a chart, as a page.")
@options.threads_option
@options.partitioning
@options.verify_option
@options.metadata_option
@options.import_option
@options.pickle_option
@options.run_option
@options.json_option
def tune(
    models: list[tuple[str | None, Path]],
    output: Path | None,
    html: Path | None,
    modules: tuple[str, ...],
    allow_pickle: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write the fastest program on this machine that holds an error budget.

    It times the precisions and quantization schemes of each backend that runs natively here, or
    of those named with -b. Without --max-error, only exact settings compete. MODEL is as for
    `offramp lower`: a .pt2, or NAME=FILE.pt2 for each method.

    \b
      offramp tune model.pt2
      offramp tune model.pt2 --calibration inputs/ --max-error 0.02
      offramp tune model.pt2 --threads 2 --time-limit 60 --html report.html
    """
    require_torch("offramp tune")
    if settings["max_error"] is not None and not settings["calibration"]:
        raise click.UsageError("--max-error needs --calibration, with files of real inputs.")
    files = by_method(models)
    output = output_for(files, output)
    sources = [*files.values(), *options.calibration_paths(settings)]
    options.check_outputs([(output, kinds.PROGRAM), (html, kinds.PAGE)], sources)
    with working(f"Reading {', '.join(map(str, files.values()))}"):
        exports = {name: read_exported(file, modules, allow_pickle) for name, file in files.items()}
        settings = resolved(settings, exports)
    program = offramp.tune(exports, **settings)
    with working(f"Writing {output}"):
        program.save(output)
    if html:
        program.plan.to_html(html)
    echo_written(program.plan, output, as_json)
