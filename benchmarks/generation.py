"""The section on generation: the chat example against transformers' `generate`."""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.accuracy import records
from benchmarks.measure import in_new_process
from benchmarks.report import Run, Table, at_least
from benchmarks.running import contenders, on_threads
from benchmarks.variants import VARIANTS

PROMPT = "Write a long story about a lighthouse keeper."
TOKENS = 64
SCHEMES = {"fp32": None, "int8": "int8-dynamic", "int4": "int4"}

# In a worker: gives the tokens of one answer, each with the time at which it was ready.
_answer: list[Any] = []


def _lower(folder: Path) -> list[int]:
    """Write a file for each scheme, and return the prompt's tokens."""
    from transformers import AutoTokenizer

    import offramp
    from examples import chat, lower_chat

    # Each lowering would otherwise rewrite the cache's updates again, which is most of its time.
    exported = lower_chat.export(lower_chat.pretrained()).run_decompositions({})
    for name, scheme in SCHEMES.items():
        offramp.lower(exported, backends=["xnnpack"], quantize=scheme).save(
            folder / f"{name}.offramp"
        )
    return chat.encode(AutoTokenizer.from_pretrained(lower_chat.NAME).backend_tokenizer, PROMPT)


def _open_ours(path: Path, prompt: list[int], threads: int) -> None:
    import offramp
    from examples import chat

    _answer.clear()
    program = offramp.load(path, threads=threads)

    def answer() -> list[tuple[int, float]]:
        tokens = itertools.islice(chat.generate(program, prompt), TOKENS)
        return [(token, time.perf_counter()) for token in tokens]

    _answer.append(answer)


def _open_eager(prompt: list[int], threads: int) -> None:
    import torch

    from examples import lower_chat

    torch.set_num_threads(threads)
    model = lower_chat.pretrained()

    class Stream(list):
        def put(self, tokens: torch.Tensor) -> None:
            self.append((int(tokens.flatten()[-1]), time.perf_counter()))

        def end(self) -> None:
            del self[0]  # the prompt

    def answer() -> list[tuple[int, float]]:
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        tokens, stream = torch.tensor([prompt]), Stream()
        # Without a mask, it would take the prompt's end-of-message tokens for padding.
        model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=stream, **options)
        return stream

    _answer[:] = [answer]


def _time() -> dict[str, Any]:
    start = time.perf_counter()
    tokens, times = zip(*_answer[0](), strict=True)
    return {
        "tokens": tokens,
        "first": times[0] - start,
        "rate": (TOKENS - 1) / (times[-1] - times[0]),
    }


def generation(run: Run) -> Iterator[Table]:
    if "smollm2" not in run.models:
        return
    folder, rounds = run.cache.folder / "chat", max(2, run.rounds // 3)
    folder.mkdir(exist_ok=True)
    print(f"writing {folder}", file=sys.stderr)
    prompt = in_new_process(_lower, folder)
    accuracy = records(Run(run.cache, ["smollm2"], ["offramp"], run.threads, run.rounds))["smollm2"]
    with contenders(["eager", *SCHEMES]) as field:
        for threads in run.threads:
            field["eager"].do(_open_eager, prompt, threads)
            for name in SCHEMES:
                field[name].do(_open_ours, folder / f"{name}.offramp", prompt, threads)
            turns = [{name: one.do(_time) for name, one in field.items()} for _ in range(rounds)]
            yield _table(turns, accuracy, len(prompt), threads)


def _table(
    turns: list[dict[str, Any]], accuracy: dict[str, Any], prompt: int, threads: int
) -> Table:
    rates = {name: max(turn[name]["rate"] for turn in turns) for name in turns[0]}
    rows = []
    for name, rate in rates.items():
        pairs = zip(turns[0][name]["tokens"], turns[0]["eager"]["tokens"], strict=True)
        rows.append(
            {
                "engine": "eager `generate`"
                if name == "eager"
                else f"Offramp {VARIANTS[name].title}",
                "tokens a second": rate,
                "over eager": rate / rates["eager"],
                "first token, ms": 1e3 * min(turn[name]["first"] for turn in turns),
                "tokens until one differs": next(
                    (n for n, (a, b) in enumerate(pairs) if a != b), "none does"
                ),
                "on unseen text": accuracy[name]["quality"] if name in accuracy else "",
            }
        )
    return Table(
        f"Generation on {on_threads(threads)}",
        f"SmolLM2-135M-Instruct adds {TOKENS} greedy tokens to a prompt of {prompt}. The rate is "
        f"that after the first token, in the best of {len(turns)} interleaved answers. Perplexity "
        "is that of the same scheme without a cache, with eager's in brackets.",
        rows,
        [
            at_least(f"speed-up in {name}", rates[name] / rates["eager"], goal)
            for name, goal in {"fp32": 2.5, "int8": 8}.items()
        ],
    )
