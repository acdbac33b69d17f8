"""What a section is given, what it returns, and how that reads as Markdown."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.cache import Cache


@dataclass(frozen=True)
class Run:
    """What the command line chose."""

    cache: Cache
    models: list[str]
    engines: list[str]
    backends: list[str]
    threads: list[int]
    rounds: int


@dataclass(frozen=True)
class Target:
    goal: str
    measured: float
    met: bool


def at_most(goal: str, measured: float, limit: float) -> Target:
    return Target(f"{goal}: at most {limit:g}", measured, measured <= limit)


def at_least(goal: str, measured: float, limit: float) -> Target:
    return Target(f"{goal}: at least {limit:g}", measured, measured >= limit)


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    rows: list[dict[str, Any]]
    targets: list[Target] = field(default_factory=list)

    def markdown(self) -> str:
        parts = [f"## {self.title}", self.method, grid(self.rows)]
        if self.targets:
            rows = [{"target": t.goal, "measured": t.measured, "met": t.met} for t in self.targets]
            parts.append(grid(rows))
        return "\n\n".join(parts)


def grid(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
