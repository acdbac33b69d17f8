"""The section on serving: two threads that call one program, and the memory of a copy."""

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import offramp
from benchmarks.engines import ENGINES, US
from benchmarks.measure import in_new_process, megabytes
from benchmarks.report import Run, Table, at_least, at_most
from benchmarks.running import read_example

MODEL = "minilm"
PEER = "onnxruntime"
ROUND_SECONDS = 1.0
COPIES = 4


def _calls_a_second(call: Callable[[], Any], pool: ThreadPoolExecutor, callers: int) -> float:
    def serve(start: float) -> float:
        calls = 0
        while not calls or time.perf_counter() < start + ROUND_SECONDS:
            call()
            calls += 1
        return calls / (time.perf_counter() - start)

    return sum(pool.map(serve, [time.perf_counter()] * callers))


def _serve(engine: str, path: Path, example: Path, rounds: int) -> dict[str, float]:
    inputs, _ = read_example(example)
    program = offramp.load(path, threads=1) if engine == US else None
    call = (lambda: program(*inputs)) if program else ENGINES[engine].open(path, 1)(inputs)
    with ThreadPoolExecutor(2) as pool:
        _calls_a_second(call, pool, 1)
        alone = megabytes("VmRSS")
        turns = [
            [_calls_a_second(call, pool, callers) for callers in (1, 2)] for _ in range(rounds)
        ]
        both = megabytes("VmRSS")
    one, two = (max(rates) for rates in zip(*turns, strict=True))
    row = {"calls/s, 1 thread": one, "calls/s, 2 threads": two, "speedup": two / one}
    row |= {"MB, 1 thread": alone, "MB, 2 threads": both}
    if program:
        copies = [copy.copy(program) for _ in range(COPIES)]
        for each in copies:
            each(*inputs)
        row["MB for each copy"] = (megabytes("VmRSS") - both) / COPIES
    return row


def serving(run: Run) -> Iterator[Table]:
    example, rows, targets = run.cache.example(MODEL), [], []
    for backend, path in run.cache.lowered(MODEL, run.backends).items():
        row = in_new_process(_serve, US, path, example, run.rounds)
        rows.append({"engine": f"Offramp {backend}"} | row)
        memory = row["MB, 2 threads"] / row["MB, 1 thread"]
        targets += [
            at_least(f"{backend}: throughput of two threads over one", row["speedup"], 1.8),
            at_most(f"{backend}: memory with two threads over one", memory, 1.1),
        ]
    if PEER in run.engines:
        row = in_new_process(_serve, PEER, run.cache.file(MODEL, PEER), example, run.rounds)
        rows.append({"engine": ENGINES[PEER].title} | row)
    yield Table(
        "Serving",
        "One and two Python threads call one MiniLM program, with one engine thread for each call. "
        f"The best of {run.rounds} interleaved rounds of {ROUND_SECONDS:g} s. Memory is the whole "
        "process's resident memory; a copy is made with `copy.copy` and called once.",
        rows,
        targets,
    )
