"""Prepared files. Exports and the peers' files are kept between runs; ours are built once a run."""

import sys
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES, US
from benchmarks.measure import cost, in_new_process


def _export(name: str, program: Path, example: Path) -> None:
    from benchmarks import models

    models.export(name, program, example)


def _write(engine: str, program: Path, path: Path) -> dict[str, Any]:
    import torch

    from benchmarks import models

    write = ENGINES[engine].write
    write(models.warm_up(), path)
    exported = torch.export.load(program)
    with cost() as record:
        partitions = write(exported, path)
    return record | {"partitions": partitions, "file_mb": path.stat().st_size / 2**20}


def _lower(program: Path, paths: dict[str, Path]) -> None:
    import torch

    import offramp

    exported = torch.export.load(program)
    for backend, path in paths.items():
        offramp.lower(exported, backends=[backend]).save(path)


class Cache:
    """A folder per model. Its example is written last, and marks the export as whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._costs: dict[tuple[str, str], dict[str, Any]] = {}

    def example(self, model: str) -> Path:
        """Eager's inputs and output."""
        example = self.folder / model / "example.npz"
        if not example.exists():
            print(f"exporting {model}", file=sys.stderr)
            example.parent.mkdir(parents=True, exist_ok=True)
            in_new_process(_export, model, example.with_name("model.pt2"), example)
        return example

    def exported(self, model: str) -> Path:
        return self.example(model).with_name("model.pt2")

    def file(self, model: str, engine: str) -> Path:
        """What the engine opens."""
        path = self.exported(model).with_suffix(ENGINES[engine].suffix)
        if engine == US or not path.exists():
            self.lowering(model, engine)
        return path

    def lowered(self, model: str, backends: list[str]) -> dict[str, Path]:
        """A new float32 file of ours for each backend."""
        program = self.exported(model)
        paths = {backend: program.with_name(f"{backend}.offramp") for backend in backends}
        in_new_process(_lower, program, paths)
        return paths

    def lowering(self, model: str, engine: str) -> dict[str, Any]:
        """What this run took to write the engine's file, in a new process with its imports done."""
        if (model, engine) not in self._costs:
            program = self.exported(model)
            path = program.with_suffix(ENGINES[engine].suffix)
            print(f"writing {path}", file=sys.stderr)
            partial = path.with_stem("partial")
            self._costs[model, engine] = in_new_process(_write, engine, program, partial)
            partial.replace(path)
        return self._costs[model, engine]
