"""`offramp conform --report`: a run that keeps a report on disk, whatever the engine does."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from offramp._errors import OfframpError
from offramp._format import kinds
from offramp._plugin import discovery, run_options
from offramp._plugin.child import ChildProcess
from offramp._tools.report.files import write_text
from offramp.testing import _machine
from offramp.testing._hardware_text import Record, markdown
from offramp.testing._machine import engine_and_reason
from offramp.testing._results import MODEL, Report, Result
from offramp.testing._run import Sweep
from offramp.testing._worker import PROCESS

FIRST = f"{MODEL}minimal"
# A dead worker costs seconds, and a hung one minutes. These keep a broken engine's run short.
_DEATHS_IN_AN_OPERATOR = 2
_DEAD_OPERATORS_IN_A_ROW = 4


class HardwareCheck:
    """Writes the report after each operator, so that even a killed run leaves one.

    This process never starts the engine: child processes do.
    """

    def __init__(self, backend: str, path: Path, timeout: float) -> None:
        self.path, self._timeout = path, timeout
        facts = _machine.software(backend) | _machine.hardware()
        self.record = Record(backend=backend, facts=facts)
        self._dead_in_a_row = 0
        self.is_written = False

    def load_plugin(self) -> None:
        with self._recording("loading the plugin"):
            self._start(_load, self.record.backend)

    def preparing(self) -> contextlib.AbstractContextManager[None]:
        """For work whose errors are the user's, and replace no report. Ctrl-C writes one."""
        return self._recording("loading the operators", KeyboardInterrupt)

    def run(self, sweep: Sweep, names: Sequence[str], progress: Callable[[str], object]) -> Report:
        """Run `names`, which start with `FIRST`. Raises `OfframpError` if it has to stop early."""
        (backend,), record = sweep.backends, self.record
        record.backend_with_options, record.operators = backend, names
        record.run_options = dict(run_options.current())
        in_effect = discovery.plugin(backend.name).run_options()
        record.settings = {
            "Options": dataclasses.asdict(backend.options),
            "Run options": dataclasses.asdict(in_effect),
            "Run": {"samples": sweep.limit or "all", "seed": sweep.seed, "timeout": sweep.timeout},
        }

        def finished(operator: str, results: dict[str, list[Result]]) -> None:
            record.results[operator] = results[backend.name]
            progress(operator)
            self._stop_if_broken(operator, sweep.quick)
            waiting = (name for name in names if name not in record.results)
            self._write(f"The run had reached {next(waiting, operator)}.")

        self._write("The run had reached the engine's start.")
        with self._recording("testing"):
            try:
                options = dataclasses.asdict(backend.options)
                record.plugin_facts = self._in_child(_describe, backend.name, options)
            except OfframpError as error:
                record.plugin_facts = {"The plugin's description": str(error)}
            record.engine, record.reason = self._start(engine_and_reason, backend.name)
            self._write(f"The run had reached {FIRST}.")
            sweep = dataclasses.replace(sweep, max_deaths=_DEATHS_IN_AN_OPERATOR)
            report = sweep.run({backend.name: record.engine}, names, finished)
        self._write("")
        return report

    def _stop_if_broken(self, operator: str, quick: bool) -> None:
        results = self.record.results[operator]
        crashes = [result for result in results if result.outcome == "crashed"]
        is_broken = crashes and not any(r.outcome in ("delegated", "wrong") for r in results)
        if is_broken and operator == FIRST:
            self.record.start_error = crashes[0].detail
            raise OfframpError(f"the engine did not start: {crashes[0].detail}")
        died = is_broken and any(crash.detail.startswith(PROCESS) for crash in crashes)
        self._dead_in_a_row = self._dead_in_a_row + 1 if died else 0
        if quick and self._dead_in_a_row == _DEAD_OPERATORS_IN_A_ROW:
            raise OfframpError(f"{self._dead_in_a_row} operators in a row killed the process")

    def _start(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._in_child(function, *args)
        except OfframpError as error:
            self.record.start_error = str(error)
            raise

    def _in_child(self, function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.closing(ChildProcess(PROCESS)) as child:
            in_effect = dict(run_options.current())
            return child.call(_with_run_options, in_effect, function, *args, timeout=self._timeout)

    @contextlib.contextmanager
    def _recording(self, doing: str, kind: type[BaseException] = BaseException) -> Iterator[None]:
        try:
            yield
        except kind as error:
            record = self.record
            place = next((name for name in record.operators if name not in record.results), "")
            cause = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else str(error)
            cause = "the engine did not start" if record.start_error else cause
            self._write(f"The run stopped while {f'{doing} {place}'.strip()}: {cause}")
            raise

    def _write(self, unfinished: str) -> None:
        self.record.unfinished = unfinished
        write_text(self.path, markdown(self.record), kinds.HARDWARE_REPORT)
        self.is_written = True


def _with_run_options(
    options: run_options.RunOptions, function: Callable[..., Any], *args: Any
) -> Any:
    with run_options.using(options):
        return function(*args)


def _load(name: str) -> None:
    discovery.plugin(name)


def _describe(name: str, options: dict[str, Any]) -> dict[str, str]:
    return _machine.from_plugin(discovery.backend(name, **options))
