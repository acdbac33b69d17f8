"""Sections that time lowering: against ExecuTorch, as graphs grow, and on the other backends."""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines import US
from benchmarks.measure import in_new_process, worker
from benchmarks.report import Run, Table, at_least, at_most


def lowering(run: Run) -> Iterator[Table]:
    compare = "executorch" in run.engines
    costs, partitions = [], []
    for model in run.models:
        ours = run.cache.lowering(model, US)
        costs.append(
            {"model": model, "CPU s": ours["cpu_s"], "wall s": ours["wall_s"]}
            | {"peak MB": ours["peak_mb"], "file MB": ours["file_mb"]}
        )
        partitions.append({"model": model} | ours["partitions"])
        if compare:
            theirs = run.cache.lowering(model, "executorch")
            costs[-1] |= {
                "ExecuTorch CPU s": theirs["cpu_s"],
                "ExecuTorch peak MB": theirs["peak_mb"],
                "speed-up": theirs["cpu_s"] / ours["cpu_s"],
                "growth MB": ours["peak_mb"] - ours["start_mb"],
                "ExecuTorch growth MB": theirs["peak_mb"] - theirs["start_mb"],
            }
            partitions[-1]["ExecuTorch's XNNPACK"] = theirs["partitions"]["xnnpack"]
    targets = []
    if compare:
        memory = max(row["growth MB"] / row["ExecuTorch growth MB"] for row in costs)
        targets = [
            at_least("smallest speed-up", min(row["speed-up"] for row in costs), 20),
            at_most("largest growth over ExecuTorch's", memory, 1),
        ]
    yield Table(
        "Exported program to saved file",
        "One lowering in a new process, after a tiny one that completes the imports. Peak is the "
        "whole process; growth is the peak less what it held before. The speed-up is in CPU time.",
        costs,
        targets,
    )
    yield Table(
        "Partitions",
        "How many each backend runs.",
        partitions,
        [
            at_most("XNNPACK partitions", max(row["xnnpack"] for row in partitions), 1),
            at_most("torch partitions", max(row["torch"] for row in partitions), 0),
        ],
    )


def _partition(programs: dict[int, Path]) -> list[dict[str, float]]:
    import torch

    import offramp

    rows = []
    for nodes, path in programs.items():
        exported, best = torch.export.load(path), math.inf
        for _ in range(2):
            start = time.process_time()
            partitions = len(offramp.partition(exported, backends=["xnnpack"]).partitions)
            best = min(best, time.process_time() - start)
        rows.append(
            {"nodes": nodes, "partitions": partitions}
            | {"CPU s": best, "microseconds a node": best / nodes * 1e6}
        )
    return rows


def growth(run: Run) -> Iterator[Table]:
    programs = {nodes: run.cache.exported(f"chain_{nodes}") for nodes in (2_000, 20_000)}
    small, large = rows = in_new_process(_partition, programs)
    ratio = large["microseconds a node"] / small["microseconds a node"]
    yield Table(
        "Growth",
        "`offramp.partition` on a residual chain in which one node in a hundred is refused; the "
        "better of two. The ratio below is 1 for linear growth and 10 for quadratic.",
        rows,
        [at_most("time a node at 20,000 over that at 2,000", ratio, 1.5)],
    )


# The models that each backend is meant to take whole. MPS takes all.
VENDOR_MODELS = {
    "qnn": {"mobilenet_v2", "resnet50", "minilm", "dinov2_small"},
    "mps": None,
    "enn": {"mobilenet_v2", "resnet50", "convnext_tiny", "minilm"},
}


def _lower_on_each(program: Path, backends: list[str]) -> dict[str, float]:
    import torch

    import offramp
    from offramp._plugin.discovery import plugin

    exported = torch.export.load(program)
    best = dict.fromkeys(backends, math.inf)
    with tempfile.TemporaryDirectory() as folder:
        for backend in backends * 2:
            plugin(backend).hook.offramp_compile = lambda **_: "not compiled, for a benchmark"
            start = time.perf_counter()
            offramp.lower(exported, backends=[backend], verify=False).save(Path(folder, "model"))
            best[backend] = min(best[backend], time.perf_counter() - start)
    return best


def backends(run: Run) -> Iterator[Table]:
    rows = []
    with worker() as process:
        for model in run.models:
            print(f"lowering {model} on each backend", file=sys.stderr)
            names = [name for name, only in VENDOR_MODELS.items() if not only or model in only]
            job = process.submit(_lower_on_each, run.cache.exported(model), ["xnnpack", *names])
            seconds = job.result()
            ratios = {name: seconds[name] / seconds["xnnpack"] for name in names}
            rows.append({"model": model, "xnnpack, s": seconds["xnnpack"]} | ratios)
    yield Table(
        "Lowering on the other backends",
        "Exported program to saved file, over XNNPACK's time, without the vendor's compiler and "
        "without verification. Wall time; the better of two interleaved lowerings.",
        rows,
        [
            at_most(f"{name} over XNNPACK", max(ratios), 2)
            for name in VENDOR_MODELS
            if (ratios := [row[name] for row in rows if name in row])
        ],
    )
