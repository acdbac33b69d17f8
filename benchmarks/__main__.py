"""The command line of the benchmarks."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import traceback
from pathlib import Path

import click

from benchmarks import (
    ROOT,
    accuracy,
    debugging,
    dynamic,
    generation,
    lowering,
    quantized,
    running,
    serving,
    starting,
    tokens,
    tuning,
)
from benchmarks.cache import Cache
from benchmarks.engines import ENGINES
from benchmarks.pte import pte
from benchmarks.report import Run

SECTIONS = {
    "lowering": lowering.lowering,
    "latency": running.latency,
    "cold-start": starting.cold_start,
    "listing": starting.listing,
    "call": running.call,
    "growth": lowering.growth,
    "dynamic": dynamic.dynamic,
    "backends": lowering.backends,
    "compile": debugging.torch_compile,
    "check": debugging.check,
    "accuracy": accuracy.accuracy,
    "quantized": quantized.speed,
    "footprint": quantized.footprint,
    "generation": generation.generation,
    "tokens": tokens.tokens,
    "tune": tuning.exact,
    "tune-budget": tuning.within_budget,
    "serving": serving.serving,
    "pte": pte,
}
# The keys of benchmarks/reference_models.py, which is too slow to import here.
MODELS = [
    "mobilenet_v2",
    "resnet50",
    "convnext_tiny",
    "dinov2_small",
    "minilm",
    "whisper_tiny_enc",
    "distilgpt2",
    "smollm2",
]
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def several(*names, of):
    """An option that may be repeated, and means all of its choices when it is absent."""
    kind, text = click.Choice(list(of)), "Repeat for several; the default is all."
    return click.option(*names, type=kind, multiple=True, default=list(of), help=text)


def machine(engines) -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = dict.fromkeys(["torch", *(ENGINES[engine].package for engine in engines)])
    return {
        "CPU": cpu[1] if cpu else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "Python": platform.python_version(),
    } | {package: importlib.metadata.version(package) for package in packages}


@click.command(context_settings={"show_default": True})
@several("-s", "--section", "sections", of=SECTIONS)
@several("-m", "--model", "models", of=MODELS)
@several("-e", "--engine", "engines", of=ENGINES)
@several("-b", "--backend", "backends", of=["xnnpack", "openvino"])
@click.option("-t", "--threads", type=click.IntRange(1), multiple=True, default=[1, 2])
@click.option("--rounds", type=click.IntRange(1), default=8, help="Turns that each engine gets.")
@click.option("--cache", type=FOLDER, default=ROOT / "build/benchmarks", help="For prepared files.")
@click.option("-o", "--output", default="results", help="Writes OUTPUT.md and .json in the cache.")
def main(sections, models, engines, backends, threads, rounds, cache, output):
    """Measure Offramp and its peers side by side, and print the tables as Markdown.

    Exports and the peers' files are made on first use and kept in the cache: delete it after
    changing a model or upgrading a peer. Offramp's files are made anew by every run.
    """
    run = Run(Cache(cache), list(models), list(engines), list(backends), list(threads), rounds)
    setting = machine(engines)
    parts = ["# Benchmarks", "; ".join(f"{name} {value}" for name, value in setting.items())]
    results = {"machine": setting, "tables": [], "failed": []}
    click.echo("\n\n".join(parts))
    cache.mkdir(parents=True, exist_ok=True)
    for section in sections:
        try:
            for table in SECTIONS[section](run):
                parts.append(table.markdown())
                results["tables"].append({"section": section} | dataclasses.asdict(table))
                click.echo(f"\n{parts[-1]}")
        except Exception:
            # A run is long, so one section's fault should not cost the others.
            traceback.print_exc()
            results["failed"].append(section)
            parts.append(f"**The section {section} failed.**")
        (cache / f"{output}.md").write_text("\n\n".join(parts) + "\n")
        (cache / f"{output}.json").write_text(json.dumps(results, indent=1) + "\n")
    if results["failed"]:
        raise click.ClickException(f"these sections failed: {', '.join(results['failed'])}")


if __name__ == "__main__":
    main()
