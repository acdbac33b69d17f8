"""Tries each entry in turn, and keeps the fastest program that holds the budget."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence

from offramp import _progress
from offramp._compiler.importer.model import Model
from offramp._compiler.link import steps
from offramp._compiler.options import Options
from offramp._compiler.pipeline import build_program, partition_all
from offramp._compiler.targets import Target
from offramp._errors import OfframpError
from offramp._ir.executable import Executable
from offramp._ir.summary import TuningReport
from offramp._plugin.delegate import Delegate
from offramp._plugin.discovery import Plugin
from offramp._runtime.instance import Instance
from offramp._tools.machine import cpu_name
from offramp._tools.report.tuning import figures, table
from offramp._tools.tune import timing
from offramp._tools.tune.budget import Budget
from offramp._tools.tune.entries import Entry, Skipped
from offramp._tools.tune.graphs import Graphs
from offramp._tools.tune.probe import Probe
from offramp._tools.tune.quantized import Calibrated
from offramp._tools.tune.search import Search
from offramp._tools.tune.standings import Standings, Trial

# The seconds that a child process gets while no time limit applies: without a limit, and at least
# with one. The most is what a pipe can wait.
_PATIENCE, _MIN_PATIENCE, _MAX_PATIENCE = 600.0, 60.0, 1e6


class Tuner:
    def __init__(
        self,
        models: Sequence[Model],
        options: Options,
        threads: int,
        verify: bool | None,
        deadline: float | None,
    ) -> None:
        self._options, self._threads = options, threads
        self._verify, self._deadline = verify, deadline
        self._graphs = Graphs(models, options)
        self._budget = Budget(self._graphs, options)
        self._standings = Standings(self._budget.timed)
        self._probe = Probe(self._budget.timed, threads, self._timeout)
        # The current scheme's calibration, with what it was made for.
        self._calibrated: tuple[object, Calibrated] | None = None
        self._sensitivities: dict[Hashable, float] = {}
        # The error bound of each backend and options in float.
        self._floors: dict[str, float] = {}

    def run(self, entries: Sequence[Entry]) -> tuple[list[Executable], TuningReport]:
        standings, waiting = self._standings, [e for e in entries if not e.record.reason]
        with contextlib.ExitStack() as stack:
            stack.callback(standings.close)
            stack.callback(self._probe.close)
            stack.callback(steps.compiler.reset, steps.compiler.set(self._compile))
            for number, entry in enumerate(waiting, 1):
                _progress.say(f"Tuning {number}/{len(waiting)}: {entry.record.label}")
                self._settle(entry, entries)
                standings.update(entries)
                _progress.say(f"  {figures(entry.record)}")
        report = TuningReport(
            candidates=tuple(entry.record for entry in entries),
            cpu=cpu_name(),
            threads=self._threads,
            max_error=self._options.max_error,
            max_drop=self._options.max_drop,
            float_score=self._budget.float_score,
        )
        if standings.contenders:
            return standings.contenders[-1].executables, report
        problem = "every candidate failed"
        if any(each.status == "over_budget" for each in report.candidates):
            problem = "no candidate holds the budget. Raise it, or list a float32 backend"
            if self._options.max_error is None and not self._options.metric:
                problem = "no candidate is exact on this model. Set max_error to allow an error"
        raise OfframpError("\n".join([f"tune: {problem}", *table(report, whole_reasons=True)]))

    def _settle(self, entry: Entry, entries: Sequence[Entry]) -> None:
        """As in `lower`, the other backends get what this one refuses, with an exact setting."""
        usable = ("chosen", "tied", "slower")
        others = {
            other.target.name: other.target
            for other in reversed(entries)
            if other.record.exact and (other.record.status in usable or not other.record.reason)
        }
        others.pop(entry.target.name, None)
        followers = [others[t.name] for t in self._options.vendors if t.name in others]
        followers = [target for target in followers if not target.plugin.backend.standby]
        # A backend that has not run yet may be the one at fault.
        untried = {e.target for e in entries if e.record.status == "skipped"}
        proven = [target for target in followers if target not in untried]
        for attempt in [followers] if proven == followers else [followers, proven]:
            try:
                with _progress.checking(self._check_time):
                    self._check_time()
                    self._try(entry, self._options_for(entry, attempt))
            except Skipped as skipped:
                entry.settle("skipped", str(skipped))
            except Exception as error:
                kind = "" if isinstance(error, OfframpError) else f"{type(error).__name__}: "
                entry.settle("failed", f"{kind}{error}")
            if entry.record.status not in ("failed", "over_budget"):
                return

    def _options_for(self, entry: Entry, followers: Sequence[Target]) -> Options:
        vendors = {target.name: target for target in (entry.target, *followers)}
        place = [
            (selector, vendors.setdefault(target.name, target) if target.is_vendor else target)
            for selector, target in self._options.place
        ]
        return dataclasses.replace(
            self._options, vendors=[*vendors.values()], place=place, quantize=entry.record.scheme
        )

    def _check_time(self) -> None:
        """The limit counts only once there is a program to return."""
        if self._deadline is None or not self._standings.contenders:
            return
        if timing.clock() >= self._deadline:
            raise Skipped("the time limit was reached")

    def _timeout(self) -> float:
        if self._deadline is None:
            return _PATIENCE
        least = 0 if self._standings.contenders else _MIN_PATIENCE
        return min(max(self._deadline - timing.clock(), least), _MAX_PATIENCE)

    def _compile(self, plugin: Plugin, delegate: Delegate) -> object:
        """A hook that raises in the child is called again here, for its error."""
        return self._probe.compile(plugin, delegate) or steps.compile_here(plugin, delegate)

    def _try(self, entry: Entry, options: Options) -> None:
        standings = self._standings
        models = self._graphs.optimized(options)
        calibrated = self._calibrate(entry, models, options) if entry.scheme else None

        def build(kept: int) -> Trial:
            self._check_time()
            return self._trial(entry, options, calibrated, kept)

        search, stopped = Search(build(0), build, standings), ""
        in_float = dataclasses.replace(entry.record, scheme=None).label
        floor = self._floors.get(in_float, 0.0)
        can_hold = floor <= self._budget.max_error
        try:
            if not calibrated:
                self._floors[in_float] = search.best.accuracy.bound
            elif search.best.miss and can_hold and not standings.is_too_slow(search.best):
                try:
                    search.run(calibrated, self._budget, floor)
                except Skipped as skipped:
                    stopped = str(skipped)
                if not search.best.miss:
                    calibrated.require_4_bits(search.best.kept)
            is_too_slow = standings.is_too_slow(search.best)
        except BaseException:
            search.best.close()
            raise
        trial = search.best
        standings.enter(trial)
        if trial.miss and stopped:
            entry.settle("skipped", f"{trial.miss}, and {stopped} while keeping layers in float")
        elif trial.miss:
            entry.settle("over_budget", trial.miss + ", and it is slower" * is_too_slow)

    def _calibrate(self, entry: Entry, models: Sequence[Model], options: Options) -> Calibrated:
        # With `place`, which layers stay in float depends on the scheme's name and backend.
        key = (
            entry.scheme,
            id(models),
            bool(options.place) and (entry.target.name, options.quantize),
        )
        if self._calibrated is None or self._calibrated[0] != key:
            self._calibrated = None
            self._calibrated = key, Calibrated(models, options, self._budget, self._sensitivities)
        return self._calibrated[1]

    def _trial(
        self, entry: Entry, options: Options, calibrated: Calibrated | None, kept: int
    ) -> Trial:
        budget, exact = self._budget, entry.record.exact
        outcome = calibrated.outcome(options) if calibrated else None
        in_float = calibrated.kept(kept) if calibrated else []
        models = outcome.models(in_float) if outcome else self._graphs.optimized(options)
        executables = self._build(models, options, is_first=not kept)
        instance = Instance(executables, self._threads, False)
        try:
            accuracy = budget.accuracy(executables, instance)
            miss = budget.error_miss(accuracy, exact)
            # A metric can be slow, so a search asks it only where the error holds.
            unwanted = accuracy.is_broken or (miss and kept)
            score = None if unwanted else budget.score(instance)
        except BaseException:
            instance.session.close()
            raise
        miss = miss or budget.score_miss(score, exact)
        if outcome and not miss:
            for i, each in enumerate(executables):
                error = accuracy.of_method(each.method)
                report = outcome.report(each.method, in_float, error, score, budget.float_score)
                summary = dataclasses.replace(each.summary, quantization=report)
                executables[i] = dataclasses.replace(each, summary=summary)
        return Trial(entry, executables, instance, accuracy, score, miss, kept)

    def _build(self, models: Sequence[Model], options: Options, is_first: bool) -> list[Executable]:
        """An entry's first program runs in a child process before it runs in this one."""
        plan = partition_all(models, options)
        used = {
            part.target.name: part.target for v in plan.variants for part in v.region.partitions()
        }
        vendors = [target for target in used.values() if target.is_vendor]
        # If no backend takes a node, every entry gives the same program, and one is enough.
        is_unused = not options.place and options.vendors[0].name not in used
        if is_unused and (vendors or self._standings.contenders):
            raise Skipped("it takes no node of the model")
        verifies = self._verify
        if verifies is None:
            verifies = any(target.plugin.backend.verify for target in vendors)
        if not is_first:
            return build_program(plan, self._verify)[1]
        # Verification runs the engines here, so it waits until they have not crashed.
        try:
            plan, executables = build_program(plan, False)
            self._check_time()
            self._probe.run(executables)
        except OfframpError:
            self._check_time()  # The child may have been stopped at the limit.
            raise
        return build_program(plan, self._verify)[1] if verifies else executables
