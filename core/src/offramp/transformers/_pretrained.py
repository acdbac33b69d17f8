"""Loads a model and its processor by name."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from offramp import OfframpError
from offramp.transformers._model import LoweredModel


def resolve(model: Any) -> tuple[Any, Any]:
    """The model, and its tokenizer or processor if it was given by name."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        with reading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kind = _class_for(config)
            return kind.from_pretrained(name, dtype=torch.float32).eval(), processor(name)
    if isinstance(model, LoweredModel):
        raise OfframpError("this model is lowered already; pass the original")
    if not isinstance(model, transformers.PreTrainedModel):
        raise OfframpError(
            f"expected a transformers model or its name, not a {type(model).__name__}; "
            "offramp.lower takes other modules"
        )
    if model.training:
        raise OfframpError("the model is in training mode: call model.eval() first")
    return model, None


def _class_for(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return model_class(name)
    # Old checkpoints name classes that have since been renamed.
    if config.architectures and config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel


def model_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise OfframpError(f"transformers {transformers.__version__} has no model class {name!r}")
    return kind


def processor(name: str | os.PathLike[str]) -> Any:
    """None if the checkpoint has none."""
    files = "tokenizer_config", "tokenizer", "preprocessor_config", "processor_config", "vocab"
    quiet = {"_raise_exceptions_for_missing_entries": False}
    quiet["_raise_exceptions_for_connection_errors"] = False
    with reading(name):
        # Without any of its files, transformers makes a tokenizer with an empty vocabulary.
        if any(cached_file(name, f"{file}.json", **quiet) for file in files):
            return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    return None


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise OfframpError(f"transformers cannot load {name}: {error}") from error
