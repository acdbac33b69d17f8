"""Prepared files. Exports and the peers' files are kept between runs; ours are built once a run."""

import json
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


class Cache:
    """A folder per model. Of each pair of files, the one written last marks the pair as whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rebuilt: set[str] = set()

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
        if ENGINES[engine].write:
            self.lowering(model, engine)
        return self.exported(model).with_suffix(ENGINES[engine].suffix)

    def lowering(self, model: str, engine: str) -> dict[str, Any]:
        """What it took to write the engine's file, in a new process with its imports done."""
        program = self.exported(model)
        path = program.with_suffix(ENGINES[engine].suffix)
        record = path.with_name(f"{path.name}.json")
        current = model in self._rebuilt if engine == US else record.exists()
        if current:
            return json.loads(record.read_text())
        print(f"writing {path}", file=sys.stderr)
        record.unlink(missing_ok=True)
        result = in_new_process(_write, engine, program, path)
        record.write_text(json.dumps(result))
        if engine == US:
            self._rebuilt.add(model)
        return result
