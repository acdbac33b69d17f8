"""Sections on quantized files: their speed, their size, and the memory that they hold."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import offramp
from benchmarks.accuracy import records
from benchmarks.engines import US
from benchmarks.measure import in_new_process, megabytes, worker
from benchmarks.report import Run, Table, at_least, at_most
from benchmarks.running import best_rounds, contenders, hold, load, on_threads, read_example
from benchmarks.variants import VARIANTS, cpu_has, rebuild_offramp

TIMED = ("fp32", "int8", "budget", "onnxruntime", "openvino")
MATRIX_SIDE = 1024

Records = dict[str, dict[str, Any]]

# The largest sum of live activations, in MB, of each model whose files this run has rebuilt.
_activations: dict[str, float] = {}


def _fresh_records(run: Run) -> Records:
    """The cached records, with our fp32 and int8 files lowered again by today's code."""
    found = records(dataclasses.replace(run, engines=[US, *run.engines]))
    with worker() as process:
        for model in [model for model in run.models if model not in _activations]:
            print(f"rebuilding {model} from its ranges", file=sys.stderr)
            folder, names = (
                run.cache.file(model, US).parent,
                {"int8", "budget"} & found[model].keys(),
            )
            _activations[model] = process.submit(rebuild_offramp, folder, names).result()
    return found


def _path(run: Run, model: str, variant: str) -> Path:
    return run.cache.exported(model).with_name(VARIANTS[variant].file)


def _hold_product(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    left, right, result = torch.randn(3, MATRIX_SIDE, MATRIX_SIDE)
    hold(lambda: torch.mm(left, right, out=result))


def speed(run: Run) -> Iterator[Table]:
    found, rounds = _fresh_records(run), (run.rounds + 1) // 2
    times: dict[int, dict[str, dict[str, float]]] = {threads: {} for threads in run.threads}
    with contenders([*TIMED, "product"]) as field:
        for model, threads in ((model, threads) for model in run.models for threads in run.threads):
            print(f"timing quantized {model} on {on_threads(threads)}", file=sys.stderr)
            names = [name for name in TIMED if name == "fp32" or name in found[model]]
            for name in names:
                path, example = _path(run, model, name), run.cache.example(model)
                field[name].do(load, VARIANTS[name].open, path, threads, example)
            field["product"].do(_hold_product, threads)
            times[threads][model] = best_rounds({n: field[n] for n in (*names, "product")}, rounds)
    for threads in run.threads:
        yield _speed_table(found, threads, times[threads], rounds)
    yield _rate_table(run, times)


def _speed_table(
    found: Records, threads: int, times: dict[str, dict[str, float]], rounds: int
) -> Table:
    rows = []
    for model, seconds in times.items():
        row = {"model": model, "scheme": found[model]["int8"]["report"]["scheme"]}
        for name in (name for name in TIMED if name in seconds):
            row[VARIANTS[name].title] = seconds[name] * 1e3
            if name != "fp32":
                row[f"error, {VARIANTS[name].title}"] = found[model][name]["error"]
        rows.append(row)
    goals = {"fp32": 2.5, "onnxruntime": 1, "openvino": 1}
    targets = [
        at_least(
            f"mean speed-up of int8 over {VARIANTS[name].title}",
            geometric_mean(row[name] / row["int8"] for row in times.values() if name in row),
            goal,
        )
        for name, goal in goals.items()
        if any(name in row for row in times.values())
    ]
    ran = {row["openvino"]["ran in"] for row in found.values() if "openvino" in row}
    method = (
        f"Milliseconds, as the median call of the best of {rounds} interleaved rounds, each beside "
        "its relative L2 error on unseen inputs."
    )
    if ran:
        method += f" Asked for bf16, OpenVINO ran its products in {'; '.join(sorted(ran))}"
        lacking = ": this CPU has no bf16 instructions, so beating it shows nothing."
        method += "." if cpu_has("_bf16") else lacking
    return Table(f"Quantized latency on {on_threads(threads)}", method, rows, targets)


def _rate_table(run: Run, times: dict[int, dict[str, dict[str, float]]]) -> Table:
    peaks = {
        threads: 2 * MATRIX_SIDE**3 / min(seconds["product"] for seconds in by_model.values())
        for threads, by_model in times.items()
    }
    rows = []
    for model in run.models:
        plan = offramp.load(_path(run, model, "fp32"), check_weights=False).plan
        flops = sum(node.flops for partition in plan.partitions for node in partition.nodes)
        shares = {
            f"{name}, {on_threads(threads)}": flops / times[threads][model][name] / peak
            for name in ("fp32", "int8")
            for threads, peak in peaks.items()
        }
        rows.append({"model": model, "GFLOP": flops / 1e9} | shares)
    rates = " and ".join(f"{peak / 1e9:.0f} on {on_threads(n)}" for n, peak in peaks.items())
    return Table(
        "Fraction of the matmul rate",
        f"The plan's operations a second, over those of `torch.mm` on float32 matrices of side "
        f"{MATRIX_SIDE} in the same rounds. In GFLOP/s that is {rates}.",
        rows,
    )


def _resident(files: list[tuple[Path, Path]]) -> list[float]:
    """Resident MB after each file has been loaded and called once."""
    programs, resident = [], []
    for path, example in files:
        inputs = read_example(example)[0]
        programs.append(offramp.load(path, threads=1))
        programs[-1](*inputs)
        resident.append(megabytes("VmRSS"))
    return resident


def footprint(run: Run) -> Iterator[Table]:
    found = _fresh_records(run)
    sizes = {
        model: {name: _path(run, model, name).stat().st_size / 2**20 for name in ("fp32", *row)}
        for model, row in found.items()
    }
    yield _size_table(sizes)

    rows, tiny = [], (run.cache.file("one_node", US), run.cache.example("one_node"))
    for model, name in ((model, name) for model in run.models for name in ("fp32", "int8")):
        files = [tiny, (_path(run, model, name), run.cache.example(model))]
        interpreter, resident = in_new_process(_resident, files)
        weights, activations = sizes[model][name], _activations[model]
        rows.append(
            {"model": model, "file": name, "resident": resident, "interpreter": interpreter}
            | {"activations": activations, "weights": weights}
            | {"the rest over weights": (resident - interpreter - activations) / weights}
        )
    yield Table(
        "Resident memory",
        "MB in a new process after loading and one call, which packs the weights. The interpreter "
        "is the same process after a one-node program. Activations are the float graph's largest "
        "live set, and weights the file's size.",
        rows,
        [at_most("the rest over weights", max(row["the rest over weights"] for row in rows), 1.3)],
    )


def _size_table(sizes: dict[str, dict[str, float]]) -> Table:
    shares = {
        name: {model: row[name] / row["fp32"] for model, row in sizes.items() if name in row}
        for name in ("int8", "budget", "int4", "onnxruntime")
    }
    rows = [
        {"model": model, "fp32, MB": row["fp32"]}
        | {VARIANTS[name].title: share[model] for name, share in shares.items() if model in share}
        for model, row in sizes.items()
    ]
    targets = [
        at_most(f"largest share, {name}", max(shares[name].values()), limit)
        for name, limit in {"int8": 0.3, "int4": 0.2}.items()
        if shares[name]
    ]
    return Table("File size", "Each file as a share of our fp32 one.", rows, targets)
