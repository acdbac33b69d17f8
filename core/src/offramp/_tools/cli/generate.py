"""`offramp generate`."""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from offramp._errors import OfframpError
from offramp._tools.cli import options
from offramp._tools.cli.progress import working
from offramp.transformers._chat import Chat


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("prompt", required=False)
@click.option(
    "-n",
    "--max-new-tokens",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="The longest answer.",
)
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option("--temperature", type=click.FloatRange(min=0), help="0 is greedy decoding.")
@click.option("--top-k", type=click.IntRange(min=0), help="Sample from this many tokens; 0 is all.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    help="Sample from the likeliest tokens that add up to this probability.",
)
@click.option(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    help="Above 1, tokens that have occurred are less likely.",
)
@click.option("--seed", type=click.IntRange(min=0), help="Makes sampling repeatable.")
@options.threads_option
@options.simulate_option
@options.run_option
def generate(
    folder: Path,
    prompt: str | None,
    max_new_tokens: int,
    system: str | None,
    raw: bool,
    seed: int | None,
    threads: int | None,
    simulate: bool,
    **settings: float | None,
) -> None:
    """Stream text from a lowered Hugging Face model.

    FOLDER is what `offramp lower hf:NAME` wrote. Without PROMPT, each line of the standard input is
    a turn of a conversation. Sampling defaults to the model's generation config.

    \b
      offramp generate smol "Why is the sky blue?"
      offramp generate smol --temperature 0.7 --top-p 0.9
    """
    with working(f"Loading {folder}"):
        chat = Chat(folder, threads=threads, simulate=simulate)
    template = not raw and bool(chat.tokenizer.chat_template)
    if system is not None and not template:
        raise OfframpError("--system needs a model with a chat template, and no --raw")
    sampling, random = chat.sampling(**settings), np.random.default_rng(seed)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in _turns() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        tokens = chat.generate(chat.prompt(messages, template), sampling, random)
        answer = _stream(itertools.islice(tokens, max_new_tokens), chat.tokenizer)
        messages.append({"role": "assistant", "content": answer})


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _stream(tokens: Iterator[int], tokenizer: Any) -> str:
    """Print the text as it comes, and return it."""
    seen, times, shown = [], [], ""
    try:
        for token in tokens:
            seen.append(token)
            times.append(time.perf_counter())
            # A character can take several tokens.
            text = tokenizer.decode(seen, skip_special_tokens=True).rstrip("\ufffd")
            click.echo(text[len(shown) :], nl=False)
            shown = max(shown, text, key=len)
    finally:
        text = tokenizer.decode(seen, skip_special_tokens=True)
        click.echo(text[len(shown) :])
    if len(times) > 1:
        click.echo(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", err=True)
    return str(text)
