"""Chooses operators, and distributes them among worker processes."""

import contextlib
import dataclasses
import difflib
import fnmatch
import math
import os
import queue
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from offramp._errors import OfframpError
from offramp._plugin import discovery
from offramp._plugin import run_options as in_effect
from offramp._plugin.discovery import ConfiguredBackend
from offramp.testing._journal import Journal
from offramp.testing._machine import engine_and_reason
from offramp.testing._operator import Limit, OperatorRun
from offramp.testing._results import OURS, PROBE, Report, Result
from offramp.testing._worker import Worker, borrow

# The operators of a quick run. OpInfo's take seconds to import, and minutes to run.
QUICK = tuple(f"{prefix}*" for prefix in OURS if prefix != PROBE)


def operators(*patterns: str, pick: int | None = None, seed: int = 0) -> list[str]:
    """The names that match any of the shell-style `patterns`; with none, all.

    An op view's grid is named like "view.Conv", a scenario like "scenario.state", and an OpInfo
    operator like "nn.functional.gelu". `pick` keeps that many, chosen by `seed`. A plugin's probes,
    such as "probe.acme", match only a pattern that starts with "probe.".
    """
    require_positive(pick=pick)
    with_opinfo = not patterns or _needs_opinfo(patterns)
    with borrow(with_opinfo) as worker:
        known: list[str] = worker.call("operators", with_opinfo)
    for pattern in patterns:
        if pattern.startswith(PROBE):
            wanted = fnmatch.filter(discovery.names(), pattern.removeprefix(PROBE))
            known += [name for name in probes(wanted) if name not in known]
    matched: set[str] = set()
    for pattern in patterns or ["*"]:
        names = [name for name in known if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            close = [name for name in known if name.endswith(f".{pattern}")]
            close = close or difflib.get_close_matches(pattern, known)
            hint = (
                f"did you mean {' or '.join(close)}?" if close else "see `offramp conform --list`"
            )
            raise OfframpError(f"no operator matches {pattern!r}; {hint}")
        matched.update(names)
    if pick is not None and pick < len(matched):
        matched = set(random.Random(seed).sample(sorted(matched), pick))
    return [name for name in known if name in matched]


_matching = operators


def probes(backends: Iterable[str]) -> list[str]:
    """The operator that holds each backend's probes, if it has any."""
    return [PROBE + b for b in backends if discovery.plugin(b).hook.offramp_probes.get_hookimpls()]


@contextlib.contextmanager
def run_options(options: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Use these run options, written as for `offramp.load(options=...)`, within the block."""
    with in_effect.using(discovery.checked_run_options(options)):
        yield


def conform(
    backends: str | ConfiguredBackend | Sequence[str | ConfiguredBackend],
    operators: Sequence[str] | None = None,
    *,
    quick: bool = False,
    samples: int | None = None,
    seed: int = 0,
    jobs: int = 1,
    timeout: float = 120,
    results: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Run operators on each backend, in worker processes, and compare with eager PyTorch.

    A backend whose engine is not on this machine runs on its simulator or emulator, and the
    report says so.

    Args:
        backends: One or several names, or results of `offramp.backend`. Each is tested alone.
        operators: Names or patterns, as for `operators()`. None is all.
        quick: Run what `offramp conform` does by default, in about a minute: every scenario, model
            and probe, a few samples of each grid, and of OpInfo only what `operators` names.
        samples: The most samples of one operator, chosen by `seed`. None is all.
        jobs: The number of worker processes.
        timeout: The seconds after which lowering and running one model counts as crashed.
        results: A file that each operator's results are appended to as it finishes.
        resume: Take from that file the operators that passed with these settings.
        progress: Called with each operator's name as it finishes.
    """
    several = isinstance(backends, Sequence) and not isinstance(backends, str)
    sweep = Sweep(
        [configured(b) for b in (backends if several else [backends])],  # type: ignore[arg-type,union-attr]
        quick=quick,
        samples=samples,
        seed=seed,
        jobs=jobs,
        timeout=timeout,
        results=results,
        resume=resume,
    )
    engines = {backend.name: engine_and_reason(backend.name)[0] for backend in sweep.backends}
    if operators is None:
        operators = [*(QUICK if quick else ["*"]), *probes(engines)]
    patterns = [operators] if isinstance(operators, str) else operators
    if not patterns:
        raise OfframpError("operators is empty, so nothing would be tested; pass None for all")
    return sweep.run(engines, _matching(*patterns), lambda name, _: progress and progress(name))


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The checked settings of a run, as `conform` describes them."""

    backends: Sequence[ConfiguredBackend]
    _: dataclasses.KW_ONLY
    quick: bool
    samples: int | None
    seed: int
    jobs: int
    timeout: float
    results: str | os.PathLike[str] | None
    resume: bool
    max_deaths: float = math.inf

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, jobs=self.jobs, timeout=self.timeout)
        if self.quick and self.samples is not None:
            raise OfframpError("a quick run chooses its own samples; leave out quick or samples")
        if self.resume and self.results is None:
            raise OfframpError("resuming needs the results file of the earlier run")
        if not self.backends or len({b.name for b in self.backends}) < len(self.backends):
            raise OfframpError("name at least one backend, and each only once")

    @property
    def limit(self) -> Limit:
        return "quick" if self.quick else self.samples

    def run(
        self,
        engines: Mapping[str, str],
        names: Sequence[str],
        finished: Callable[[str, dict[str, list[Result]]], object],
    ) -> Report:
        """Call `finished` with each operator and its results by backend. It may raise to stop."""
        settings = {
            b.name: [engines[b.name], dataclasses.asdict(b.options), self.limit, self.seed]
            for b in self.backends
        }
        journal = None if self.results is None else Journal(Path(self.results), settings)
        options = dict(in_effect.current())
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        found = {
            name: {
                backend: kept
                for backend in engines
                if self.resume and journal and (kept := journal.passed(backend, name)) is not None
            }
            for name in names
        }

        def run(name: str) -> dict[str, list[Result]]:
            # Among several backends, probes are for the one that wrote them.
            wanted = [b for b in self.backends if name == PROBE + b.name] or self.backends
            missing = [backend for backend in wanted if backend.name not in found[name]]
            if not missing:
                return {}
            worker = idle.get()
            try:
                how = self.limit, self.seed, self.timeout, options, engines, self.max_deaths
                return OperatorRun(worker, name, *how).results(missing)
            finally:
                idle.put(worker)

        # On an error the workers end first, which frees the threads that wait for them.
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(self.jobs)
            stack.callback(pool.shutdown, cancel_futures=True)
            for _ in range(min(self.jobs, len(names))):
                idle.put(stack.enter_context(borrow(_needs_opinfo(names))))
            tasks = {pool.submit(run, name): name for name in names}
            for task in as_completed(tasks):
                name = tasks[task]
                for backend, results in task.result().items():
                    found[name][backend] = results
                    if journal:
                        journal.add(backend, name, results)
                finished(name, found[name])
        ordered = tuple(r for b in engines for name in names for r in found[name].get(b, ()))
        return Report(engines=engines, results=ordered)


def assert_conforms(
    backend: str | ConfiguredBackend, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Result:
    """Test one call of a function or a module as the kit tests a sample, but in this process.

    Tensors among the arguments are inputs, and `nn.Parameter`s constants. Raises `AssertionError`
    if the call is wrong, crashes or does not export. The result's `outcome` says whether it was
    delegated.
    """
    from offramp.testing._sample import Sample
    from offramp.testing._trial import Trial, Unexportable

    chosen = configured(backend)
    engine_and_reason(chosen.name)
    sample = Sample(function, args, kwargs)
    try:
        (finding,) = Trial([sample]).run(chosen)
    except Unexportable as error:
        raise AssertionError(f"the call does not export: {error}") from error
    name = getattr(function, "__name__", type(function).__name__)
    result = Result(
        backend=chosen.name, operator=name, sample="0", call=str(sample), **finding._asdict()
    )
    if result.is_fault or result.outcome == "unexportable":
        raise AssertionError(str(result))
    return result


def configured(backend: str | ConfiguredBackend) -> ConfiguredBackend:
    if not isinstance(backend, str | ConfiguredBackend):
        raise OfframpError(f"a backend is a name or a result of offramp.backend, not {backend!r}")
    return discovery.backend(backend) if isinstance(backend, str) else backend


def _needs_opinfo(patterns: Iterable[str]) -> bool:
    return not all(pattern.startswith(OURS) for pattern in patterns)


def require_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < 1e9:
            raise OfframpError(f"{name} must be above 0 and below 1e9, not {number}")
