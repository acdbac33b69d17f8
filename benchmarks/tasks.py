"""Transcription and translation from input to last token, beside eager and CTranslate2."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import in_new_process
from benchmarks.report import Run, Table, at_least
from benchmarks.running import contenders, on_threads

TASKS = "openai/whisper-tiny", "google-t5/t5-small"
TEXT = (
    "translate English to German: The keeper of the lighthouse climbs the stairs every evening, "
    "lights the lamp, and writes the names of all the ships that pass in a book, which he sends "
    "to the harbour master at the end of the year."
)
TOKENS = 32

_task: list[Callable[[], Any]] = []


def _convert(name: str, folder: Path, peer: bool) -> None:
    import offramp.transformers

    offramp.transformers.lower(name, backends=["xnnpack"]).save_pretrained(folder / "Offramp")
    if peer:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(folder / "CTranslate2"), force=True)


def _open(engine: str, name: str, folder: Path, threads: int) -> None:
    import numpy as np
    import torch
    import transformers as hf

    import offramp.transformers

    torch.set_num_threads(threads if engine == "eager" else 1)
    processor, speech = hf.AutoProcessor.from_pretrained(name), "whisper" in name
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "num_beams": 1}
    if speech:
        noise = np.random.default_rng(0).normal(0, 0.1, 16000 * 30)
        inputs = processor(noise, sampling_rate=16000, return_tensors="pt")
        options |= {"language": "en", "task": "transcribe"}
    else:
        inputs = processor(TEXT, return_tensors="pt")
    if engine == "CTranslate2":
        _task[:] = [_ctranslate2(folder / engine, processor, inputs, threads)]
        return
    if engine == "Offramp":
        model = offramp.transformers.load(folder / engine, threads=threads)
    else:
        kind = hf.AutoModelForSpeechSeq2Seq if speech else hf.AutoModelForSeq2SeqLM
        model = kind.from_pretrained(name, dtype=torch.float32)
    _task[:] = [lambda: model.generate(**inputs, **options)[0].tolist()]


def _ctranslate2(folder: Path, processor: Any, inputs: Any, threads: int) -> Callable[[], Any]:
    import ctranslate2

    settings = {"compute_type": "float32", "intra_threads": threads}
    if "input_ids" in inputs:
        translator = ctranslate2.Translator(str(folder), **settings)
        tokens = processor.convert_ids_to_tokens(inputs["input_ids"][0])
        lengths = {"min_decoding_length": TOKENS, "max_decoding_length": TOKENS}
        return lambda: translator.translate_batch([tokens], beam_size=1, **lengths)[0].hypotheses[0]
    whisper = ctranslate2.models.Whisper(str(folder), **settings)
    features = ctranslate2.StorageView.from_array(inputs["input_features"].numpy())
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    # It generates half of max_length at most, and has no minimum but suppressing the last token.
    options = {"max_length": 2 * TOKENS, "suppress_tokens": [-1, processor.tokenizer.eos_token_id]}
    return lambda: whisper.generate(features, [prompt], beam_size=1, **options)[0].sequences_ids[0]


def _time() -> tuple[float, Any]:
    start = time.perf_counter()
    tokens = _task[0]()
    return time.perf_counter() - start, tokens


def whole_tasks(run: Run) -> Iterator[Table]:
    peer = importlib.util.find_spec("ctranslate2") is not None
    engines = ["eager", "Offramp", *(["CTranslate2"] if peer else [])]
    for name in TASKS if "whisper_tiny_enc" in run.models else ():
        folder = run.cache.folder / name.replace("/", "-")
        in_new_process(_convert, name, folder, peer)
        with contenders(engines) as field:
            for threads in run.threads:
                for engine, one in field.items():
                    one.do(_open, engine, name, folder, threads)
                rounds = range(max(2, run.rounds // 3))
                turns = [{engine: one.do(_time) for engine, one in field.items()} for _ in rounds]
                yield _table(name, turns, threads)


def _table(name: str, turns: list[dict[str, Any]], threads: int) -> Table:
    best = {engine: min(turn[engine][0] for turn in turns) for engine in turns[0]}
    same = turns[0]["Offramp"][1] == turns[0]["eager"][1]
    return Table(
        f"{name} on {on_threads(threads)}",
        f"The encoder and {TOKENS} greedy tokens in float32, in the best of {len(turns)} "
        f"interleaved runs. Offramp's tokens {'equal' if same else 'differ from'} eager's.",
        [{"engine": e, "ms": 1e3 * t, "over eager": best["eager"] / t} for e, t in best.items()],
        [at_least("speed-up", best["eager"] / best["Offramp"], 2)],
    )
