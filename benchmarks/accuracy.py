"""The section on the accuracy and size of quantized models. It is slow, untimed and cached.

`python -m benchmarks.accuracy [MODEL...]` measures only the accuracy targets, with no cache.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import variants
from benchmarks.engines import Bind
from benchmarks.measure import cost, worker
from benchmarks.report import Run, Table, at_most
from benchmarks.variants import BUDGET, LANGUAGE, VARIANTS, record_of, reduced

# By model: a scheme, whether it is calibrated, and the most that it may lose, in percent. That is
# the rise in perplexity, or the share of images whose top class changes.
TARGETS = {
    "distilgpt2": [("int8-dynamic", False, 2), ("int8-dynamic", True, 2)],
    "smollm2": [("int8-dynamic", False, 2), ("int8-dynamic", True, 2), ("int4", True, 12)],
    "resnet50": [("int8", True, 10)],
}


def _perplexity(inputs: list[Any], logits: np.ndarray) -> float:
    import torch

    tokens = torch.from_numpy(np.concatenate([tokens for (tokens,) in inputs]))
    scores = torch.from_numpy(logits)[:, :-1].flatten(0, 1)
    return float(torch.nn.functional.cross_entropy(scores, tokens[:, 1:].flatten()).exp())


def _cosine(actual: np.ndarray, expected: np.ndarray) -> str:
    lengths = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    return f"cosine {np.mean((actual * expected).sum(-1) / lengths):.4f}"


def _quality(model: str, inputs: list[Any], actual: np.ndarray, expected: np.ndarray) -> str:
    """The measure that the model's users go by."""
    if model == "minilm":
        mask = np.concatenate([mask for _, mask in inputs])[..., None]
        return _cosine((actual * mask).sum(1), (expected * mask).sum(1))
    if model in LANGUAGE:
        return f"perplexity {_perplexity(inputs, actual):.1f} ({_perplexity(inputs, expected):.1f})"
    if model == "dinov2_small":
        return _cosine(actual[:, 0], expected[:, 0])
    if model == "whisper_tiny_enc":
        return _cosine(actual, expected)
    return f"top-1 {np.sum(actual.argmax(1) == expected.argmax(1))}/{len(actual)}"


def _eager_outputs(exported: Any, inputs: list[Any]) -> np.ndarray:
    import torch

    eager = exported.module()
    with torch.no_grad():
        return torch.cat([eager(*map(torch.from_numpy, each)) for each in inputs]).numpy()


def _outputs(bind: Bind, inputs: list[Any]) -> np.ndarray:
    return np.concatenate([np.array(bind(list(each))()) for each in inputs])


def _l2_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The measure that `max_error` limits."""
    import torch

    from offramp._compiler.quantize.error import relative_l2

    return relative_l2([[torch.from_numpy(actual)]], [[torch.from_numpy(expected)]])


def error_on(inputs: list[Any], exported: Any, bind: Bind) -> float:
    return _l2_error(_outputs(bind, inputs), _eager_outputs(exported, inputs))


def _prepare(folder: Path, names: list[str]) -> None:
    """Write each variant's file, and a record of how it does on the unseen inputs."""
    import torch

    from benchmarks.samples import calibration_and_unseen

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    calibration, unseen = calibration_and_unseen(folder.name)
    exported = torch.export.load(folder / "model.pt2")
    expected = _eager_outputs(exported, unseen)
    for name in names:
        variant, path = VARIANTS[name], folder / VARIANTS[name].file
        print(f"judging {folder.name}: {variant.title}", file=sys.stderr)
        with cost() as record:
            if variant.engine == "offramp":
                record["report"] = variants.quantize_offramp(exported, name, path, calibration)
            elif variant.engine == "onnxruntime":
                variants.quantize_onnxruntime(path, calibration)
            else:
                record["ran in"] = variants.openvino_precisions(path)
        actual = _outputs(variant.open(path, 1), unseen)
        record |= {
            "error": _l2_error(actual, expected),
            "quality": _quality(folder.name, unseen, actual, expected),
            "file_mb": path.stat().st_size / 2**20,
        }
        record_of(folder, name).write_text(json.dumps(record))


