"""A hardware report's Markdown. Text from a plugin or an engine is scrubbed, and set as code."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offramp._plugin import discovery
from offramp._plugin.discovery import ConfiguredBackend
from offramp._plugin.run_options import RunOptions
from offramp.testing._privacy import scrub, scrub_setting
from offramp.testing._results import GRID, MODEL, OURS, PROBE, QUANTIZED, SCENARIO, Result
from offramp.testing._script import rerun_script

# A GitHub issue holds 65,536 characters. The rest is for the user's own words.
_MAX_BYTES = 60_000
_MAX_FAILURES = 20
_MAX_SCRIPT = 5000
_MAX_MESSAGE = 1500
_MAX_CELL = 300
_MAX_FACTS = 30
_MAX_REFUSALS = 12
_MAX_NAMES = 40
_COLUMNS = ("delegated", "refused", "wrong", "crashed")
# An operator is in the first group whose prefix it has.
_GROUPS = {
    f"{MODEL}minimal": "Engine start",
    f"{MODEL}saved": "Save and load",
    MODEL: "Whole models",
    QUANTIZED: "Quantized",
    f"{SCENARIO}dynamic": "Dynamic shapes",
    f"{SCENARIO}state": "State",
    SCENARIO: "Other scenarios",
    GRID: "Operators",
    PROBE: "The plugin's probes",
    "": "OpInfo operators",
}


@dataclass(kw_only=True)
class Record:
    """What is known so far. `reason` says why the real engine is not the one that runs."""

    backend: str
    facts: dict[str, str]
    plugin_facts: dict[str, str] = field(default_factory=dict)
    backend_with_options: ConfiguredBackend | None = None
    run_options: RunOptions = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    engine: str = ""
    reason: str = ""
    start_error: str = ""
    unfinished: str = ""
    operators: Sequence[str] = ()
    results: dict[str, list[Result]] = field(default_factory=dict)

    def samples(self) -> list[Result]:
        return [result for name in self.operators for result in self.results.get(name, ())]


def markdown(record: Record) -> str:
    """The whole report. Failures get the room that the other sections leave."""
    head = [f"# Offramp hardware report: {record.backend}", *_verdict(record), *_machine(record)]
    head += _counts(record)
    tail = list(_refusals(record))
    failures, blocks = _distinct_failures(record), []
    room = _MAX_BYTES - len("\n\n".join([*head, *tail]).encode()) - 2 * _MAX_MESSAGE
    for number, faults in enumerate(failures[:_MAX_FAILURES], 1):
        block = _failure(record, number, faults)
        room -= len(block.encode()) + 2
        if room < 0:
            break
        blocks.append(block)
    if left_out := [fault for faults in failures[len(blocks) :] for fault in faults]:
        blocks.append(
            f"There is no room for the failures of {_operators(left_out)}. "
            "To report one, add `--op NAME` to the command."
        )
    return "\n\n".join([*head, *(["## Failures"] if blocks else []), *blocks, *tail]) + "\n"


def _verdict(record: Record) -> Iterator[str]:
    samples = record.samples()
    counts = Counter(result.outcome for result in samples)
    failed, stand_in = counts["wrong"] + counts["crashed"], record.engine not in ("", "native")
    if stand_in:
        kind = record.engine.upper()
        yield f"**{kind}: this run did not use the hardware.** The real engine did not start:"
        yield _block(record.reason or "The plugin gives no reason.")
    if record.start_error:
        yield f"**THE {record.engine.upper() if stand_in else 'ENGINE'} DID NOT START.**"
        yield _block(record.start_error)
    elif not counts["delegated"] + failed:
        yield "**NOT TESTED: no sample ran wholly on this backend.**"
    elif not stand_in:
        yield "**REAL ENGINE: this run used no simulator or emulator.**"
    if record.engine == "native" and record.reason:  # It may run here, yet have no compiler.
        yield "The plugin reports:"
        yield _block(record.reason)
    if record.unfinished:
        done = f": {len(record.results)} of {len(record.operators)} operators finished"
        yield f"**INCOMPLETE{done if record.operators else ''}.**"
        yield _block(record.unfinished)
    if samples:
        yield (
            f"**{failed} of {len(samples)} samples failed.** {counts['delegated']} ran wholly on "
            f"the {record.engine if stand_in else 'engine'} and match PyTorch."
        )


def _machine(record: Record) -> Iterator[str]:
    rows = [(label, _code(scrub(fact))) for label, fact in record.facts.items()]
    for label, fact in list(record.plugin_facts.items())[:_MAX_FACTS]:
        plain = re.sub(r"[^\w ()'./+,-]", "", scrub(label))[:60]
        rows.append((plain, _code(scrub_setting(label, fact))))
    for label, values in record.settings.items():
        text = ", ".join(f"{name}={scrub_setting(name, x)!r}" for name, x in values.items())
        rows.append((label, _code(text, _MAX_MESSAGE) if text else "none"))
    yield "## Machine"
    yield _table(("Item", "Value"), rows)


def _counts(record: Record) -> Iterator[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for result in record.samples():
        prefix = next(prefix for prefix in _GROUPS if result.operator.startswith(prefix))
        groups[prefix][result.outcome] += 1
    if not groups:
        return
    schemes = ", ".join([*discovery.plugin(record.backend).backend.schemes, "PT2E"])
    titles = _GROUPS | {QUANTIZED: f"Quantized ({schemes})"}
    rows = [
        (title, *map(str, (*(n[x] for x in _COLUMNS), n["no-op"] + n["unexportable"])))
        for prefix, title in titles.items()
        if (n := groups.get(prefix))
    ]
    yield "## Results"
    yield _table(("Samples", "Passed", "Fell back", "Wrong", "Crashed", "Skipped"), rows)
    yield (
        "Passed: wholly on the backend, and right. Fell back: partly or wholly elsewhere and "
        "right, or stopped by the range check. Skipped: nothing to compute, or PyTorch cannot "
        "export it."
    )
    if rules := Counter(result.leniency for result in record.samples() if result.leniency):
        counted = ", ".join(f"{n} as {rule}" for rule, n in rules.items())
        yield f"Outside the tolerance, but accepted by a rule in docs/conformance.md: {counted}."
    if any(result.outcome == "crashed" for result in record.samples()):
        yield "Once two samples of an operator have killed the process, the rest are not counted."


def _distinct_failures(record: Record) -> list[list[Result]]:
    """Each operator's faults, the one with the reproducer first. Equal crashes form one entry."""
    entries: dict[str, list[Result]] = defaultdict(list)
    for name in record.operators:
        faults = [result for result in record.results.get(name, ()) if result.is_fault]
        faults.sort(key=lambda fault: not fault.reproducer)
        if faults:
            crashed = faults[0].outcome == "crashed"
            entries[_without_numbers(faults[0].detail) if crashed else name] += faults
    return list(entries.values())


