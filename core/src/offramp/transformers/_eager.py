"""Runs a wrapper in PyTorch as if it were the program, to check it and to record calibration."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from offramp import OfframpError
from offramp.transformers._attention import Unsupported, attention
from offramp.transformers._encoder import cast, parameters
from offramp.transformers._model import build
from offramp.transformers._positions import RULES, default_positions

CALIBRATION = (
    'calibration takes outputs of the tokenizer or processor, with return_tensors="pt", '
    "or texts if the model is given by name"
)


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


def position_rule(wrapper: Any) -> str | None:
    """Which of `RULES` gives the logits that the model gives without position ids."""
    model = wrapper.wrapped
    prefix, context = _decoder_context(wrapper)
    if f"{prefix}position_ids" not in parameters(model):
        return RULES[0]
    tokens, mask = _random_tokens(model.config.get_text_config(decoder=True).vocab_size, 4)
    mask[0, 1] = 0
    if (pad := getattr(model.config, "pad_token_id", None)) is not None and pad >= 0:
        tokens[0, 1] = min(pad, model.config.get_text_config(decoder=True).vocab_size - 1)

    def logits(positions: Any) -> Any:
        given = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        inputs = {prefix + name: x for name, x in given.items()} | context
        with attention(model):
            return model(**inputs, use_cache=False, return_dict=True).logits[:, -1]

    expected, errors = logits(None).float(), {}
    for rule in RULES:
        positions = default_positions(rule, model.config, tokens.numpy(), mask.numpy(), 0)
        errors[rule] = float((logits(torch.from_numpy(positions).expand(2, -1)) - expected).norm())
        if not errors[rule]:
            return rule
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= _tolerance(model) * expected.norm() else None


def _tolerance(model: Any) -> float:
    return 1e-3 if model.dtype == torch.float32 else 0.1


def _random_tokens(vocabulary: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.randint(vocabulary, (2, length), generator=torch.Generator())
    return tokens, torch.ones_like(tokens)


def _decoder_context(wrapper: Any) -> tuple[str, dict[str, Any]]:
    """The prefix of the decoder's arguments, and an encoding for a batch of two."""
    if wrapper.hidden is None:
        return "", {}
    # One source is enough, and a speech encoder is slow.
    encoded = wrapper.hidden[:1].expand(2, -1, -1).to(wrapper.wrapped.dtype)
    return "decoder_", {"encoder_outputs": (encoded,)}


def require_same_logits(wrapper: Any, description: Mapping[str, Any]) -> None:
    """Compare a padded batch, read in two calls, with the model's own forward pass.

    A model can use its cache or its mask in ways that the interfaces do not show.
    """
    model, limits = wrapper.wrapped, description["limits"]
    length = min(6, limits["max_length"])
    tokens, mask = _random_tokens(limits["vocabulary"], length)
    prefix, context = _decoder_context(wrapper)
    if not context:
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
    if not (actual - expected).norm() <= _tolerance(model) * expected.float().norm():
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
            raise OfframpError(CALIBRATION)
        yield sample
