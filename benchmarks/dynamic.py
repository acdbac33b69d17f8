"""The section on dynamic shapes: speed at a size seen before, and memory over many sizes."""

import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import offramp
from benchmarks.engines import US
from benchmarks.measure import in_new_process, megabytes
from benchmarks.report import Run, Table, at_most
from benchmarks.running import read_example

# Cuts each model's example down to another size.
SMALLER = {"minilm": np.s_[:, :16], "resnet50": np.s_[:, :, :96, :96]}


def _against_static(model: str, files: list[Path], example: Path, calls: int) -> list[float]:
    static, dynamic = (offramp.load(path, threads=1) for path in files)
    inputs, _ = read_example(example)
    smaller = [array[SMALLER[model]].copy() for array in inputs]
    times: dict[offramp.Program, list[float]] = {static: [], dynamic: []}
    for _ in range(calls):
        for program, record in times.items():
            dynamic(*smaller)
            start = time.perf_counter()
            program(*inputs)
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times.values()]


def _memory(path: Path) -> dict[int, float]:
    sizes = [(batch, length) for batch in range(1, 65) for length in range(2, 257)]
    sizes = sorted(sizes, key=np.prod)[:1000]
    random.Random(0).shuffle(sizes)
    program, resident = offramp.load(path, threads=1), {}
    for count, size in enumerate(sizes, 1):
        program(np.full(size, 2000), np.ones(size, np.int64))
        if count in (1, 100, 250, 500, 1000):
            resident[count] = megabytes("VmRSS")
    return resident


def dynamic(run: Run) -> Iterator[Table]:
    cache, rows = run.cache, []
    for model in (model for model in SMALLER if model in run.models):
        files = [cache.file(name, US) for name in (model, f"{model}_dynamic")]
        job = _against_static, model, files, cache.example(model), 5 * run.rounds
        static, changing = in_new_process(*job)
        rows.append(
            {"model": model}
            | cache.lowering(f"{model}_dynamic", US)["partitions"]
            | {"static, ms": static * 1e3, "dynamic, ms": changing * 1e3}
            | {"ratio": changing / static}
        )
    if rows:
        yield Table(
            "A dynamic size seen before",
            "The dynamic program's partitions, and the median call on one thread. Each timed call "
            "follows a call at another size.",
            rows,
            [at_most("time over the static program's", max(row["ratio"] for row in rows), 1.05)],
        )
    if "minilm" in run.models:
        resident = in_new_process(_memory, cache.file("minilm_dynamic", US))
        yield Table(
            "Memory over 1,000 sizes",
            "MiniLM, called once for each of 1,000 pairs of batch and length, in random order.",
            [{"sizes": count, "resident MB": size} for count, size in resident.items()],
            [
                at_most(
                    "memory after 1,000 over that after 250", resident[1000] / resident[250], 1.1
                )
            ],
        )
