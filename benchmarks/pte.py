"""Our `.pte` files against ExecuTorch's own, both in its runtime."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks.engines import open_executorch
from benchmarks.measure import worker
from benchmarks.report import Run, Table, at_least, at_most
from benchmarks.running import best_rounds, contenders, load, on_threads


def _write(program: Path | None, path: Path) -> tuple[float, int]:
    """In a worker: the seconds that writing took, and the number of delegate calls."""
    import torch

    import offramp
    from benchmarks import models

    exported = torch.export.load(program) if program else models.warm_up()
    start = time.perf_counter()
    plan = offramp.to_pte(exported, path=path, backends=["xnnpack"])
    seconds = time.perf_counter() - start
    return seconds, sum(partition.backend == "xnnpack" for partition in plan.partitions)


def pte(run: Run) -> Iterator[Table]:
    writing: list[dict] = []
    timing: dict[int, list[dict]] = {threads: [] for threads in run.threads}
    with (
        tempfile.TemporaryDirectory() as folder,
        worker() as writer,
        contenders(["ours", "theirs"]) as field,
    ):
        ours = Path(folder, "model.pte")
        writer.submit(_write, None, ours).result()
        for model in run.models:
            print(f"writing and timing {model}.pte", file=sys.stderr)
            theirs = run.cache.lowering(model, "executorch")
            files = {"ours": ours, "theirs": run.cache.file(model, "executorch")}
            seconds, delegates = writer.submit(_write, run.cache.exported(model), ours).result()
            example, error = run.cache.example(model), 0.0
            for threads in run.threads:
                errors = {
                    name: one.do(load, open_executorch, files[name], threads, example)
                    for name, one in field.items()
                }
                error, best = max(error, errors["ours"]), best_rounds(field, run.rounds)
                timing[threads].append(
                    {"model": model, "ours, ms": best["ours"] * 1e3}
                    | {"ExecuTorch's, ms": best["theirs"] * 1e3}
                    | {"speed-up": best["theirs"] / best["ours"]}
                )
            writing.append(
                {"model": model, "ours, s": seconds, "ExecuTorch's, s": theirs["cpu_s"]}
                | {"speed-up": theirs["cpu_s"] / seconds, "delegate calls": delegates}
                | {"ExecuTorch's calls": theirs["partitions"]["xnnpack"], "error": error}
            )
    yield Table(
        "Writing a .pte",
        "From the exported program, after a tiny one that completes the imports. Ours is wall "
        "time, with the trial run and its comparison with PyTorch. ExecuTorch's is CPU time. "
        "The error is over eager's largest output.",
        writing,
        [
            at_least("smallest speed-up", min(row["speed-up"] for row in writing), 5),
            at_most("delegate calls", max(row["delegate calls"] for row in writing), 1),
            at_most("error", max(row["error"] for row in writing), 1e-4),
        ],
    )
    for threads, rows in timing.items():
        gains = [row["speed-up"] for row in rows]
        yield Table(
            f"A .pte in ExecuTorch's runtime, on {on_threads(threads)}",
            f"Each file has a process of its own. The best of {run.rounds} interleaved rounds.",
            rows,
            [
                at_least("geometric mean of the speed-ups", geometric_mean(gains), 1.4),
                at_most("our time over ExecuTorch's, at worst", 1 / min(gains), 1.05),
            ],
        )
