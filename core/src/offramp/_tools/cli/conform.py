"""`offramp conform`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from offramp._extras import require_torch
from offramp._format import kinds
from offramp._plugin import discovery
from offramp._tools.cli.options import (
    NEW_FILE,
    check_outputs,
    echo_json,
    json_option,
    parse_backend,
    run_option,
)
from offramp._tools.cli.progress import working
from offramp._tools.report.files import write_text

if TYPE_CHECKING:
    from offramp.testing._hardware import HardwareCheck

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("backends", metavar="BACKEND[:OPTION=VALUE,...]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Run the whole sweep, which takes minutes.")
@click.option(
    "--op",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only these operators, such as view.Conv or 'nn.functional.*'. Repeatable.",
)
@click.option("--pick", type=_COUNT, metavar="N", help="Only N operators, chosen by the seed.")
@click.option("--samples", type=_COUNT, metavar="N", help="At most N samples of each operator.")
@click.option("--seed", default=0, show_default=True, help="Chooses operators and samples.")
@click.option("-j", "--jobs", type=_COUNT, default=1, metavar="N", help="Use N worker processes.")
@click.option(
    "--timeout",
    default=120.0,
    show_default=True,
    metavar="SECONDS",
    help="When one model counts as hung.",
)
@click.option("--results", type=NEW_FILE, help="Append each operator's results to this file.")
@click.option("--resume", is_flag=True, help="Skip the operators that passed in --results.")
@click.option("--table", type=NEW_FILE, help="Write the operator table to this Markdown file.")
@click.option(
    "--report",
    "report_path",
    type=NEW_FILE,
    help="Write a report to post to this Markdown file: the machine, results and reproducers.",
)
@click.option("--list", "only_list", is_flag=True, help="List the operators, and run nothing.")
@run_option
@json_option
def conform(
    backends: tuple[str, ...],
    everything: bool,
    patterns: tuple[str, ...],
    pick: int | None,
    table: Path | None,
    report_path: Path | None,
    only_list: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Test backends against PyTorch, operator by operator.

    By default this is a quick run of about a minute: the scenarios, small models, and a few samples
    of every op view. --all runs every sample, with PyTorch's OpInfo database, and --op, --pick and
    --samples select from that. Exits with status 1 if a sample is wrong or crashes.
    """
    require_torch("offramp conform")
    from offramp import testing
    from offramp.testing._hardware import FIRST, HardwareCheck
    from offramp.testing._machine import engine_and_reason
    from offramp.testing._run import QUICK, Sweep, probes, require_positive

    if not backends and not only_list:
        raise click.UsageError("Name a backend; `offramp backends` lists them.")
    if settings["resume"] and not settings["results"]:
        raise click.UsageError("--resume needs --results.")
    if report_path and (len(backends) != 1 or only_list):
        raise click.UsageError("--report takes one backend, and no --list.")
    require_positive(timeout=settings["timeout"])
    outputs = table, settings["results"], report_path
    check_outputs(
        zip(outputs, (kinds.TABLE, kinds.RESULTS, kinds.HARDWARE_REPORT), strict=True), []
    )

    check = None
    if report_path and (name := backends[0].partition(":")[0]) in discovery.names():
        check = HardwareCheck(name, report_path, settings["timeout"])
        click.get_current_context().call_on_close(partial(_announce, check))
        check.load_plugin()
    chosen = [parse_backend(text) for text in backends]
    for backend in () if check else chosen:
        if (kind := engine_and_reason(backend.name)[0]) != "native":
            click.echo(f"The engine of {backend.name} is not here: using its {kind}.", err=True)

    quick = not (everything or patterns or pick or settings["samples"] or only_list)
    if quick:
        click.echo("This is a quick run; --all runs the whole sweep.", err=True)
    if not patterns:
        patterns = (*(QUICK if quick else ["*"]), *probes(backend.name for backend in chosen))
    with working("Loading the operators"), check.preparing() if check else nullcontext():
        names = testing.operators(*patterns, pick=pick, seed=settings["seed"])
    if only_list:
        echo_json(names) if as_json else click.echo("\n".join(names))
        return
    if check:
        names = [FIRST, *(name for name in names if name != FIRST)]
    with _progress(len(names)) as advance:
        if check:
            report = check.run(Sweep(chosen, quick=quick, **settings), names, advance)
        else:
            report = testing.conform(chosen, names, quick=quick, progress=advance, **settings)
    if table:  # First, since whatever reads stdout may have gone.
        write_text(table, report.to_markdown(), kinds.TABLE)
    echo_json(report.to_dict()) if as_json else click.echo(report)
    if report.faults:
        sys.exit(1)


def _announce(check: "HardwareCheck") -> None:
    if check.is_written:
        record = check.record
        if record.engine not in ("", "native"):
            click.echo(f"This run used the {record.engine}: {record.reason}", err=True)
        click.echo(f"Wrote {check.path}. Read it, then post it as an issue.", err=True)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    """A bar at a terminal, and a line for each operator in a log."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not console.is_terminal
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task("Testing", total=total)

        def advance(operator: str) -> None:
            done = int(bar.tasks[0].completed) + 1
            bar.update(task, completed=done, description=f"{done}/{total} {operator:<40.40}")
            if hidden:
                click.echo(f"{done}/{total} {operator}", err=True)

        yield advance
