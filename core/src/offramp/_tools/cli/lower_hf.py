"""`offramp lower hf:NAME`."""

import logging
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
    in_use = any(output.iterdir()) if output.is_dir() else output.exists()
    if in_use and not as_pte and not (output / PROGRAM).is_file():
        raise OfframpError(f"{output} exists and is not a lowered model; name another with -o")
    options["calibration"] = _texts(options.get("calibration") or []) or None
    # transformers imports torchao if it is installed, and that logs warnings about its own build.
    for logger in "torchao", "torch.utils._pytree":
        logging.getLogger(logger).setLevel(logging.ERROR)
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
