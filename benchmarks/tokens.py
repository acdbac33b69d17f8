"""The section on token speed: the loop of `offramp generate` against llama.cpp's."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ROOT, llama
from benchmarks.generation import NAME
from benchmarks.measure import in_new_process
from benchmarks.report import Run, Table, at_least
from benchmarks.running import contenders, on_threads

SHORT, LONG, NEW, MAX_LENGTH, SCORED = 128, 896, 24, 2048, 512
PEER = "llama.cpp"
# By backend, and then by the bits of a weight.
SCHEMES = {
    "xnnpack": {32: None, 8: "int8-dynamic", 4: "int4"},
    "openvino": {8: "int8-dynamic", 4: "int4"},
}
MEASURES = f"prompt of {SHORT}", f"after {SHORT}", f"after {LONG}"
# The bits, the measure, and our lowest speed over llama.cpp's.
TARGETS = [(8, 1, 1.2), (8, 2, 1.2), (4, 1, 1.0), (4, 2, 1.0), (4, 0, 1.0)]

# In a worker: a short sequence and a long one.
_sequences: list[Any] = []


class Sequence:
    """A lowered model, with the methods of `llama.Sequence`."""

    def __init__(self, folder: Path, threads: int, length: int) -> None:
        from offramp.transformers._decoder import Decoder, Limits
        from offramp.transformers._folder import KEY, load_program

        program = load_program(folder, threads=threads)
        self._decoder = Decoder(program, Limits(**program.metadata[KEY]["limits"]))
        self._row = self._decoder.start()

    def crop(self, length: int) -> None:
        self._row = self._row.cropped(length)

    def extend(self, tokens: list[int]) -> Any:
        (self._row,), logits = self._decoder.extend([self._row], np.array([tokens]))
        return logits[0, -1]


def _text() -> list[int]:
    from transformers import AutoTokenizer

    text = (ROOT / "benchmarks/text.txt").read_text()
    return (AutoTokenizer.from_pretrained(NAME).encode(text) * 2)[:LONG]


def _lower(backend: str, scheme: str | None, folder: Path) -> None:
    import offramp.transformers

    options = {"backends": [backend], "quantize": scheme, "max_length": MAX_LENGTH}
    offramp.transformers.lower(NAME, **options).save_pretrained(folder)


def _open(path: Path, threads: int, text: list[int]) -> None:
    kind = llama.Sequence if path.is_file() else Sequence
    _sequences[:] = [kind(path, threads, MAX_LENGTH) for _ in range(2)]
    _sequences[1].extend(text)


def _perplexity(text: list[int]) -> float:
    sequence, losses = _sequences[0], []
    sequence.crop(0)
    for token, following in itertools.pairwise(text[: SCORED + 1]):
        logits = sequence.extend([token]).astype(np.float64)
        losses.append(np.logaddexp.reduce(logits) - logits[following])
    return float(np.exp(np.mean(losses)))


def _rates(text: list[int]) -> list[float]:
    """Tokens a second, for each of `MEASURES`."""
    short, long = _sequences
    short.crop(0)
    long.crop(LONG)
    start = time.perf_counter()
    token = int(short.extend(text[:SHORT]).argmax())
    rates = [SHORT / (time.perf_counter() - start)]
    for sequence in (short, long):
        times = [time.perf_counter()]
        for _ in range(NEW):
            token = int(sequence.extend([token]).argmax())
            times.append(time.perf_counter())
        rates.append(1 / statistics.median(np.diff(times)))
    return rates


def _files(run: Run) -> dict[tuple[str, int], Path]:
    """By engine and bits. Ours are written anew."""
    folder, files = run.cache.folder / "tokens", {}
    folder.mkdir(exist_ok=True)
    for backend in SCHEMES.keys() & run.backends:
        for bits, scheme in SCHEMES[backend].items():
            files[backend, bits] = folder / f"{backend}-{bits}"
            print(f"writing {files[backend, bits]}", file=sys.stderr)
            in_new_process(_lower, backend, scheme, files[backend, bits])
    if llama.is_installed():
        files |= {(PEER, bits): folder / f"{kind}.gguf" for bits, kind in llama.FORMATS.items()}
        if not files[PEER, 4].exists():
            in_new_process(llama.write, NAME, folder)
    return dict(sorted(files.items(), key=lambda item: (-item[0][1], item[0][0])))


def tokens(run: Run) -> Iterator[Table]:
    if "smollm2" not in run.models:
        return
    files, text, rounds = _files(run), in_new_process(_text), (run.rounds + 1) // 2
    perplexities: dict[Any, float] = {}
    for threads in run.threads:
        with contenders(files) as field:
            for key, one in field.items():
                one.do(_open, files[key], threads, text)
                one.do(_rates, text)
                perplexities[key] = perplexities.get(key) or one.do(_perplexity, text)
            turns = [
                {key: one.do(_rates, text) for key, one in field.items()} for _ in range(rounds)
            ]
        rates = {key: np.max([turn[key] for turn in turns], 0).tolist() for key in files}
        yield _table(rates, perplexities, threads, rounds)


def _table(
    rates: dict[Any, list[float]], perplexities: dict[Any, float], threads: int, rounds: int
) -> Table:
    rows = [
        {"bits": bits, "engine": engine if engine == PEER else f"Offramp, {engine}"}
        | dict(zip(MEASURES, found, strict=True))
        | {"perplexity": perplexities[engine, bits]}
        for (engine, bits), found in rates.items()
    ]
    targets = [
        at_least(
            f"{bits} bits, {MEASURES[at]}, over {PEER}",
            max(found[at] for key, found in rates.items() if key[1] == bits and key[0] != PEER)
            / rates[PEER, bits][at],
            goal,
        )
        for bits, at, goal in TARGETS
        if (PEER, bits) in rates
    ]
    return Table(
        f"Tokens a second on {on_threads(threads)}",
        f"SmolLM2-135M-Instruct reads a prompt, and adds {NEW} greedy tokens after {SHORT} and "
        f"after {LONG}. The median token in the best of {rounds} interleaved rounds. Nothing is "
        f"calibrated. The perplexity is that of {SCORED} tokens of text.txt.",
        rows,
        targets,
    )
