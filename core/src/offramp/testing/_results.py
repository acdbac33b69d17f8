"""What a conformance run found. Imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias, get_args

Outcome: TypeAlias = Literal["delegated", "refused", "wrong", "crashed", "no-op", "unexportable"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
# The operators that are argument grids for op views are named with this prefix.
GRID = "view."
QUANTIZED = "quantized."
SCENARIO = "scenario."
MODEL = "model."
# A plugin's own samples are named with this prefix and its backend's name.
PROBE = "probe."
# The prefixes of operators that do not come from OpInfo.
OURS = (GRID, QUANTIZED, SCENARIO, MODEL, PROBE)
AFTER_CONV = "+conv"


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of one sample on one backend.

    Attributes:
        sample: Its number within the operator, with "+conv" if it follows a convolution.
            A probe has its name.
        call: The call, with tensors shown by type.
        outcome: "delegated" (wholly on the backend, and right), "refused" (some of it elsewhere,
            and right), "wrong", "crashed", "no-op" (nothing to compute, and right) or
            "unexportable".
        detail: The reason for the refusal, the difference, or the error.
        leniency: The rule that let it pass, if it is not simply within the tolerance.
        reproducer: A Python script, on the smallest wrong or crashed sample of an operator.
    """

    backend: str
    operator: str
    sample: str
    call: str
    outcome: Outcome
    detail: str = ""
    leniency: str = ""
    reproducer: str = ""

    @property
    def is_fault(self) -> bool:
        """Whether the outcome is "wrong" or "crashed"."""
        return self.outcome in ("wrong", "crashed")

    def __str__(self) -> str:
        where = f"{self.backend}: {self.operator} sample {self.sample}"
        return f"{where}, {self.call}: {self.outcome}{': ' * bool(self.detail)}{self.detail}"


