"""Runs one operator's samples in batches, and narrows each fault down to its sample."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from offramp._plugin.discovery import ConfiguredBackend
from offramp._plugin.run_options import RunOptions
from offramp.testing._results import AFTER_CONV, MODEL, PROBE, SCENARIO, Result
from offramp.testing._worker import Died, Worker

Names: TypeAlias = tuple[str, ...]
Limit: TypeAlias = int | Literal["quick"] | None

_BATCH = 24
_QUICK = 8


class OperatorRun:
    """At most `limit` samples, chosen by `seed`, each with its copy after a convolution.

    The limit "quick" keeps a scenario whole, and a few samples of any other operator. Once
    `max_deaths` single samples have killed the worker, the remaining ones are left out.
    """

    def __init__(
        self,
        worker: Worker,
        operator: str,
        limit: Limit,
        seed: int,
        timeout: float,
        run_options: RunOptions,
        engines: Mapping[str, str],
        max_deaths: float,
    ) -> None:
        self._run_options, self._engines, self._deaths_left = run_options, engines, max_deaths
        self._batch = 1 if operator.startswith((MODEL, PROBE)) else _BATCH
        self._worker, self._operator, self._timeout = worker, operator, timeout
        self._samples: dict[str, tuple[str, int]] = worker.call("samples", operator)
        chosen = [name for name in self._samples if AFTER_CONV not in name]
        generator = random.Random(f"{seed} {operator}")
        if isinstance(limit, int) and limit < len(chosen):
            chosen = generator.sample(chosen, limit)
        kept = {*chosen, *(name + AFTER_CONV for name in chosen)}
        if limit == "quick" and not operator.startswith((SCENARIO, MODEL, PROBE)):
            kept = self._few(generator.sample(chosen, len(chosen)))
        self._names = tuple(name for name in self._samples if name in kept)
        # For each fault that shows only in a batch, that batch.
        self._failing_batch: dict[Result, Names] = {}

    def _few(self, shuffled: list[str]) -> set[str]:
        """The first few, one for each function that is called, and one after a convolution."""
        by_function = {self._samples[name][0].partition("(")[0]: name for name in shuffled[::-1]}
        copies = [name + AFTER_CONV for name in shuffled if name + AFTER_CONV in self._samples]
        return {*shuffled[:_QUICK], *by_function.values(), *copies[:1]}

    def results(self, backends: Sequence[ConfiguredBackend]) -> dict[str, list[Result]]:
        found: dict[str, list[Result]] = {backend.name: [] for backend in backends}
        for start in range(0, len(self._names), self._batch):
            batch = self._names[start : start + self._batch]
            for names, reason in self._exports(batch):
                for backend in backends:
                    found[backend.name] += (
                        [self._result(backend, names[0], "unexportable", reason)]
                        if reason
                        else self._run(backend, names)
                    )
        return {b.name: self._with_reproducer(b, found[b.name]) for b in backends}

    def _call(self, request: str, names: Names, backend: ConfiguredBackend | None = None) -> Any:
        spec = []
        if backend:
            options = dataclasses.asdict(backend.options)
            spec = [(backend.name, options, self._run_options, self._engines[backend.name])]
        return self._worker.call(request, self._operator, names, *spec, timeout=self._timeout)

    def _result(self, backend: ConfiguredBackend, name: str, *finding: Any) -> Result:
        return Result(
            backend=backend.name,
            operator=self._operator,
            sample=name,
            call=self._samples[name][0],
            **dict(zip(("outcome", "detail", "leniency"), finding, strict=False)),
        )

    def _exports(self, names: Names) -> list[tuple[Names, str]]:
        """Groups that export together, and single samples with the reason that they do not."""
        try:
            reason = self._call("export", names)
        except Died as error:
            reason = f"in PyTorch, {error}"
        if not reason or len(names) == 1:
            return [(names, reason)]
        singles = [group for name in names for group in self._exports((name,))]
        good = tuple(group[0] for group, why in singles if not why)
        if 1 < len(good) < len(names):
            return [*self._exports(good), *(single for single in singles if single[1])]
        return singles

    def _run(self, backend: ConfiguredBackend, names: Names) -> list[Result]:
        if self._deaths_left <= 0:
            return []
        try:
            findings = self._call("run", names, backend)
        except Died as error:
            # Each probe is aimed at another fault, so all of them run.
            self._deaths_left -= len(names) == 1 and not self._operator.startswith(PROBE)
            findings = [("crashed", str(error))] * len(names)
        together = [self._result(backend, n, *f) for n, f in zip(names, findings, strict=True)]
        if len(names) == 1:
            return together
        alone = (self._run(backend, (r.sample,)) if r.is_fault else [r] for r in together)
        results = [result for each in alone for result in each]
        suspects = [position for position, result in enumerate(together) if result.is_fault]
        explained = any(r.is_fault or r.outcome == "unexportable" for r in results)
        if suspects and not explained:
            fault = together[suspects[0]]
            detail = f"only in one model with samples {', '.join(names)}: {fault.detail}"
            results[suspects[0]] = fault = dataclasses.replace(fault, detail=detail)
            self._failing_batch[fault] = names
        return results

    def _with_reproducer(self, backend: ConfiguredBackend, results: list[Result]) -> list[Result]:
        def size(fault: Result) -> tuple[bool, bool, int]:
            return (
                fault in self._failing_batch,
                AFTER_CONV in fault.sample,
                self._samples[fault.sample][1],
            )

        smallest = min((result for result in results if result.is_fault), key=size, default=None)
        if smallest is None:
            return results
        script = self._call(
            "reproduce", self._failing_batch.get(smallest, (smallest.sample,)), backend
        )
        return [dataclasses.replace(r, reproducer=script) if r is smallest else r for r in results]
