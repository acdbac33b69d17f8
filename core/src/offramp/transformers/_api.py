"""`lower`, `load` and `to_pte`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch.export import Dim

import offramp
from offramp import Example, OfframpError
from offramp._plugin.discovery import plugin
from offramp.transformers import _eager, _encoder, _pretrained
from offramp.transformers._decoder import Limits
from offramp.transformers._folder import KEY, load_program
from offramp.transformers._generator import ForTextRunner, Generator, rope_limits
from offramp.transformers._model import assemble, build

DEFAULT_MAX_LENGTH = 2048
PREFILL_CHUNK = 32
_MIN_SLOTS = 16


def lower(
    model: Any,
    *,
    max_length: int | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Lower a transformers model. The result is a `LoweredModel`, and is used like the original.

    Args:
        model: A `PreTrainedModel` in eval mode, or a name on the Hub or a folder to load one from.
        max_length: For a model that generates, the most tokens in a sequence, with its prompt.
            The default is 2048, or the model's own limit if that is less.
        inputs: An output of the model's processor, where the config does not give its shapes.
        options: Those of `offramp.lower`. `calibration` takes outputs of the tokenizer or
            processor, and `metric` is given a model.
    """
    model, processor = _pretrained.resolve(model)
    if taken := {"args", "kwargs", "dynamic_shapes", "methods"} & options.keys():
        raise OfframpError(f"the model's inputs are found from its config: leave out {min(taken)}")
    with torch.no_grad():
        if model.can_generate():
            wrapper, methods, description = _generator(
                model, processor, inputs, max_length, options
            )
        else:
            wrapper = _encoder.Encoder(model)
            methods = {"forward": _encoder.example(model, model.config, processor, inputs)}
            description = _describe(model, methods["forward"])
            description["output"] = wrapper.output_class(_encoder.inputs_of(methods["forward"]))
        if options.get("calibration") is not None:
            calls = _eager.calibration_calls(
                wrapper, description, processor, options["calibration"]
            )
            options["calibration"] = calls if len(methods) > 1 else calls.get("forward", [])
    if metric := options.get("metric"):

        def score(run: Any) -> Any:
            program = run if len(methods) > 1 else SimpleNamespace(methods={"forward": run})
            return metric(build(model, program, description))

        options["metric"] = score
    options["metadata"] = {**(options.get("metadata") or {}), KEY: description}
    with _explaining_calibration(options):
        lowered = build(model, offramp.lower(wrapper, methods=methods, **options), description)
    lowered.processor = processor
    return lowered


def load(folder: str | os.PathLike[str], **options: Any) -> Any:
    """Open a folder that `save_pretrained` wrote. The options are those of `offramp.load`."""
    program = load_program(folder, **options)
    description = program.metadata[KEY]
    kind = _pretrained.model_class(description["class"])
    with _pretrained.reading(folder):
        config, generation = kind.config_class.from_pretrained(folder), None
        if Path(folder, "generation_config.json").is_file():
            generation = transformers.GenerationConfig.from_pretrained(folder)
    model = assemble(kind, config, generation, program, description)
    model.processor = _pretrained.processor(folder)
    return model