@dataclass(frozen=True, kw_only=True)
class Report:
    """The results of a run. `engines` says for each backend what ran its partitions.

    That is "native" for the real engine, or else "simulator" or "emulator".
    """

    engines: Mapping[str, str]
    results: tuple[Result, ...]

    @property
    def faults(self) -> list[Result]:
        """The wrong and the crashed samples."""
        return [result for result in self.results if result.is_fault]

    def counts(self, backend: str) -> dict[Outcome, int]:
        """The number of samples with each outcome."""
        found = Counter(result.outcome for result in self.results if result.backend == backend)
        return {outcome: found[outcome] for outcome in OUTCOMES}

    def delegated(self, backend: str) -> list[str]:
        """The OpInfo operators with most of their samples wholly on the backend, and right.

        Unexportable samples, no-ops and the copies after a convolution do not count.
        """
        return [
            operator
            for operator, results in self._by_operator(backend).items()
            if not operator.startswith(OURS) and _is_delegated(results)
        ]

    def assert_ok(self) -> None:
        """Raise `AssertionError`, with a reproducer, if a sample is wrong or crashed."""
        if self.faults:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The totals and every fault, as JSON types."""
        backends = {
            backend: {
                "engine": engine,
                "samples": self.counts(backend),
                "leniencies": self._leniencies(backend),
                "operators": len(self._by_operator(backend)),
                "delegated_operators": self.delegated(backend),
            }
            for backend, engine in self.engines.items()
        }
        faults = [asdict(fault) for fault in self.faults]
        return {"ok": not faults, "backends": backends, "faults": faults}

    def to_markdown(self) -> str:
        """The operator table: a row for each operator that some backend runs or gets wrong."""
        columns = [self._by_operator(backend) for backend in self.engines]
        # Sorted twice, so that `T` and `t` have an order too.
        names = sorted(sorted({result.operator for result in self.results}), key=str.lower)
        heads = [self._title(backend) for backend in self.engines]
        rule = ["---"] * (len(heads) + 1)

        def table(title: str, operators: Iterable[str]) -> list[list[str]]:
            rows = [[f"`{name}`", *(_cell(c.get(name, [])) for c in columns)] for name in operators]
            return [[title, *heads], rule, *(row for row in rows if any(row[1:]))]

        totals = [["", *heads], rule]
        totals += [["OpInfo operators run", *(str(_opinfo_count(c)) for c in columns)]]
        totals += [["of those, delegated", *(str(len(self.delegated(b))) for b in self.engines)]]
        counts = [self.counts(backend) for backend in self.engines]
        totals += [[f"samples {name}", *(str(c[name]) for c in counts)] for name in OUTCOMES]
        tables = [
            totals,
            table("Op view", (name for name in names if name.startswith(GRID))),
            table("On integers", (name for name in names if name.startswith(QUANTIZED))),
            table("Scenario", (name for name in names if name.startswith(SCENARIO))),
            table("Model", (name for name in names if name.startswith((MODEL, PROBE)))),
            table("OpInfo operator", (name for name in names if not name.startswith(OURS))),
        ]
        blocks = ["\n".join(map(_row, rows)) for rows in tables if len(rows) > 2]
        return "\n\n".join([_LEGEND, *blocks]) + "\n"

    def __str__(self) -> str:
        lines = []
        shown = [fault for fault in self.faults if fault.reproducer]
        totals = Counter((fault.backend, fault.operator) for fault in self.faults)
        for fault in shown:
            more = totals[fault.backend, fault.operator] - 1
            lines.append(f"{fault}" + f" (and {more} more samples)" * bool(more))
        if shown:
            first = min(shown, key=lambda f: (f.reproducer.count("\n") < 4, len(f.reproducer)))
            lines += ["", f"To reproduce {first.operator} on {first.backend}:", ""]
            lines.append(first.reproducer)
        for backend in self.engines:
            counts = ", ".join(f"{n} {outcome}" for outcome, n in self.counts(backend).items())
            lines.append(f"{self._title(backend)}: {counts}")
            if total := _opinfo_count(self._by_operator(backend)):
                delegated = len(self.delegated(backend))
                lines.append(f"  {delegated} of {total} OpInfo operators are delegated")
            lines += [f"  {n} passed as {rule}" for rule, n in self._leniencies(backend).items()]
        return "\n".join(lines)

    def _title(self, backend: str) -> str:
        engine = self.engines[backend]
        return backend if engine == "native" else f"{backend} ({engine})"

    def _leniencies(self, backend: str) -> dict[str, int]:
        return dict(
            Counter(r.leniency for r in self.results if r.backend == backend and r.leniency)
        )

    def _by_operator(self, backend: str) -> dict[str, list[Result]]:
        groups = defaultdict(list)
        for result in self.results:
            if result.backend == backend:
                groups[result.operator].append(result)
        return dict(groups)


_LEGEND = """\
# Operators

Written by `offramp conform --all --table`. A cell counts the samples that ran wholly on the
backend and were right, out of those that export and compute something. It is bold where that is
most of them.
Operators that no backend takes are left out: they run on `host` or in PyTorch."""


def _opinfo_count(operators: Iterable[str]) -> int:
    return sum(not name.startswith(OURS) for name in operators)


def _share(results: list[Result]) -> tuple[int, int]:
    counted = [
        result.outcome
        for result in results
        if result.outcome not in ("no-op", "unexportable") and AFTER_CONV not in result.sample
    ]
    return counted.count("delegated"), len(counted)


def _is_delegated(results: list[Result]) -> bool:
    delegated, total = _share(results)
    return 2 * delegated > total


def _cell(results: list[Result]) -> str:
    delegated, total = _share(results)
    share = f"**{delegated}/{total}**" if _is_delegated(results) else f"{delegated}/{total}"
    faults = Counter(result.outcome for result in results if result.is_fault)
    parts = [share, *(f"{count} {outcome}" for outcome, count in faults.items())]
    return ", ".join(parts) if delegated or faults else ""


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
