"""The section on generation: `generate` on a lowered model against the original."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import cost, in_new_process
from benchmarks.report import Run, Table, at_least
from benchmarks.running import contenders, on_threads
from benchmarks.tasks import whole_tasks

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a long story about a lighthouse keeper."
TOKENS = 64
# The dtype that the model is loaded in, and its scheme.
SCHEMES = {
    "fp32": ("float32", None),
    "bf16": ("bfloat16", None),
    "int8": ("float32", "int8-dynamic"),
    "int4": ("float32", "int4"),
}

# In a worker: gives the tokens of one answer, each with the time at which it was ready.
_answer: list[Any] = []


def _lower(folder: Path) -> tuple[list[int], dict[str, dict[str, float]]]:
    """Write a folder for each scheme. Gives the prompt's tokens, and what each folder cost."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import offramp.transformers

    costs = {}
    for name, (dtype, scheme) in SCHEMES.items():
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
        with cost() as spent:
            lowered = offramp.transformers.lower(model, backends=["xnnpack"], quantize=scheme)
            lowered.save_pretrained(folder / name)
        size = (folder / name / "model.offramp").stat().st_size
        costs[name] = {"lowering, CPU s": spent["cpu_s"], "file, MB": size / 1e6}
    messages = [{"role": "user", "content": PROMPT}]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], costs


def _open(folder: Path | None, prompt: list[int], threads: int) -> None:
    """Open a lowered model, or else the original."""
    import torch
    from transformers import AutoModelForCausalLM

    import offramp.transformers

    _answer.clear()
    torch.set_num_threads(1 if folder else threads)
    if folder:
        model = offramp.transformers.load(folder, threads=threads)
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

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
    yield from whole_tasks(run)
    if "smollm2" not in run.models:
        return
    folder, rounds = run.cache.folder / "chat", max(2, run.rounds // 3)
    folder.mkdir(exist_ok=True)
    print(f"writing {folder}", file=sys.stderr)
    prompt, costs = in_new_process(_lower, folder)
    with contenders(["eager", *SCHEMES]) as field:
        for threads in run.threads:
            field["eager"].do(_open, None, prompt, threads)
            for name in SCHEMES:
                field[name].do(_open, folder / name, prompt, threads)
            turns = [{name: one.do(_time) for name, one in field.items()} for _ in range(rounds)]
            yield _table(turns, costs, len(prompt), threads)


def _table(turns: list[dict[str, Any]], costs: dict[str, Any], prompt: int, threads: int) -> Table:
    rates = {name: max(turn[name]["rate"] for turn in turns) for name in turns[0]}
    rows = []
    for name, rate in rates.items():
        pairs = zip(turns[0][name]["tokens"], turns[0]["eager"]["tokens"], strict=True)
        rows.append(
            {
                "engine": "eager `generate`" if name == "eager" else f"Offramp {name}",
                "tokens a second": rate,
                "over eager": rate / rates["eager"],
                "first token, ms": 1e3 * min(turn[name]["first"] for turn in turns),
                "tokens until one differs": next(
                    (n for n, (a, b) in enumerate(pairs) if a != b), "none does"
                ),
                **costs.get(name, dict.fromkeys(costs["fp32"], "")),
            }
        )
    return Table(
        f"Generation on {on_threads(threads)}",
        f"SmolLM2-135M-Instruct adds {TOKENS} greedy tokens to a prompt of {prompt}. The rate is "
        f"that after the first token, in the best of {len(turns)} interleaved answers. Lowering "
        "runs from the loaded model to the saved folder.",
        rows,
        [
            at_least(f"speed-up in {name}", rates[name] / rates["eager"], goal)
            for name, goal in {"fp32": 2.5, "int8": 8}.items()
        ],
    )
