"""The sections on `offramp.tune`, with and without a budget, against the peers."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import offramp
from benchmarks.accuracy import error_on, records
from benchmarks.engines import ENGINES, US, Bind, open_offramp
from benchmarks.measure import cost, in_new_process
from benchmarks.report import Run, Table, at_least, at_most
from benchmarks.running import contenders, load, on_threads, paired_rounds
from benchmarks.variants import BUDGET, RANDOM_WEIGHTS, VARIANTS

TUNED = "`tune`"
TIME_LIMIT = 240
# By title: how a file is opened, and the file.
Files = dict[str, tuple[Callable[[Path, int], Bind], Path]]


def _tune(program: Path, path: Path, threads: int, budget: float | None) -> dict[str, Any]:
    import torch

    from benchmarks.samples import calibration_and_unseen

    torch.set_num_threads(threads)
    exported, options = torch.export.load(program), {}
    if budget:
        calibration, unseen = calibration_and_unseen(program.parent.name)
        options = {"calibration": calibration, "max_error": budget, "time_limit": TIME_LIMIT}
    with cost() as spent:
        tuned = offramp.tune(exported, threads=threads, **options)
    tuned.save(path)
    (chosen,) = (each for each in tuned.plan.tuning.candidates if each.status == "chosen")
    found = {"choice": chosen.label, "tuning, s": spent["wall_s"]}
    if budget:
        found["error"] = error_on(unseen, exported, open_offramp(path, threads))
    return found


def _rounds(run: Run) -> int:
    return 3 * run.rounds


def _race(run: Run, model: str, files: Files, threads: int) -> dict[str, float]:
    """Milliseconds, by title."""
    print(f"timing {model} on {on_threads(threads)}", file=sys.stderr)
    with contenders(files) as field:
        for title, (opener, path) in files.items():
            field[title].do(load, opener, path, threads, run.cache.example(model))
        times = paired_rounds(field, _rounds(run))
    return {title: 1e3 * took for title, took in times.items()}


def _float_peers(run: Run, model: str) -> Files:
    engines = {name: ENGINES[name] for name in run.engines if name != US}
    return {each.title: (each.open, run.cache.file(model, name)) for name, each in engines.items()}


def exact(run: Run) -> Iterator[Table]:
    rows: dict[int, list[dict[str, Any]]] = {threads: [] for threads in run.threads}
    for model in run.models:
        program, peers = run.cache.exported(model), _float_peers(run, model)
        ours = {f"on {name}": path for name, path in run.cache.lowered(model, run.backends).items()}
        ours[TUNED] = program.with_name("exact.offramp")
        files = {title: (open_offramp, path) for title, path in ours.items()} | peers
        for threads in run.threads:
            found = in_new_process(_tune, program, ours[TUNED], threads, None)
            times = _race(run, model, files, threads)
            gain = min(times[title] for title in peers) / times[TUNED]
            rows[threads].append({"model": model} | times | found | {"over the fastest": gain})
    for threads, table in rows.items():
        gains = [row["over the fastest"] for row in table]
        targets = [
            at_least("mean speed-up over each model's fastest peer", geometric_mean(gains), 1.05),
            at_least("smallest such speed-up", min(gains), 0.97),
        ]
        if "openvino" in run.engines and "openvino" in run.backends:
            worst = max(row["on openvino"] / row["OpenVINO"] for row in table)
            targets.append(at_most("the plugin's worst time over OpenVINO's own", worst, 1.05))
        method = (
            f"Milliseconds in float32, from the median ratios in {_rounds(run)} interleaved "
            "rounds. The first columns are `offramp.lower` on one backend."
        )
        yield Table(f"`tune` with no budget on {on_threads(threads)}", method, table, targets)


def within_budget(run: Run) -> Iterator[Table]:
    models = [model for model in run.models if model not in RANDOM_WEIGHTS]
    engines = [name for name in run.engines if name != US]
    reduced = records(dataclasses.replace(run, models=models, engines=engines))
    rows: dict[int, list[dict[str, Any]]] = {threads: [] for threads in run.threads}
    for model in models:
        program, peers = run.cache.exported(model), _float_peers(run, model)
        for name, record in reduced[model].items():
            if record["error"] <= BUDGET:
                variant = VARIANTS[name]
                peers[variant.title] = variant.open, program.with_name(variant.file)
        path = program.with_name("tuned.offramp")
        found = in_new_process(_tune, program, path, max(run.threads), BUDGET)
        for threads in run.threads:
            times = _race(run, model, {TUNED: (open_offramp, path)} | peers, threads)
            best = min(peers, key=times.__getitem__)
            rows[threads].append(
                {"model": model, TUNED: times[TUNED]}
                | found
                | {"fastest peer": best, "its time": times[best]}
                | {"speed-up": times[best] / times[TUNED]}
            )
    for threads, table in rows.items():
        gain = geometric_mean(row["speed-up"] for row in table)
        yield Table(
            f"`tune` with max_error={BUDGET} on {on_threads(threads)}",
            f"Milliseconds, from the median ratios in {_rounds(run)} interleaved rounds. "
            f"Each model is tuned once, on {on_threads(max(run.threads))} for at most "
            f"{TIME_LIMIT} s. The error is that of `max_error`, on unseen inputs. A peer's setting "
            f"counts if its error is at most {BUDGET} there.",
            table,
            [
                at_least("mean speed-up over the fastest such setting", gain, 1.5),
                at_most("largest error", max(row["error"] for row in table), BUDGET),
            ],
        )
