"""A run's results on disk, as JSON lines: one for each finished operator and backend."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from offramp._errors import OfframpError
from offramp.testing._results import OUTCOMES, Result

_HEADER = '{"offramp_conformance": 1}\n'


class Journal:
    """A results file. Lines written with other `settings` for a backend are ignored."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, settings
        self._found: dict[tuple[str, str], list[Result]] = {}
        try:
            with path.open("a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                line = file.readline(len(_HEADER))
                if line and line != _HEADER:
                    raise OfframpError(f"{path} holds no conformance results; name a new file")
                for line in file:
                    self._read(line)
                if not line.endswith("\n"):
                    file.write("\n" if line else _HEADER)
        except OSError as error:
            raise OfframpError(f"cannot keep results in {path}: {error.strerror}") from error

    def _read(self, line: str) -> None:
        try:
            entry = json.loads(line)
            results = [Result(**fields) for fields in entry["results"]]
            valid = all(result.outcome in OUTCOMES for result in results)
            if valid and entry["settings"] == self._settings[entry["backend"]]:
                self._found[entry["backend"], entry["operator"]] = results
        except (KeyError, TypeError, ValueError):
            # Another backend's line, or one cut short by an interruption: its operator runs again.
            return

    def passed(self, backend: str, operator: str) -> list[Result] | None:
        """The operator's latest results, unless there are none or they hold a fault."""
        results = self._found.get((backend, operator))
        return None if results is None or any(r.is_fault for r in results) else results

    def add(self, backend: str, operator: str, results: list[Result]) -> None:
        entry = {
            "backend": backend,
            "operator": operator,
            "settings": self._settings[backend],
            "results": [dataclasses.asdict(result) for result in results],
        }
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise OfframpError(f"cannot keep results in {self._path}: {error.strerror}") from error
