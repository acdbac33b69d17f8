"""Sections that time a whole process: a cold start, and listing the backends."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.engines import ENGINES, US
from benchmarks.measure import one_round
from benchmarks.report import Run, Table, at_most

COLD_START = """
import sys
from pathlib import Path
import numpy
from benchmarks.engines import ENGINES
ENGINES[sys.argv[1]].open(Path(sys.argv[2]), 1)([numpy.load(sys.argv[3])["in0"]])()
peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print([int(peak), int("torch" in sys.modules)])
"""


def _start(engine: str, path: Path, example: Path) -> dict[str, Any]:
    command = [sys.executable, "-c", COLD_START, engine, path, example]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    seconds = time.perf_counter() - start
    peak, torch = json.loads(done.stdout.splitlines()[-1])
    return {"seconds": seconds, "peak MB": peak / 1024, "imports torch": bool(torch)}


def cold_start(run: Run) -> Iterator[Table]:
    model = "mobilenet_v2"
    files = {engine: run.cache.file(model, engine) for engine in run.engines if engine != "eager"}
    starts: dict[str, list[dict[str, Any]]] = {engine: [] for engine in files}
    for _ in range(run.rounds):
        for engine, path in files.items():
            if sum(start["seconds"] for start in starts[engine]) < 8:
                starts[engine].append(_start(engine, path, run.cache.example(model)))
    best = {engine: min(all_, key=lambda row: row["seconds"]) for engine, all_ in starts.items()}
    targets = []
    if {US, "onnxruntime"} <= best.keys():
        ours, theirs = best[US], best["onnxruntime"]
        targets = [
            at_most("time over ONNX Runtime's", ours["seconds"] / theirs["seconds"], 1.5),
            at_most("memory over ONNX Runtime's", ours["peak MB"] / theirs["peak MB"], 1.5),
            at_most("imports of torch", int(ours["imports torch"]), 0),
        ]
    yield Table(
        "Cold start",
        "A new process loads MobileNetV2, runs it once from NumPy on one thread, and exits. "
        f"The best of {run.rounds} interleaved starts, or of as many as begin within 8 seconds.",
        [{"engine": ENGINES[engine].title} | row for engine, row in best.items()],
        targets,
    )


def listing(run: Run) -> Iterator[Table]:
    commands = {
        "`import numpy`": [sys.executable, "-c", "import numpy"],
        "`offramp backends`": [Path(sys.executable).with_name("offramp"), "backends"],
    }

    def seconds(command: list[Any]) -> float:
        return one_round(lambda: subprocess.run(command, capture_output=True, check=True), 0.5)

    turns = [[seconds(command) for command in commands.values()] for _ in range(run.rounds)]
    numpy, ours = best = [min(times) for times in zip(*turns, strict=True)]
    yield Table(
        "Listing the backends",
        f"Seconds for a new process, in the best of {run.rounds} interleaved rounds.",
        [dict(zip(commands, best, strict=True))],
        [at_most("time over importing NumPy", ours / numpy, 2)],
    )
