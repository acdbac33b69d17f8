"""The sections on `torch.compile` and on `offramp.check`."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import offramp
from benchmarks.measure import cost, in_new_process, one_round
from benchmarks.report import Run, Table, at_most

ROUND_SECONDS = 0.3
# Where benchmarks/planted_bug.py pads on the wrong side.
PLANTED = "stages.2.layers.0.layer.1.convolution"


def _compiled_and_lowered(model: str, rounds: int) -> dict[str, Any]:
    import torch

    from benchmarks import models

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    module, inputs = models.build(model)
    options = {"backends": ["xnnpack"], "threads": 1}
    program = offramp.lower(module, inputs, **options)
    compiled = torch.compile(module, backend="offramp", options=options)
    with cost() as first:
        result = compiled(*inputs)
    expected = module(*inputs)
    program(*inputs)
    trusting = options | {"compare_weights": False}
    unchecked = torch.compile(module, backend="offramp", options=trusting)
    unchecked(*inputs)
    calls = (lambda: program(*inputs), lambda: compiled(*inputs), lambda: unchecked(*inputs))
    times = [[one_round(call, ROUND_SECONDS) for call in calls] for _ in range(rounds)]
    lowered, through_compile, _ = map(statistics.median, zip(*times, strict=True))
    return {
        "model": model,
        "first call, s": first["wall_s"],
        "lower, ms": lowered * 1e3,
        "torch.compile, ms": through_compile * 1e3,
        "ratio": statistics.median(b / a for a, b, _ in times),
        "with compare_weights=False": statistics.median(c / a for a, _, c in times),
        "error": float((result - expected).abs().max() / expected.abs().max()),
    }


def torch_compile(run: Run) -> Iterator[Table]:
    rows = [in_new_process(_compiled_and_lowered, model, run.rounds) for model in run.models]
    yield Table(
        "torch.compile",
        "The median call on XNNPACK and one thread, taking turns in one process. The first call "
        "traces and lowers. The error is over eager's largest output.",
        rows,
        [at_most("time over offramp.lower's program", max(row["ratio"] for row in rows), 1.1)],
    )


def _find_planted_bug(folder: Path) -> dict[str, Any]:
    from benchmarks import models

    # What installing the extension would leave for discovery.
    info = folder / "planted_bug-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: planted-bug\nVersion: 1\n")
    entry = "[offramp.extensions.v1]\nxnnpack = benchmarks.planted_bug\n"
    (info / "entry_points.txt").write_text(entry)
    sys.path.append(str(folder))

    module, inputs = models.build("resnet50")
    offramp.lower(models.warm_up(), backends=["xnnpack"])
    with cost() as lowering:
        program = offramp.lower(module, inputs, backends=["xnnpack"], threads=1)
    with cost() as checking:
        report = offramp.check(module, program, inputs, reproducer=folder / "node.pt2")
    if report.cause != "wrong op" or not report.node.module.endswith(PLANTED):
        raise AssertionError(f"check did not find the planted bug:\n{report}")
    return {
        "found in": report.node.module,
        "lower, s": lowering["wall_s"],
        "check, s": checking["wall_s"],
        "ratio": checking["wall_s"] / lowering["wall_s"],
    }


def check(run: Run) -> Iterator[Table]:
    if "resnet50" not in run.models:
        return
    with tempfile.TemporaryDirectory() as folder:
        row = in_new_process(_find_planted_bug, Path(folder))
    yield Table(
        "Finding a planted bug",
        "An extension of XNNPACK pads one of ResNet-50's convolutions on the wrong side. Both "
        "`lower` and `check` start from the module, and `check` saves its reproducer.",
        [row],
        [at_most("time of check over one lowering's", row["ratio"], 30)],
    )
