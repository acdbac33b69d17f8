"""`offramp lower hf:NAME`."""

import sys
from pathlib import Path
from typing import Any

import offramp.transformers
from offramp._errors import OfframpError
from offramp._program import Plan
from offramp._tools.cli.progress import working
from offramp.transformers._folder import PROGRAM, require_transformers


def lower_hf(
    name: str, output: Path | None, max_length: int | None, **options: Any
) -> tuple[Plan, Path]:
    """Write a folder, or a `.pte` file. Returns the plan and the program's file.

    `calibration` is a list of text files, with a sample on each line.
    """
    require_transformers("offramp lower hf:NAME")
    if not name:
        raise OfframpError("name a model or a folder after hf:, as in hf:distilbert/distilgpt2")
    output = output or Path(f"{Path(name).resolve().name}-offramp")
    as_pte = output.suffix.lower() == ".pte"
    if not as_pte and output.exists() and not (output / PROGRAM).is_file():
        if not output.is_dir() or any(output.iterdir()):
            raise OfframpError(f"{output} exists and is not a lowered model; name another with -o")
    options["calibration"] = _texts(options.get("calibration") or ()) or None
    # transformers imports torchao if it is installed, which prints warnings. Nothing here needs it.
    if "transformers" not in sys.modules:
        sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]
    with working(f"Lowering {name}"):
        import transformers

        transformers.logging.disable_progress_bar()
        if as_pte:
            return offramp.transformers.to_pte(
                name, output, max_length=max_length, **options
            ), output
        model = offramp.transformers.lower(name, max_length=max_length, **options)
    with working(f"Writing {output}"):
        model.save_pretrained(output)
    return model.program.plan, output / PROGRAM


def _texts(paths: list[Path]) -> list[str]:
    try:
        lines = [line for path in paths for line in path.read_text("utf-8").splitlines()]
    except UnicodeDecodeError as error:
        raise OfframpError("with hf:NAME, --calibration takes UTF-8 text files") from error
    return [line for line in lines if line.strip()]