def records(run: Run) -> dict[str, dict[str, Any]]:
    """By model and variant. Those that the cache lacks are made now."""
    found = {}
    with worker() as process:
        for model in run.models:
            folder, names = run.cache.exported(model).parent, reduced(model, run.engines)
            if missing := [name for name in names if not record_of(folder, name).exists()]:
                for name in {"onnxruntime", "openvino"}.intersection(missing):
                    run.cache.file(model, name)
                process.submit(_prepare, folder, missing).result()
            found[model] = {name: json.loads(record_of(folder, name).read_text()) for name in names}
    return found


def accuracy(run: Run) -> Iterator[Table]:
    found = records(run)
    yield Table(
        "Accuracy on unseen inputs",
        "The relative L2 error against eager, and the model's own measure: agreement of the top "
        "class, cosine similarity of embeddings, or perplexity (eager's in brackets). MobileNetV2 "
        "and ConvNeXt have random weights, which amplify rounding as trained ones do not.",
        [
            {"model": model}
            | {VARIANTS[n].title: f"{r['error']:.3f}, {r['quality']}" for n, r in row.items()}
            for model, row in found.items()
        ],
    )
    rows = [_budget_row(model, row["budget"]) for model, row in found.items() if "budget" in row]
    if rows:
        yield Table(
            f"max_error={BUDGET}",
            "The error reached, and the CPU time of the whole of `lower` on one thread.",
            rows,
            [at_most("error on unseen inputs", max(row["unseen"] for row in rows), 1.5 * BUDGET)],
        )
    if targets := [model for model in run.models if model in TARGETS]:
        with worker() as process:
            rows = [row for model in targets for row in process.submit(losses, model).result()]
        yield Table(
            "Accuracy targets",
            "The rise in perplexity over float's, or the share of 200 crops of photographs whose "
            "top class is not float's, in percent. Calibration saw none of the inputs.",
            rows,
            [at_most(f"{r['model']}, {r['setting']}", r["loss"], r["target"]) for r in rows],
        )


def losses(model: str) -> list[dict[str, Any]]:
    """A row for each of the model's `TARGETS`, measured on XNNPACK against eager."""
    import torch

    import offramp
    from benchmarks.models import build
    from benchmarks.samples import calibration_and_unseen, many_unseen_crops

    calibration, unseen = calibration_and_unseen(model)
    unseen = unseen if model in LANGUAGE else many_unseen_crops()
    module, example = build(model)
    exported, rows = torch.export.export(module, example), []
    with torch.no_grad():
        expected = torch.cat([module(*map(torch.from_numpy, x)) for x in unseen]).numpy()
    for scheme, calibrated, target in TARGETS[model]:
        data = calibration if calibrated else None
        program = offramp.lower(exported, backends=["xnnpack"], quantize=scheme, calibration=data)
        actual = np.concatenate([program(*inputs) for inputs in unseen])
        if model in LANGUAGE:
            loss = _perplexity(unseen, actual) / _perplexity(unseen, expected) - 1
        else:
            loss = float(np.mean(actual.argmax(1) != expected.argmax(1)))
        setting = f"{scheme}, {'with' if calibrated else 'no'} calibration"
        rows.append({"model": model, "setting": setting, "loss": 100 * loss, "target": target})
    return rows


def _budget_row(model: str, record: dict[str, Any]) -> dict[str, Any]:
    report = record["report"]
    return {
        "model": model,
        "scheme": report["scheme"],
        "quantized layers": report["layers"],
        "float layers": len(report["float_layers"]),
        "calibration": report["error"],
        "unseen": record["error"],
        "seconds": record["cpu_s"],
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or TARGETS:
        for row in losses(name):
            print("{model}, {setting}: loses {loss:.1f}% (target {target}%)".format(**row))
