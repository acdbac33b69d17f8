"""A transformers model whose `forward` calls a program."""

import copy
import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import modeling_outputs
from transformers.utils.generic import ModelOutput

from offramp import InputError, OfframpError, Program
from offramp.transformers import _cache
from offramp.transformers._decoder import Decoder, Limits, Row
from offramp.transformers._folder import PROGRAM, remove_processor
from offramp.transformers._positions import default_positions


class LoweredModel:
    """What `lower` and `load` return. It is also an instance of the original model's class.

    Its parameters are empty: the weights are in the program.

    Attributes:
        program: The `offramp.Program`, with its plan.
        processor: The tokenizer or processor that `save_pretrained` saves too, or None.
    """

    program: Program
    processor: Any
    config: Any
    _description: Mapping[str, Any]
    _decoder: Decoder

    def save_pretrained(self, save_directory: str | os.PathLike[str], **unused: Any) -> None:
        """Write the program, the configs and the processor to a folder, for `load`."""
        folder = Path(save_directory)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            replaces = (folder / PROGRAM).exists()
            self.program.save(folder / PROGRAM)
            if replaces and self.processor is not None:
                remove_processor(folder)
            self.config.save_pretrained(folder)
            if generation := getattr(self, "generation_config", None):
                # Its own save_pretrained refuses settings that `generate` only warns about.
                generation.to_json_file(folder / "generation_config.json")
            if self.processor is not None:
                self.processor.save_pretrained(folder)
        except OSError as error:
            raise OfframpError(f"cannot write to {folder}: {error}") from error

    def _encode(self, method: str, given: dict[str, Any]) -> Any:
        inputs = {name: given.pop(name, None) for name in self._description["inputs"]}
        first = next(iter(inputs.values()))
        if first is not None and inputs.get("attention_mask", 0) is None:
            inputs["attention_mask"] = torch.ones_like(first, dtype=torch.long)
        if first is not None and inputs.get("token_type_ids", 0) is None:
            inputs["token_type_ids"] = torch.zeros_like(first)
        # A speech encoder takes a mask and ignores it. A mask of ones changes nothing.
        mask = given.pop("attention_mask", None)
        if method != "encode" and mask is not None and not torch.as_tensor(mask).all():
            raise InputError(
                "the model was lowered without attention_mask; lower it with inputs= that have one"
            )
        self._refuse(given)
        for name, dtype in self._description["inputs"].items():
            if inputs[name] is None:
                raise InputError(f"{name} is missing; the model was lowered for {list(inputs)}")
            tensor = torch.as_tensor(inputs[name]).detach()
            if name.endswith("_ids") and tensor.is_floating_point():
                raise InputError(f"{name} must be integers, not {tensor.dtype}")
            inputs[name] = tensor.to(getattr(torch, dtype))
        return self.program.methods[method](inputs)

    def _refuse(self, given: Mapping[str, Any]) -> None:
        """An argument that the program does not take must not be dropped silently."""
        for name, value in given.items():
            lowered_with = name.startswith("output_") and getattr(self.config, name, False)
            if name == "is_causal" and value is not None:
                raise InputError(
                    "the lowered model does not take is_causal; use the original model"
                )
            if value is None or value is False or name in ("return_dict", "use_cache"):
                continue
            if name.startswith("output_") and "limits" not in self._description:
                if not lowered_with:
                    raise InputError(f"set config.{name} = True before lowering the model")
            elif name in self._description["arguments"] or name.startswith("output_"):
                raise InputError(f"the lowered model does not take {name}; use the original model")

    def _call_once(self, given: dict[str, Any]) -> Any:
        outputs = self._encode("forward", given)
        module = inspect.getmodule(type(self).__mro__[2])
        name = self._description["output"]
        kind = getattr(module, name, None) or getattr(modeling_outputs, name, None)
        return (kind or ModelOutput)(**outputs)

    def _call_encoder(self, given: dict[str, Any]) -> Any:
        return modeling_outputs.BaseModelOutput(self._encode("encode", given))

    def _call_decoder(self, given: dict[str, Any]) -> Any:
        seq2seq = self.config.is_encoder_decoder
        prefix = "decoder_" if seq2seq else ""
        tokens, mask, positions = (
            _array(given.pop(prefix + name, None))
            for name in ("input_ids", "attention_mask", "position_ids")
        )
        cache = given.pop("cache", given.pop("past_key_values", None))
        keep, use_cache = given.pop("logits_to_keep", 0), given.get("use_cache")
        use_cache = getattr(self.config, "use_cache", True) if use_cache is None else use_cache
        if seq2seq:
            encoded, padding = given.pop("encoder_outputs", None), given.pop("attention_mask", None)
            source = {name: given.pop(name, None) for name in self._description["inputs"]}
        self._refuse(given)
        if tokens is None or tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens):
            raise InputError(f"{prefix}input_ids must be integers of shape (batch, length)")
        if seq2seq and encoded is None:
            encoded = self._call_encoder(source | {"attention_mask": padding})

        rows = [] if cache is None else _cache.rows_of(cache)
        if not rows:
            rows = self._start(encoded[0], padding) if seq2seq else [self._decoder.start()]
            rows = rows if seq2seq else rows * len(tokens)
        count = tokens.shape[1]
        last = min(keep or count, count) if isinstance(keep, int) else count
        mask = None if mask is None else mask != 0
        if positions is None:
            rule, past = self._description["positions"], len(rows[0].slots)
            positions = default_positions(rule, self.config, tokens, mask, past)
        elif mask is None and cache is None and not use_cache and (np.diff(positions) != 1).any():
            raise InputError(
                "these position_ids mark packed sequences, which the lowered model does not take; "
                "pass a padded batch"
            )
        rows, scores = self._decoder.extend(rows, tokens, mask, positions, last)
        logits: Any = torch.from_numpy(scores if isinstance(keep, int) else scores[:, _array(keep)])

        if cache is None and use_cache:
            cache = transformers.DynamicCache()
            if seq2seq:
                cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
        if cache is not None:
            _cache.store(cache, rows)
        if seq2seq:
            return modeling_outputs.Seq2SeqLMOutput(
                logits=logits, cache=cache, encoder_last_hidden_state=encoded[0]
            )
        return modeling_outputs.CausalLMOutputWithPast(logits=logits, cache=cache)

    def _start(self, hidden: Tensor, mask: Tensor | None) -> list[Row]:
        """An empty sequence for each encoding. Beams are equal neighbours, and share theirs."""
        if mask is None or "attention_mask" not in self._description["inputs"]:
            mask = torch.ones(hidden.shape[:2])
        padding = np.where(mask.numpy() != 0, 0, np.finfo(np.float32).min).astype(np.float32)
        states, rows = hidden.detach().float().numpy(), list[Row]()
        for n in range(len(states)):
            if n and all(np.array_equal(each[n], each[n - 1]) for each in (padding, states)):
                rows.append(rows[-1])
            else:
                projected = self.program.methods["project"](states[n : n + 1])
                rows.append(self._decoder.start((padding[n : n + 1], *projected)))
        return rows

    def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kw: Any) -> Any:
        generation_config.cache_implementation = None  # The program has the only implementation.
        return super()._prepare_cache_for_generation(generation_config, *args, **kw)  # type: ignore[misc]

    def __copy__(self) -> Any:
        """A model with a KV cache of its own. It shares the weights, and the packed ones."""
        twin = build(self, copy.copy(self.program), self._description)
        twin.processor = self.processor
        return twin

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise OfframpError(
            "a lowered model cannot be pickled: call save_pretrained(folder), and open the folder "
            "with offramp.transformers.load"
        )


