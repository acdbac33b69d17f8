"""`offramp lower`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import offramp
from offramp._extras import require_torch
from offramp._format import kinds
from offramp._ir.executable import FORWARD
from offramp._tools.cli import options
from offramp._tools.cli.calls import resolved
from offramp._tools.cli.exported import read_exported, require_exported
from offramp._tools.cli.imports import import_modules
from offramp._tools.cli.inputs import Source
from offramp._tools.cli.progress import working

_HF = "hf:"


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="The program to write; with the suffix .pte, one for ExecuTorch's runtime. The default "
    "is MODEL with .offramp in place of .pt2. For hf:NAME it is a folder, or a .pte.",
)
@click.option(
    "--max-length",
    type=click.IntRange(1),
    metavar="N",
    help="For hf:NAME, the most tokens that the model will take, prompt and answer together.",
)
@options.partitioning
@options.quantizing
@options.verify_option
@options.metadata_option
@options.import_option
@options.pickle_option
@options.run_option
@options.json_option
def lower(
    models: tuple[str, ...],
    output: str | None,
    max_length: int | None,
    modules: tuple[str, ...],
    allow_pickle: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Lower a .pt2 to an .offramp or .pte file, and print the plan.

    MODEL is what torch.export.save wrote. For a program with several methods, give each as
    NAME=FILE.pt2. Or MODEL is hf:NAME, a Hugging Face model's name or folder.

    \b
      offramp lower model.pt2
      offramp lower model.pt2 -o model.pte
      offramp lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smol --quantize int8-dynamic
      offramp lower encode=encoder.pt2 decode=decoder.pt2 -o both.offramp
      offramp lower model.pt2 -o phone.offramp -b FIRST:option=value -b SECOND
      offramp lower model.pt2 --quantize int8 --calibration samples/ --max-error 0.02
    """
    require_torch("offramp lower")
    context = click.get_current_context()
    parameters = {parameter.name: parameter for parameter in context.command.params}
    if any(model.startswith(_HF) and not Path(model).exists() for model in models):
        if len(models) > 1 or any(name for name, _ in settings["calibration"]):
            raise click.UsageError("hf:NAME goes with no other model, and no METHOD=PATH.")
        import_modules(modules)
        from offramp._tools.cli.lower_hf import lower_hf

        settings["calibration"] = options.calibration_paths(settings)
        given = {name: item for name, item in settings.items() if item is not None}
        folder = Path(output) if output else None
        plan, written = lower_hf(models[0].removeprefix(_HF), folder, max_length, **given)
    elif max_length is not None:
        raise click.UsageError("--max-length is for hf:NAME. A .pt2 has its own sizes.")
    else:
        files = by_method(options.named_files(context, parameters["models"], models))
        path = None
        if output is not None:
            options.NEW_FILE(output, parameters["output"], context)
            path = Path(output)
        plan, written = _lower_exports(files, path, modules, allow_pickle, settings)
    echo_written(plan, written, as_json)


def echo_written(plan: offramp.Plan, written: Path, as_json: bool) -> None:
    size = written.stat().st_size
    if as_json:
        options.echo_json({"output": str(written), "bytes": size, "plan": plan.to_dict()})
    else:
        click.echo(f"{plan}\n\nWrote {click.format_filename(written)} ({size:,} bytes)")


def _lower_exports(
    files: Mapping[str, Path],
    output: Path | None,
    modules: Sequence[str],
    allow_pickle: bool,
    settings: Mapping[str, Any],
) -> tuple[offramp.Plan, Path]:
    output = output_for(files, output)
    kind = kinds.PTE if output.suffix.lower() == ".pte" else kinds.PROGRAM
    options.check_outputs([(output, kind)], [*files.values(), *options.calibration_paths(settings)])
    exports = {name: read_exported(file, modules, allow_pickle) for name, file in files.items()}
    if kind is kinds.PTE:
        with working(f"Writing {output}"):
            plan = offramp.to_pte(exports, path=output, **resolved(settings, exports))
    else:
        with working(f"Lowering {', '.join(map(str, files.values()))}"):
            program = offramp.lower(exports, **resolved(settings, exports))
        with working(f"Writing {output}"):
            program.save(output)
        plan = program.plan
    return plan, output


def output_for(files: Mapping[str, Path], output: Path | None) -> Path:
    """The file to write, once the models are known to be exports."""
    for file in files.values():
        require_exported(file)
    if output is None and len(files) > 1:
        raise click.UsageError("With several models, name the output with -o.")
    return output or _default_output(*files.values())


def by_method(models: Sequence[Source]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name, file in ((FORWARD if name is None else name, file) for name, file in models):
        if name in files:
            raise click.UsageError(
                f"Two models would be the method {name!r}. Name each, as in NAME=FILE.pt2."
            )
        files[name] = file
    return files


def _default_output(model: Path) -> Path:
    """Distinct models get distinct outputs: `model.v1` gives `model.v1.offramp`."""
    stem = model.stem if model.suffix.lower() == ".pt2" else model.name
    output, usual = (model.with_name(stem + suffix) for suffix in (".offramp", ".pt2"))
    if usual.exists() and not usual.samefile(model):
        raise offramp.OfframpError(f"{output} is the default output of {usual}; name one with -o")
    return output
