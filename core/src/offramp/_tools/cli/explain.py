"""`offramp explain`."""

from pathlib import Path
from typing import Any

import click

import offramp
from offramp._format import container, kinds
from offramp._ir.executable import FORWARD
from offramp._tools.cli import options
from offramp._tools.cli.calls import resolved
from offramp._tools.cli.comparison import compare_backends, comparison_text
from offramp._tools.cli.exported import is_exported, read_exported
from offramp._tools.cli.progress import working
from offramp._tools.cli.signatures import signatures, signatures_text
from offramp._tools.methods import method_name


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.option("--html", type=options.NEW_FILE, help="Write the plan as a page for a browser.")
@click.option(
    "--compare",
    is_flag=True,
    help="Show how much of a .pt2 each backend would take alone: those named, or all installed.",
)
@options.method_option
@options.partitioning
@options.quantizing
@options.import_option
@options.pickle_option
@options.run_option
@options.json_option
def explain(
    file: Path,
    html: Path | None,
    compare: bool,
    method: str | None,
    modules: tuple[str, ...],
    allow_pickle: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show what runs where, and why.

    For an .offramp FILE, this is the plan that was saved with it, after its methods' inputs and
    outputs and its metadata. For a .pt2, it is the plan that the options give;
    nothing is compiled, so no vendor's SDK is needed.

    \b
      offramp explain model.offramp --html report.html
      offramp explain model.pt2 -b FIRST -b SECOND
      offramp explain model.pt2 --compare
    """
    if html and compare:
        raise click.UsageError("--html shows one plan, so it does not go with --compare.")
    options.check_outputs([(html, kinds.PAGE)], [file, *options.calibration_paths(settings)])
    described: dict[str, Any] = {}
    if file.suffix.lower() == ".pt2" or is_exported(file):
        exported = {method or FORWARD: read_exported(file, modules, allow_pickle)}
        settings = resolved(settings, exported)
        if compare:
            rows = compare_backends(exported, **settings)
            options.echo_json(rows) if as_json else click.echo(comparison_text(rows))
            return
        with working(f"Partitioning {file}"):
            plan = offramp.partition(exported, **settings)
    else:
        # Unlike `load`, this needs none of the program's plugins.
        executables, metadata = container.read(file, check_weights=False)
        if method is not None:
            method_name(method, dict.fromkeys(each.method for each in executables))
            executables = [each for each in executables if each.method == method]
        plan = offramp.Plan._of_executables(executables)
        described = {"methods": signatures(executables), "metadata": metadata}
        if compare or options.any_given(settings):
            raise offramp.OfframpError(
                f"{file} is lowered already; to try other backends or options, explain its .pt2"
            )
    if html:
        plan.to_html(html)
    if as_json:
        options.echo_json(plan.to_dict() | described)
    else:
        if described:
            click.echo(f"{signatures_text(**described)}\n")
        click.echo(f"{plan}\n\nWrote {click.format_filename(html)}" if html else plan)