def to_pte(
    model: Any, path: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> offramp.Plan:
    """Write a decoder-only model as a `.pte` file for ExecuTorch's `TextLLMRunner`.

    `model` and `max_length` are as for `lower`, and the options are those of `offramp.to_pte`.
    """
    model, processor = _pretrained.resolve(model)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise OfframpError(
            f"ExecuTorch's LLM runner takes decoder-only models, and {type(model).__name__} is none"
        )
    with torch.no_grad():
        *_, description = _generator(model, None, None, max_length, dict(options))
        limits = Limits(**description["limits"])
        wrapper = ForTextRunner(model, limits.slots, {})
    # The runner reads a prompt in chunks of get_max_seq_len, or else one token at a time.
    chunk = 1 if limits.chunk else min(128, limits.max_length - 1)
    example = torch.zeros(1, min(chunk, 3), dtype=torch.long), torch.zeros(1, dtype=torch.long)
    shapes = ({1: Dim.DYNAMIC(min=1, max=chunk)}, None) if chunk > 1 else None
    if options.get("calibration") is not None:
        options["calibration"] = [
            (part[None], torch.tensor([n * chunk]))
            for sample in _eager.encoded_samples(options["calibration"], processor)
            for row in sample["input_ids"]
            for n, part in enumerate(row[: limits.max_length].split(chunk))
        ]
    ends = model.generation_config.eos_token_id
    constants = {
        "get_max_seq_len": chunk if chunk > 1 else limits.max_length,
        "get_max_context_len": limits.max_length,
        "get_vocab_size": limits.vocabulary,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": [ends] if isinstance(ends, int) else ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": chunk > 1,
    }
    constants = {name: value for name, value in constants.items() if value is not None}
    options["metadata"] = constants | dict(options.get("metadata") or {})
    with _explaining_calibration(options):
        return offramp.to_pte(wrapper, example, path=path, dynamic_shapes=shapes, **options)


def _generator(
    model: Any, processor: Any, inputs: Any, max_length: int | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Example], dict[str, Any]]:
    """The wrapper, its methods and their description. Static shapes add `sizes` to `options`."""
    length = _checked_length(model, max_length)
    slots, chunk = max(length, _MIN_SLOTS), None
    if _needs_static_shapes(options.get("backends")) or options.get("sizes"):
        sizes = dict(options.get("sizes") or {})
        chunk = min(max(sizes.get("tokens", [PREFILL_CHUNK])), length)
        fixed = {"rows": [1], "tokens": [1, chunk], "window": [slots], "keep": [1]}
        options["sizes"] = sizes | fixed
    source = None
    if model.config.is_encoder_decoder:
        encoder = model.get_encoder()
        source = _encoder.example(
            encoder, getattr(encoder, "config", model.config), processor, inputs
        )
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    description = _describe(model, source)
    positions = min(rope_limits(model).values(), default=None)
    description["limits"] = dataclasses.asdict(Limits(length, slots, vocabulary, chunk, positions))
    with _serving(model):
        first = {name: x[:1] for name, x in _encoder.inputs_of(source).items()}
        wrapper = Generator(model, slots, first, stacked=chunk is None)
        description["positions"] = _eager.position_rule(wrapper)
        _eager.require_same_logits(wrapper, description)
    return wrapper, wrapper.examples(source), description


@contextlib.contextmanager
def _explaining_calibration(options: Mapping[str, Any]) -> Iterator[None]:
    """The quantizer asks for argument tuples, which are not what a user passes here."""
    try:
        yield
    except OfframpError as error:
        option, asks, _ = str(error).partition(" needs an iterable of argument tuples")
        if asks and options.get("calibration") is None:
            raise OfframpError(f"{option} needs sample inputs: {_eager.CALIBRATION}") from error
        raise


@contextlib.contextmanager
def _serving(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"it fails with Offramp's KV cache ({type(error).__name__}: {error})"
        raise OfframpError(
            f"{type(model).__name__} cannot be lowered for generation: "
            f"{error if isinstance(error, OfframpError) else cause}. "
            'torch.compile(model.forward, backend="offramp") does not need that cache'
        ) from error


def _describe(model: Any, example: Example | None) -> dict[str, Any]:
    inputs = _encoder.inputs_of(example)
    kinds = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")]
    own = kinds[0] if kinds[0].__module__.startswith("transformers.models.") else type(model)
    return {
        "class": own.__name__,
        "inputs": {name: str(x.dtype).removeprefix("torch.") for name, x in inputs.items()},
        "arguments": list(_encoder.parameters(model)),
    }


def _checked_length(model: Any, max_length: int | None) -> int:
    limit = _encoder.position_limit(model.config)
    if max_length is None:
        return min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    if not isinstance(max_length, int) or max_length < 4:
        raise OfframpError(f"max_length must be a whole number from 4 up, not {max_length!r}")
    if limit and max_length > limit:
        raise OfframpError(f"max_length is {max_length}, but the model has {limit} positions")
    return max_length


def _needs_static_shapes(backends: Any) -> bool:
    listed = backends if isinstance(backends, list | tuple) else [backends]
    name = getattr(listed[0], "name", listed[0]) if listed else None
    return isinstance(name, str) and not plugin(name).backend.dynamic_shapes
