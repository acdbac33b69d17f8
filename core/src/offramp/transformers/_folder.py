"""The folder that `save_pretrained` writes. Nothing here imports torch."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import offramp
from offramp import OfframpError

PROGRAM = "model.offramp"
# The key in `Program.metadata` that describes the program's methods.
KEY = "transformers"
_PROCESSOR_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def require_transformers(what: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise OfframpError(
            f"{what} needs transformers, which is not installed: "
            "run pip install '.[transformers]' in a clone of Offramp"
        )


def remove_processor(folder: Path) -> None:
    """Remove the files that another tokenizer or processor would read, but might not overwrite."""
    for pattern in _PROCESSOR_FILES:
        for file in folder.glob(pattern):
            file.unlink()


def load_program(folder: str | os.PathLike[str], **options: Any) -> offramp.Program:
    for name in PROGRAM, "config.json":
        if not Path(folder, name).is_file():
            raise OfframpError(
                f"{folder} is not the folder of a lowered model: it has no {name}. "
                "Make one with `offramp lower hf:NAME -o FOLDER`, or with save_pretrained"
            )
    program = offramp.load(Path(folder, PROGRAM), **options)
    if KEY not in program.metadata:
        raise OfframpError(
            f"{Path(folder, PROGRAM)} was not made by offramp.transformers; use offramp.load"
        )
    return program