def build(original: Any, program: Any, description: Mapping[str, Any]) -> Any:
    """A model with the class and the configs of `original`, and none of its weights."""
    kind = next(k for k in type(original).__mro__ if not issubclass(k, LoweredModel))
    generation = copy.deepcopy(getattr(original, "generation_config", None))
    return assemble(kind, copy.deepcopy(original.config), generation, program, description)


def assemble(
    kind: Any, config: Any, generation: Any, program: Any, description: Mapping[str, Any]
) -> Any:
    # The modules stay, since some models' `generate` reads their attributes.
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = kind(config).eval()
    for module in model.modules():
        for name, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, nn.Parameter(torch.empty(0), requires_grad=False))
        module._buffers.update(dict.fromkeys(module._buffers))
        module.forward = _no_weights
    model.__class__ = _lowered_class(kind)
    model.program, model.processor, model._description = program, None, description
    if generation is not None:
        model.generation_config = generation
    if "limits" not in description:
        _redirect(model, model._call_once)
        return model
    model._decoder = Decoder(program, Limits(**description["limits"]))
    _redirect(model, model._call_decoder)
    if config.is_encoder_decoder:
        _redirect(model.get_encoder(), model._call_encoder)
    return model


@functools.cache
def _lowered_class(kind: type) -> type:
    """It keeps the name, which pipelines look up."""
    return type(kind.__name__, (LoweredModel, kind), {"__module__": kind.__module__})


def _redirect(module: nn.Module, call: Any) -> None:
    """Replace `forward` and keep its signature, which `generate` and pipelines read."""
    original = type(module).forward.__get__(module)
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = call(dict(zip(names, args, strict=False), **kwargs))
        return outputs.to_tuple() if kwargs.get("return_dict") is False else outputs

    module.forward = forward


def _no_weights(*args: Any, **kwargs: Any) -> NoReturn:
    raise OfframpError("the submodules of a lowered model have no weights: call the whole model")


def _array(tensor: Any) -> Any:
    return None if tensor is None else np.asarray(tensor)
