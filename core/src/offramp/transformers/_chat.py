"""Generates text from a saved folder with NumPy, for `offramp generate`. It imports no torch."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offramp import InputError, OfframpError
from offramp.transformers._decoder import Array, Decoder, Limits
from offramp.transformers._folder import KEY, load_program, require_transformers


@dataclass(frozen=True)
class Sampling:
    """The settings have transformers' names and meanings. A temperature of 0 is greedy."""

    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    def choose(self, logits: Array, earlier: Sequence[int], random: np.random.Generator) -> int:
        if (penalty := self.repetition_penalty) != 1:
            seen = logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
        if not self.temperature:
            return int(logits.argmax())
        count = min(self.top_k or len(logits), len(logits))
        best = np.argpartition(-logits, count - 1)[:count]
        best = best[np.argsort(-logits[best])]
        odds = np.exp((logits[best].astype(np.float64) - logits[best[0]]) / self.temperature)
        odds[np.cumsum(odds) - odds >= self.top_p * odds.sum()] = 0
        return int(random.choice(best, p=odds / odds.sum()))


class Chat:
    """One sequence. A prompt is read only from where it differs from the tokens before it."""

    def __init__(self, folder: Path, **options: Any) -> None:
        require_transformers("offramp generate")
        program = load_program(folder, **options)
        description = program.metadata[KEY]
        if "limits" not in description or set(description["inputs"]) - _TEXT:
            raise OfframpError(
                f"{folder} holds a {description['class']}, which does not generate from text. "
                "Open it in Python with offramp.transformers.load"
            )
        self._program, self._has_encoder = program, "encode" in program.methods
        self._decoder = Decoder(program, Limits(**description["limits"]))
        self._row, self._tokens = self._decoder.start(), list[int]()
        in_torch = any(part.backend == "torch" for part in program.plan.partitions)
        self.tokenizer = _tokenizer(folder, in_torch)
        try:
            self._defaults = json.loads((folder / "generation_config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise OfframpError(f"cannot read {folder}/generation_config.json: {error}") from error

    def sampling(self, **given: float | None) -> Sampling:
        """The model's own settings, with these in their place. Any but the penalty samples."""
        chosen = {name: value for name, value in given.items() if value is not None}
        settings: dict[str, Any] = {"temperature": 1, "top_k": 50, "top_p": 1}
        settings["repetition_penalty"] = 1
        settings |= {n: v for n, v in self._defaults.items() if n in settings and v is not None}
        if not (self._defaults.get("do_sample") or chosen.keys() - {"repetition_penalty"}):
            settings["temperature"] = 0
        settings |= chosen
        return Sampling(**settings)

    def prompt(self, messages: Sequence[dict[str, str]], template: bool) -> list[int]:
        if not template:
            return list(self.tokenizer(messages[-1]["content"])["input_ids"])
        from jinja2 import TemplateError

        try:
            encoded = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(f"the chat template refuses these messages: {error}") from error
        return list(encoded["input_ids"])

    def generate(
        self, prompt: list[int], sampling: Sampling, random: np.random.Generator
    ) -> Iterator[int]:
        """Tokens, until one ends the text. Going past `max_length` is an error."""
        if not prompt:
            raise InputError("the prompt is empty")
        ends = np.atleast_1d(self._defaults.get("eos_token_id")).tolist()
        if self._has_encoder:
            prompt = self._encode(prompt)
        same = [a == b for a, b in zip(self._tokens, prompt[:-1], strict=False)]
        shared = [*same, False].index(False)
        self._row, self._tokens = self._row.cropped(shared), prompt[:shared]
        new = prompt[shared:]
        while True:
            (self._row,), logits = self._decoder.extend([self._row], np.array([new]))
            self._tokens += new
            new = [sampling.choose(logits[0, -1], self._tokens, random)]
            if new[0] in ends:
                return
            yield new[0]

    def _encode(self, prompt: list[int]) -> list[int]:
        """Run the encoder, and give the tokens that the decoder starts with."""
        methods, tokens = self._program.methods, np.array([prompt])
        hidden = methods["encode"]({"input_ids": tokens, "attention_mask": np.ones_like(tokens)})
        source = np.zeros(tokens.shape, np.float32), *methods["project"](hidden)
        self._row, self._tokens = self._decoder.start(source), []
        start = self._defaults.get("decoder_start_token_id", self._defaults.get("bos_token_id"))
        return [t for t in (start, self._defaults.get("forced_bos_token_id")) if t is not None]


_TEXT = {"input_ids", "attention_mask"}


def _tokenizer(folder: Path, with_torch: bool) -> Any:
    if not (folder / "tokenizer_config.json").is_file():
        raise OfframpError(
            f"{folder} has no tokenizer: lower the model by name, or call "
            "tokenizer.save_pretrained with this folder"
        )
    # transformers imports torch if it finds it, which takes seconds.
    hide = not with_torch and not {"torch", "transformers"} & sys.modules.keys()
    if hide:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OfframpError(f"transformers cannot load {folder}'s tokenizer: {error}") from error
    finally:
        if hide:
            del sys.modules["torch"]
