"""The settings that compete, in the order in which they are tried."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from offramp._compiler.targets import Target
from offramp._errors import OfframpError
from offramp._ir.sources import without_folders
from offramp._ir.summary import Candidate
from offramp._plugin.backend import Scheme, Setting
from offramp._plugin.discovery import ConfiguredBackend
from offramp._tools.report.data import changed_options

# An op that may be further off than this is not computed in float32.
_FLOAT32_TOLERANCE = 1e-3


class Skipped(BaseException):
    """Ends an entry. It is no `Exception`, so that it is not blamed on a plugin or a metric."""


@dataclass(eq=False)
class Entry:
    """A backend with its options, and what is known of it so far. One with a reason is settled."""

    target: Target
    record: Candidate

    @property
    def scheme(self) -> Scheme | None:
        name = self.record.scheme
        return None if name is None else self.target.plugin.backend.schemes[name]

    def settle(self, status: str, reason: str = "") -> None:
        reason = " ".join(without_folders(reason).split())
        self.record = dataclasses.replace(self.record, status=status, reason=reason)


def entries_of(targets: Sequence[Target], has_budget: bool) -> list[Entry]:
    """Exact settings, then other float ones, then each scheme's, which share a calibration."""
    by_backend = [_entries(target, has_budget) for target in targets]
    entries = [entry for own in by_backend for entry in own]
    if all(entry.record.reason for entry in entries):
        reasons = "".join(f"\n  {e.record.label}: {e.record.reason}" for e in entries)
        raise OfframpError(
            "tune has nothing to try: it needs a vendor's backend that runs natively here. "
            f"`offramp backends` lists them{reasons}"
        )
    # Each backend's most promising scheme comes before any backend's second.
    ranked = (pair for own in by_backend for pair in enumerate(_schemes(own)))
    schemes = [None, *(scheme for _, scheme in sorted(ranked, key=lambda pair: pair[0]))]
    return sorted(entries, key=lambda e: (not e.record.exact, schemes.index(e.scheme)))


def _schemes(entries: Sequence[Entry]) -> list[Scheme]:
    return list(dict.fromkeys(entry.scheme for entry in entries if entry.scheme))


def _entries(given: Target, has_budget: bool) -> list[Entry]:
    def left_out(status: str, reason: str) -> list[Entry]:
        entry = Entry(given, Candidate(backend=given.name, options=_changed(given)))
        entry.settle(status, reason)
        return [entry]

    try:
        here = given.plugin.availability()
        if not here.native:
            only = f", and its {here.stand_in} does not compete" if here.stand_in else ""
            return left_out("skipped", f"its engine does not run here{only}. {here.reason}")
        entries = {e.record.label: e for e in (_entry(given, s) for s in _settings(given))}
    except OfframpError as error:
        return left_out("failed", str(error))
    if allowed := [entry for entry in entries.values() if has_budget or entry.record.exact]:
        return allowed
    return left_out("skipped", "it has no exact setting, so it needs max_error or a metric")


def _settings(given: Target) -> list[Setting]:
    declared = given.plugin.settings()
    if declared is not None:
        return declared
    default = Target(given.plugin, given.plugin.options({}))
    exact = default.tolerance < _FLOAT32_TOLERANCE and default.max_magnitude is None
    return [Setting(exact=exact), *(Setting(scheme=name) for name in given.plugin.backend.schemes)]


def _entry(given: Target, setting: Setting) -> Entry:
    """The user's options override the setting's, and may make it inexact."""
    plugin = given.plugin
    declared = Target(plugin, plugin.options(setting.options))
    target = Target(plugin, plugin.options({**setting.options, **_changed(given)}))
    exact = (
        setting.exact
        and target.tolerance <= declared.tolerance
        and target.max_magnitude == declared.max_magnitude
    )
    options = _changed(target)
    return Entry(
        target, Candidate(backend=given.name, options=options, scheme=setting.scheme, exact=exact)
    )


def _changed(target: Target) -> dict[str, bool | int | float | str | None]:
    return changed_options(ConfiguredBackend(target.name, target.options))
