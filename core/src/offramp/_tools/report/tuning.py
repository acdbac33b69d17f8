"""What `tune` measured, as text and as data for the page."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from offramp._ir.summary import Candidate, TuningReport
from offramp._tools.report.units import duration, size

_WIDTH = 120


def _cells(each: Candidate) -> dict[str, str]:
    return {
        "setting": each.label,
        "time": "" if each.seconds is None else duration(each.seconds),
        "error": "" if each.error is None else f"{each.error:.3g}",
        "score": "" if each.score is None else f"{each.score:.4g}",
        "size": "" if each.nbytes is None else size(each.nbytes),
    }


def _result(each: Candidate) -> str:
    kept = f" ({each.float_layers:,} in float)" if each.float_layers else ""
    return each.status.replace("_", " ") + kept + f": {each.reason}" * bool(each.reason)


def figures(each: Candidate) -> str:
    """One candidate's line of progress."""
    known = [f"{name} {text}" for name, text in _cells(each).items() if text][1:]
    return ", ".join([*known, _result(each).replace("chosen", "best so far", 1)])


def heading(report: TuningReport) -> str:
    budgets = [] if report.max_error is None else [f"max_error {report.max_error:g}"]
    if report.max_drop is not None and report.float_score is not None:
        budgets.append(f"max_drop {report.max_drop:g} from a score of {report.float_score:.4g}")
    threads = f"{report.threads} thread{'s' * (report.threads != 1)}"
    return f"{report.cpu}, {threads}, {' and '.join(budgets) or 'exact settings only'}"


def _fastest_first(report: TuningReport) -> list[Candidate]:
    return sorted(report.candidates, key=lambda c: math.inf if c.seconds is None else c.seconds)


def table(report: TuningReport, whole_reasons: bool = False) -> Iterator[str]:
    candidates = _fastest_first(report)
    rows = list(map(_cells, candidates))
    names = [name for name in _cells(Candidate(backend="")) if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}

    def line(mark: str, cells: dict[str, str]) -> str:
        aligned = (f"{cells[n]:{'<' if n == 'setting' else '>'}{widths[n]}}" for n in names)
        return f"{mark:<2}{'  '.join(aligned)}  "

    yield line("", {name: name for name in names}).rstrip()
    for each, row in zip(candidates, rows, strict=True):
        start = line("*" * (each.status == "chosen"), row)
        lines = None if whole_reasons else 3
        first, *rest = textwrap.wrap(
            _result(each), max(_WIDTH - len(start), 40), max_lines=lines
        ) or [""]
        yield start + first
        yield from (" " * len(start) + more for more in rest)


def page_data(report: TuningReport) -> dict[str, Any]:
    """Figures are text, since JSON has no infinity. The chart's own are None unless finite."""

    def finite(number: float | None) -> float | None:
        return number if number is not None and math.isfinite(number) else None

    return {
        "heading": heading(report),
        "budget": finite(report.max_error),
        "candidates": [
            {
                "cells": _cells(each),
                "result": _result(each),
                "status": each.status,
                "seconds": each.seconds,
                "error": finite(each.error),
            }
            for each in _fastest_first(report)
        ],
    }
