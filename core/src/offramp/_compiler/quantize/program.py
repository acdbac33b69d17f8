"""Quantizes all the methods of a program."""

import dataclasses
from collections.abc import Mapping, Sequence

from offramp._compiler.importer.model import Model
from offramp._compiler.options import Options
from offramp._compiler.quantize.quantizer import NothingToQuantize, Quantizer, calibrate
from offramp._ir.executable import Executable
from offramp._ir.summary import QuantizationReport


class ProgramQuantizer:
    """`models` is the current choice: the given models in their order, quantized."""

    def __init__(self, models: Sequence[Model], options: Options) -> None:
        self._float = models
        self._quantizers: dict[str, Quantizer] = {}
        errors = []
        for model in models:
            if model.method not in self._quantizers:
                data = options.calibration
                data = data.get(model.method) if isinstance(data, Mapping) else data
                try:
                    own = dataclasses.replace(options, calibration=data)
                    self._quantizers[model.method] = calibrate(model, own)
                except NothingToQuantize as error:
                    errors.append(error)
        if not self._quantizers:
            raise errors[0]

    @property
    def models(self) -> list[Model]:
        waiting = dict(self._quantizers)
        return [waiting.pop(m.method).model if m.method in waiting else m for m in self._float]

    def report(self, method: str) -> QuantizationReport | None:
        return self._quantizers[method].report() if method in self._quantizers else None

    def accepts(self, executables: Sequence[Executable]) -> bool:
        """Measure the program on its engines. If it misses the budget, keep more in float."""
        general = {each.method: each for each in reversed(executables) if not each.sizes}
        verdicts = [q.accepts(general[m]) for m, q in self._quantizers.items() if m in general]
        return all(verdicts)
