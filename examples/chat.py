"""Answer a prompt from the file that lower_chat.py wrote. Nothing here imports torch.

python examples/chat.py ["PROMPT"]
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import offramp

CONTEXT = 1024  # as in lower_chat.py
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = 1, 2  # the tokens around each message


def encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The model's chat template, up to where its answer begins."""
    tokenizer.encode_special_tokens = True  # special tokens in the prompt stay plain text
    system, user, assistant, newline = (
        tokenizer.encode(text).ids
        for text in (f"system\n{SYSTEM}", f"user\n{prompt}", "assistant\n", "\n")
    )
    return [START, *system, END, *newline, START, *user, END, *newline, START, *assistant]


def generate(program: offramp.Program, tokens: list[int]) -> Iterator[int]:
    """Greedy decoding, until the context is full."""
    known = 0
    while known + len(tokens) <= CONTEXT:
        # XNNPACK builds a runtime for each window size, so the window grows in steps of 64.
        window = min(64 * (known // 64 + 1), CONTEXT - 1)
        scores = program(np.array(tokens), np.arange(window) < known)
        known, tokens = known + len(tokens), [int(scores.argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a prompt with a lowered SmolLM2.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("-n", "--tokens", type=int, default=100, help="the longest answer")
    parser.add_argument("-f", "--file", type=Path, default=Path("build/smollm2.offramp"))
    arguments = parser.parse_args()

    vocabulary = arguments.file.with_suffix(".tokenizer.json")
    for path in (arguments.file, vocabulary):
        if not path.is_file():
            parser.error(f"there is no {path}: run examples/lower_chat.py first")
    tokenizer = Tokenizer.from_file(str(vocabulary))
    prompt = encode(tokenizer, arguments.prompt)
    if len(prompt) > CONTEXT:
        parser.error(f"the prompt has {len(prompt)} tokens, and the context holds {CONTEXT}")
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    text, times = DecodeStream(skip_special_tokens=True), []
    for token in itertools.islice(generate(offramp.load(arguments.file), prompt), arguments.tokens):
        times.append(time.perf_counter())
        if token == END:
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
