"""`offramp explain`."""

from pathlib import Path
from typing import Any

import click

import offramp
from offramp._cli import options
from offramp._cli.exported import is_exported, read_exported
from offramp._cli.progress import working
from offramp._format import container


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@options.partitioning
@options.import_option
@options.json_option
def explain(file: Path, modules: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Show what runs where, and why.

    For an .offramp FILE, this is the plan that was saved with it. For a .pt2, it is the plan that
    the options give; nothing is compiled or written.

    \b
      offramp explain model.offramp
      offramp explain model.pt2 -b qnn -b xnnpack
    """
    if file.suffix == ".pt2" or is_exported(file):
        exported = read_exported(file, modules)
        with working(f"Partitioning {file}"):
            plan = offramp.partition(exported, **settings)
    else:
        # Unlike `load`, this needs none of the program's plugins.
        plan = offramp.Plan(container.read(file, check_weights=False).summary)
        if not settings.pop("fallback") or any(settings.values()):
            raise offramp.OfframpError(
                f"{file} is lowered already; to try other backends or exclusions, explain its .pt2"
            )
    if as_json:
        options.echo_json(plan.to_dict())
    else:
        click.echo(plan)
