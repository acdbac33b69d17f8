"""Chooses operators, and distributes them among worker processes."""

import contextlib
import dataclasses
import difflib
import fnmatch
import os
import queue
import random
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from offramp._errors import OfframpError
from offramp._plugin import discovery, run_options
from offramp._plugin.discovery import ConfiguredBackend
from offramp.testing._journal import Journal
from offramp.testing._operator import Limit, OperatorRun
from offramp.testing._results import OURS, Report, Result
from offramp.testing._worker import Worker, borrow

# The operators of a quick run. OpInfo's take seconds to import, and minutes to run.
QUICK = tuple(f"{prefix}*" for prefix in OURS)


def operators(*patterns: str, pick: int | None = None, seed: int = 0) -> list[str]:
    """The names that match any of the shell-style `patterns`; with none, all.

    An op view's grid is named like "view.Conv", a scenario like "scenario.state", and an OpInfo
    operator like "nn.functional.gelu". `pick` keeps that many, chosen by `seed`.
    """
    _require_positive(pick=pick)
    with_opinfo = not patterns or _needs_opinfo(patterns)
    with borrow(with_opinfo) as worker:
        known: list[str] = worker.call("operators", with_opinfo)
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
        quick: Run what `offramp conform` does by default, in about a minute: every scenario, a few
            samples of each grid, and of OpInfo only what `operators` names.
        samples: The most samples of one operator, chosen by `seed`. None is all.
        jobs: The number of worker processes.
        timeout: The seconds after which lowering and running one model counts as crashed.
        results: A file that each operator's results are appended to as it finishes.
        resume: Take from that file the operators that passed with these settings.
        progress: Called with each operator's name as it finishes.
    """
    _require_positive(samples=samples, jobs=jobs, timeout=timeout)
    if quick and samples is not None:
        raise OfframpError("a quick run chooses its own samples; leave out quick or samples")
    limit: Limit = "quick" if quick else samples
    if resume and results is None:
        raise OfframpError("resuming needs the results file of the earlier run")
    several = isinstance(backends, Sequence) and not isinstance(backends, str)
    chosen = [configured(b) for b in (backends if several else [backends])]  # type: ignore[arg-type,union-attr]
    engines = {backend.name: engine(backend.name) for backend in chosen}
    if not chosen or len(engines) < len(chosen):
        raise OfframpError("name at least one backend, and each only once")
    settings = {
        b.name: [engines[b.name], dataclasses.asdict(b.options), limit, seed] for b in chosen
    }
    journal = None if results is None else Journal(Path(results), settings)
    if operators is None:
        operators = QUICK if quick else ["*"]
    patterns = [operators] if isinstance(operators, str) else operators
    if not patterns:
        raise OfframpError("operators is empty, so nothing would be tested; pass None for all")
    names = _matching(*patterns)
    in_effect = dict(run_options.current())
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run(name: str, missing: list[ConfiguredBackend]) -> dict[str, list[Result]]:
        if not missing:
            return {}
        worker = idle.get()
        try:
            return OperatorRun(worker, name, limit, seed, timeout, in_effect).results(missing)
        finally:
            idle.put(worker)

    found = {
        (backend, name): kept
        for backend in engines
        for name in names
        if resume and journal and (kept := journal.passed(backend, name)) is not None
    }
    # On an error the workers end first, which frees the threads that wait for them.
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        for _ in range(min(jobs, len(names))):
            idle.put(stack.enter_context(borrow(_needs_opinfo(patterns))))
        tasks = {
            pool.submit(run, name, [b for b in chosen if (b.name, name) not in found]): name
            for name in names
        }
        for task in as_completed(tasks):
            for backend, finished in task.result().items():
                found[backend, tasks[task]] = finished
                if journal:
                    journal.add(backend, tasks[task], finished)
            if progress:
                progress(tasks[task])
    ordered = tuple(result for b in engines for name in names for result in found[b, name])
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
    engine(chosen.name)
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


def engine(name: str) -> str:
    """What runs the backend here: "native", "simulator" or "emulator"."""
    here = discovery.plugin(name).availability()
    found = "native" if here.native else here.stand_in
    if found is None:
        raise OfframpError(f"backend {name!r} cannot run on this machine: {here.reason}")
    return found


def _needs_opinfo(patterns: Iterable[str]) -> bool:
    return not all(pattern.startswith(OURS) for pattern in patterns)


def _require_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < 1e9:
            raise OfframpError(f"{name} must be above 0 and below 1e9, not {number}")
