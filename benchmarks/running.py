"""Sections that run saved files: latency and error, and the cost of a call."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, US, Bind
from benchmarks.measure import one_round, worker
from benchmarks.report import Run, Table, at_least, at_most
from offramp._compiler.compare import relative_error

ROUND_SECONDS = 0.15

# In a worker: the call that it times.
_loaded: list[Any] = []


def read_example(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    with np.load(path) as arrays:
        return [arrays[name] for name in arrays if name != "out"], arrays["out"]


def hold(call: Callable[[], Any]) -> None:
    """In a worker: make this the call that is timed."""
    _loaded[:] = [call]


def load(opener: Callable[[Path, int], Bind], path: Path, threads: int, example: Path) -> float:
    """In a worker: hold a call of the file on the example, and return its error."""
    _loaded.clear()
    inputs, expected = read_example(example)
    call = opener(path, threads)(inputs)
    hold(call)
    return relative_error(np.asarray(call()), expected)


def _time(seconds: float = ROUND_SECONDS) -> float:
    return one_round(_loaded[0], seconds)


class Contender:
    """An engine in its own process, which is stopped between jobs: idle thread pools spin."""

    def __init__(self, stack: ExitStack) -> None:
        self._process = stack.enter_context(worker())
        self._pid = self._process.submit(os.getpid).result()
        stack.callback(os.kill, self._pid, signal.SIGCONT)

    def do(self, job: Any, *args: Any) -> Any:
        os.kill(self._pid, signal.SIGCONT)
        result = self._process.submit(job, *args).result()
        os.kill(self._pid, signal.SIGSTOP)
        return result


@contextmanager
def contenders(names: Iterable[str]) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        yield {name: Contender(stack) for name in names}


def best_rounds(field: dict[str, Contender], rounds: int) -> dict[str, float]:
    """The seconds of each contender's call, in the best of its turns."""
    turns = [{name: one.do(_time) for name, one in field.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in field}


def paired_rounds(field: dict[str, Contender], rounds: int) -> dict[str, float]:
    """The seconds of each contender's call, from its median ratio to the mean of a short round.

    On a machine whose speed drifts, this resolves a few percent, where the best round is luck.
    """
    turns = np.array([[one.do(_time, 0.04) for one in field.values()] for _ in range(rounds)])
    means = np.exp(np.log(turns).mean(1, keepdims=True))
    times = np.median(turns / means, 0) * np.median(means)
    return dict(zip(field, times.tolist(), strict=True))


def on_threads(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def race(
    run: Run, field: dict[str, Contender], model: str, threads: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Each engine's seconds for a call in its best round, and its error."""
    print(f"timing {model} on {on_threads(threads)}", file=sys.stderr)
    example = run.cache.example(model)
    errors = {
        engine: contender.do(
            load, ENGINES[engine].open, run.cache.file(model, engine), threads, example
        )
        for engine, contender in field.items()
    }
    return best_rounds(field, run.rounds), errors


def titled(values: dict[str, float], scale: float = 1) -> dict[str, float]:
    return {ENGINES[engine].title: value * scale for engine, value in values.items()}


def latency(run: Run) -> Iterator[Table]:
    errors = {model: dict.fromkeys(run.engines, 0.0) for model in run.models}
    times: dict[int, dict[str, dict[str, float]]] = {threads: {} for threads in run.threads}
    with contenders(run.engines) as field:
        for model in run.models:
            for threads in run.threads:
                times[threads][model], found = race(run, field, model, threads)
                errors[model] = {name: max(errors[model][name], found[name]) for name in found}
    for threads in run.threads:
        yield _latency_table(run, threads, times[threads])
    targets = []
    if US in run.engines:
        targets.append(at_most("Offramp's error", max(row[US] for row in errors.values()), 1e-4))
    yield Table(
        "Error",
        "The largest difference from eager over eager's largest output, after save and load.",
        [{"model": model} | titled(row) for model, row in errors.items()],
        targets,
    )


def _latency_table(run: Run, threads: int, times: dict[str, dict[str, float]]) -> Table:
    peers = [engine for engine in run.engines if engine != US and US in run.engines]
    gains = {peer: {model: row[peer] / row[US] for model, row in times.items()} for peer in peers}
    column = {peer: f"over {ENGINES[peer].title}" for peer in peers}
    if len(peers) > 1:
        gains["fastest"] = {model: min(gains[peer][model] for peer in peers) for model in times}
        column["fastest"] = "over the fastest"
        peers.append("fastest")
    means = {peer: geometric_mean(gain.values()) for peer, gain in gains.items()}
    rows = [
        {"model": model} | titled(row, 1e3) | {column[peer]: gains[peer][model] for peer in peers}
        for model, row in times.items()
    ]
    targets = []
    if peers:
        rows.append({"model": "geometric mean"} | {column[peer]: means[peer] for peer in peers})
    if "executorch" in peers:
        targets = [
            at_least("mean speed-up over ExecuTorch", means["executorch"], 1.5),
            at_most("worst time over ExecuTorch's", 1 / min(gains["executorch"].values()), 1.05),
        ]
    if "fastest" in peers:
        targets += [
            at_least("mean speed-up over each model's fastest peer", means["fastest"], 1),
            at_most("worst time over the fastest peer's", 1 / min(gains["fastest"].values()), 1.1),
        ]
    return Table(
        f"Latency on {on_threads(threads)}",
        f"Milliseconds in fp32, then Offramp's speed-ups. The median call of the best of "
        f"{run.rounds} interleaved rounds, with each engine in its own process.",
        rows,
        targets,
    )


def call(run: Run) -> Iterator[Table]:
    with contenders(run.engines) as field:
        times, _ = race(run, field, "one_node", 1)
    targets = []
    if {US, "onnxruntime"} <= times.keys():
        targets.append(at_most("time over ONNX Runtime's", times[US] / times["onnxruntime"], 3))
    method = "Microseconds for a ReLU of 16 numbers on one thread."
    yield Table("A call of a one-node model", method, [titled(times, 1e6)], targets)
