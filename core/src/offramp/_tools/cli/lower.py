"""`offramp lower`."""

from pathlib import Path
from typing import Any

import click

import offramp
from offramp._extras import require_torch
from offramp._format import kinds
from offramp._tools.cli import options
from offramp._tools.cli.calls import with_calibration
from offramp._tools.cli.exported import read_exported, require_exported
from offramp._tools.cli.progress import working


@click.command()
@click.argument("model", type=options.EXISTING_FILE)
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    help="The program to write; with the suffix .pte, one for ExecuTorch's runtime. The default "
    "is MODEL with .offramp in place of .pt2.",
)
@options.partitioning
@options.quantizing
@click.option(
    "--verify/--no-verify",
    default=None,
    help="Compare each partition with PyTorch on the example inputs, and move wrong nodes to the "
    "next backend. Each backend has its own default.",
)
@options.import_option
@options.pickle_option
@options.json_option
def lower(
    model: Path,
    output: Path | None,
    modules: tuple[str, ...],
    allow_pickle: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Lower a .pt2 to an .offramp or .pte file, and print the plan.

    MODEL is what torch.export.save wrote.

    \b
      offramp lower model.pt2
      offramp lower model.pt2 -o model.pte
      offramp lower model.pt2 -o phone.offramp -b FIRST:option=value -b SECOND
      offramp lower model.pt2 --quantize int8 --calibration samples/ --max-error 0.02
    """
    require_torch("offramp lower")
    require_exported(model)
    output = output or _default_output(model)
    kind = kinds.PTE if output.suffix.lower() == ".pte" else kinds.PROGRAM
    options.check_outputs([(output, kind)], [model, *settings["calibration"]])
    exported = read_exported(model, modules, allow_pickle)
    if kind is kinds.PTE:
        with working(f"Writing {output}"):
            plan = offramp.to_pte(exported, path=output, **with_calibration(settings, exported))
    else:
        with working(f"Lowering {model}"):
            program = offramp.lower(exported, **with_calibration(settings, exported))
        with working(f"Writing {output}"):
            program.save(output)
        plan = program.plan
    size = output.stat().st_size
    if as_json:
        options.echo_json({"output": str(output), "bytes": size, "plan": plan.to_dict()})
    else:
        click.echo(f"{plan}\n\nWrote {click.format_filename(output)} ({size:,} bytes)")


def _default_output(model: Path) -> Path:
    """Distinct models get distinct outputs: `model.v1` gives `model.v1.offramp`."""
    stem = model.stem if model.suffix.lower() == ".pt2" else model.name
    output, usual = (model.with_name(stem + suffix) for suffix in (".offramp", ".pt2"))
    if usual.exists() and not usual.samefile(model):
        raise offramp.OfframpError(f"{output} is the default output of {usual}; name one with -o")
    return output
