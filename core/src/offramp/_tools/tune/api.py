"""`tune`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from offramp._compiler.options import Options
from offramp._compiler.request import Request, forward_example
from offramp._compiler.targets import Backends, native_vendors, vendor_targets
from offramp._errors import OfframpError
from offramp._example import Example
from offramp._format.program import metadata_text
from offramp._plugin import run_options
from offramp._plugin.discovery import checked_run_options
from offramp._program import Program
from offramp._runtime.steps import check_threads, default_threads
from offramp._tools.tune import timing
from offramp._tools.tune.entries import entries_of
from offramp._tools.tune.tuner import Tuner


def tune(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    time_limit: float | None = None,
    backends: Backends = None,
    dynamic_shapes: Any = None,
    exclude_ops: Iterable[Any] = (),
    exclude_modules: Iterable[Any] = (),
    fallback: bool = True,
    methods: Mapping[str, Example] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    place: Mapping[Any, str] | None = None,
    keep_float: Iterable[Any] | None = None,
    threads: int | None = None,
    verify: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    quantize: None = None,
    simulate: bool = False,
) -> Program:
    """The fastest program on this machine that holds the budget.

    It tries the precisions and schemes that each native backend declares, and times them on the
    example inputs. With no budget, only exact settings compete. `program.plan.tuning` has every
    candidate's time, error and size. The arguments that are not listed here are `lower`'s.

    Args:
        calibration: Argument tuples of real inputs, which are read once. Errors are measured on
            them, and `max_error` needs them.
        max_error: A budget for the outputs' relative L2 error against PyTorch.
        metric: Scores something that is called like the model. Higher is better.
        max_drop: How far the score may fall below the model's.
        time_limit: After so many seconds, return the best program so far. The search goes on
            until there is one.
        backends: Those that compete. None means all that run natively here. Options that are set
            with `backend()` hold for each of that backend's candidates.
        threads: For the timing, and for the program.
        quantize: An error, since `tune` chooses the scheme.
        simulate: An error if True, since a simulator's times say nothing of the hardware.

    Raises:
        OfframpError: No candidate holds the budget. The message has each one's result.
    """
    started = timing.clock()
    if quantize is not None:
        raise OfframpError(
            f"tune chooses the scheme, so leave out quantize={quantize!r} and give a budget, such "
            "as max_error=0.02. To use that one scheme, call offramp.lower"
        )
    if simulate:
        raise OfframpError("tune times real engines, never simulators: leave out simulate=True")
    if time_limit is not None and (type(time_limit) not in (int, float) or not time_limit >= 0):
        raise OfframpError(f"time_limit must be a number of seconds from 0 up, not {time_limit!r}")
    if max_error is not None and calibration is None:
        raise OfframpError(
            "max_error needs an iterable of argument tuples, such as calibration=[(x1,), (x2,)], "
            "made of real inputs"
        )
    check_threads(threads)
    metadata_text(metadata or {})
    request = Request(
        model=model,
        forward=forward_example(args, kwargs, dynamic_shapes),
        methods=methods,
        backends=backends,
        sizes=sizes,
        exclude_ops=exclude_ops,
        exclude_modules=exclude_modules,
        place=place,
        fallback=fallback,
        calibration=calibration,
        keep_float=keep_float,
        max_error=max_error,
        metric=metric,
        max_drop=max_drop,
    )
    with run_options.using(checked_run_options(options)), torch.random.fork_rng(devices=[]):
        targets = vendor_targets(native_vendors() if backends is None else backends)
        entries = entries_of(targets, has_budget=max_error is not None or metric is not None)
        models, checked = request.imported(targets, Options.check_budget)
        deadline = None if time_limit is None else started + time_limit
        tuner = Tuner(models, checked, threads or default_threads(), verify, deadline)
        executables, report = tuner.run(entries)
        return Program(
            *(
                dataclasses.replace(each, summary=dataclasses.replace(each.summary, tuning=report))
                for each in executables
            ),
            threads=threads,
            metadata=metadata,
        )
