"""Writes a program's partitions as their vendors' own files."""

from collections.abc import Sequence
from pathlib import Path

from offramp._errors import OfframpError
from offramp._ir.executable import FORWARD, Executable
from offramp._plugin import discovery
from offramp._runtime.steps import delegate_for


def export_native(executables: Sequence[Executable], directory: Path) -> list[Path]:
    written: list[Path] = []
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OfframpError(f"cannot make the directory {directory}: {error.strerror}") from error
    for each, step in ((e, s) for e in executables for s in e.main.partitions()):
        parts = [each.method, *(f"{name}{size}" for name, size in each.sizes.items())]
        prefix = "" if parts == [FORWARD] else "-".join(parts).replace(".", "-") + "-"
        plugin = discovery.plugin(step.backend)
        delegate = delegate_for(step, each.weights)
        stem = directory / f"{prefix}partition{step.partition}-{plugin.name}"
        with (
            each.weights._unchanged(),
            discovery.blame(plugin.package, f"exporting partition {step.partition}"),
        ):
            try:
                written += plugin.hook.offramp_export_native(delegate=delegate, stem=stem) or ()
            except OSError as error:
                raise OfframpError(f"cannot write to {directory}: {error}") from error
    return written
