"""Runs a wrapper in PyTorch as if it were the program, to check it and to record calibration."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from offramp import OfframpError
from offramp.transformers._attention import Unsupported, attention
from offramp.transformers._encoder import cast, parameters
from offramp.transformers._model import build


class EagerProgram:
    """`calls` has the arguments of each call so far, by method."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self.calls = wrapper, dict[str, list[Any]]()
        self.methods = {
            n: functools.partial(self._call, n) for n in ("forward", "encode", "project")
        }

    def _call(self, name: str, *args: Any) -> Any:
        args = tuple(map(_tensors, args))
        self.calls.setdefault(name, []).append(args)
        with torch.no_grad():
            result = getattr(self._wrapper, name)(*args)
        if isinstance(args[0], dict):
            return result
        return [x.numpy() for x in result] if isinstance(result, list) else result.numpy()


def _tensors(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_tensors, argument))
    return argument if isinstance(argument, dict) else torch.as_tensor(argument).contiguous()


def require_same_logits(wrapper: Any, description: Mapping[str, Any], source: Any) -> None:
    """Compare a padded batch, read in two calls, with the model's own forward pass.

    A model can use its cache or its mask in ways that the interfaces do not show.
    """
    model, limits = wrapper.wrapped, description["limits"]
    length = min(6, limits["max_length"])
    tokens = torch.randint(limits["vocabulary"], (2, length), generator=torch.Generator())
    mask = torch.ones_like(tokens)
    prefix, context = "", {}
    if source:
        # One source is enough, and a speech encoder is slow.
        encoded = wrapper.hidden[:1].expand(2, -1, -1).to(model.dtype)
        prefix, context = "decoder_", {"encoder_outputs": (encoded,)}
    else:
        mask[0, 0] = 0

    def inputs(start: int, stop: int) -> dict[str, Any]:
        given = {"input_ids": tokens[:, start:stop], "attention_mask": mask[:, :stop]}
        given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:stop]
        return {
            prefix + n: x for n, x in given.items() if prefix + n in parameters(model)
        } | context

    with attention(model):
        expected = model(**inputs(0, length), use_cache=False, return_dict=True).logits[:, -2:]
    dynamic = {**description, "limits": limits | {"chunk": None}}
    lowered = build(model, EagerProgram(wrapper), dynamic)
    cache = lowered(**inputs(0, length - 2)).cache
    actual = lowered(**inputs(length - 2, length), cache=cache).logits
    for buffer in wrapper.kv_cache.buffers():
        buffer.zero_()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    if not (actual - expected).norm() <= tolerance * expected.float().norm():
        raise Unsupported("its logits change when its attention is given Offramp's KV cache")


def calibration_calls(
    wrapper: Any, description: Mapping[str, Any], processor: Any, samples: Iterable[Any]
) -> dict[str, list[Any]]:
    """The calls of each method that the samples make."""
    program = EagerProgram(wrapper)
    model = build(wrapper.wrapped, program, description)
    for sample in encoded_samples(samples, processor):
        inputs = cast(sample, torch.float32)
        # One sequence at a time, since the wrapper has one pool of slots.
        for n in range(len(next(iter(inputs.values())))):
            row = {name: x[n : n + 1] for name, x in inputs.items()}
            if model.config.is_encoder_decoder and "limits" in description:
                with attention(wrapper.wrapped):
                    count = min(16, description["limits"]["max_length"] // 2)
                    answer = wrapper.wrapped.generate(**row, max_new_tokens=count, num_beams=1)
                row.setdefault("decoder_input_ids", answer)
            model(**row)
    for buffer in wrapper.kv_cache.buffers() if "limits" in description else ():
        buffer.zero_()
    return program.calls


def encoded_samples(samples: Iterable[Any], processor: Any) -> Iterator[Mapping[str, Any]]:
    for sample in [samples] if isinstance(samples, str | Mapping) else samples:
        if isinstance(sample, str) and processor is not None:
            sample = processor(text=sample, return_tensors="pt")
        if not isinstance(sample, Mapping):
            raise OfframpError(
                "calibration takes outputs of the tokenizer or processor, with "
                'return_tensors="pt", or texts if the model is given by name'
            )
        yield sample