def _failure(record: Record, number: int, faults: list[Result]) -> str:
    first, *others = faults
    lines = [f"sample {first.sample}: {first.call[:_MAX_CELL]}", first.detail]
    parts = [f"### {number}. {_code(first.operator)}: {first.outcome}", _block("\n".join(lines))]
    if others:
        parts.append(f"{len(others)} more samples failed in {_operators(others)}, such as:")
        shown = [f"{x.operator} {x.sample}: {x.detail.splitlines()[0]}" for x in others[:3]]
        parts.append(_block("\n".join(scrub(line)[:_MAX_CELL] for line in shown)))
    script = _fenced(_reproducer(record, first), "python")
    return "\n\n".join([*parts, "<details><summary>Reproducer</summary>", script, "</details>"])


def _reproducer(record: Record, fault: Result) -> str:
    """Only its options can be private, and scrubbing the rest could break it."""
    backend = record.backend_with_options
    assert backend is not None
    script = fault.reproducer
    if not 0 < len(script) <= _MAX_SCRIPT:
        script = rerun_script(backend, record.run_options, fault.operator)
    given: Mapping[str, Any]
    for given in (dataclasses.asdict(backend.options), *record.run_options.values()):
        for name, value in given.items():
            public, before = scrub_setting(name, value), script
            for key in (f"{name}=", f"{name!r}: "):
                script = script.replace(f"{key}{value!r}", f"{key}{public!r}")
            if script != before:
                script = f"# The value of {name} is private: put in your own.\n{script}"
    return script.rstrip()


def _refusals(record: Record) -> Iterator[str]:
    """A compiler that fails on this machine makes nodes fall back, so no sample would show it."""
    reasons: dict[str, list[Result]] = defaultdict(list)
    for result in record.samples():
        if result.outcome == "refused":
            reasons[_without_numbers(result.detail.partition(": ")[2] or result.detail)] += [result]
    common = sorted(reasons.values(), key=len, reverse=True)[:_MAX_REFUSALS]
    rows = [(str(len(same)), _code(scrub(same[0].detail))) for same in common]
    if rows:
        yield "<details><summary>The most common reasons to fall back</summary>"
        yield _table(("Samples", "Reason"), rows)
        yield "</details>"


def _operators(faults: Sequence[Result]) -> str:
    names = sorted({fault.operator for fault in faults}, key=lambda n: (not n.startswith(OURS), n))
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(map(_code, names[:_MAX_NAMES])) + more


def _without_numbers(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d+", "", text)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def _cut(text: str, size: int) -> str:
    data = text.encode(errors="replace")
    return data[:size].decode(errors="ignore") + "..." * (len(data) > size)


def _code(text: str, size: int = _MAX_CELL) -> str:
    """Inline code, also for a table's cell. A backtick or a bar would end it."""
    plain = _cut(" ".join(text.split()), size).replace("`", "'").replace("|", "/")
    return f"`{plain}`" if plain else ""


def _block(message: str) -> str:
    return _fenced(_cut(scrub(message), _MAX_MESSAGE), "text")


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
