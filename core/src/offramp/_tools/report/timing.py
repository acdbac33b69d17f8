"""Profiles a call with timed copies of the program's runners, so other calls pay nothing."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offramp._ir.executable import Step
from offramp._plugin.delegate import DeviceBuffer, OpTime
from offramp._plugin.discovery import blame
from offramp._runtime.blocks import Runner, runner_for
from offramp._runtime.device_state import OnDevice
from offramp._runtime.variant import Variant
from offramp._tools.report.profile import Profile, Span

_MAX_SAMPLES = 9
_ENOUGH_SECONDS = 0.5


def profile_call(variant: Variant, arrays: Sequence[Any], sizes: Mapping[str, int]) -> Profile:
    """The caller holds the session's lock. No call's update of the state is committed."""
    executable, session = variant.executable, variant.session
    # An engine may overwrite its state, which is then uploaded again before the next call.
    session.device.back_up(executable.state)

    def call(run: Runner) -> tuple[float, float]:
        try:
            own = [
                item if isinstance(item, DeviceBuffer | OnDevice) else copy.copy(item)
                for item in (*arrays, *variant.state_inputs())
            ]
            start = time.perf_counter()
            run(own, sizes)
            return start, time.perf_counter() - start
        finally:
            session.device.end()

    spans: list[Span] = []
    operators: list[tuple[int, Sequence[OpTime]]] = []

    def timed(step: Step) -> Runner:
        run = session.open_step(step)

        def run_timed(inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
            start = time.perf_counter()
            outputs = run(inputs, sizes)
            spans.append(Span(step.partition, start, time.perf_counter() - start))
            return outputs

        return run_timed

    def with_op_times(step: Step) -> Runner:
        run = session.open_step(step)

        def run_and_profile(inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
            before = [  # A cache may be updated in place.
                session.device.contents(x, value) if isinstance(x, DeviceBuffer) else copy.copy(x)
                for x, value in zip(inputs, step.inputs, strict=True)
            ]
            outputs = run(inputs, sizes)
            # An engine is not called for an empty batch.
            if any(getattr(output, "size", 1) for output in outputs):
                with blame(step.package, f"profiling partition {step.partition}"):
                    times = session.adapter(step).profile(before, sizes)
                    own = [OpTime(type=t.type, origin=t.origin, seconds=t.seconds) for t in times]
                operators.append((step.partition, own))
            return outputs

        return run_and_profile

    # The first call is a warm-up. Partitions are timed apart from operators, since an engine
    # that times its operators runs slower.
    call(session.runner(executable.main))
    run = runner_for(executable.main, timed)
    (start, seconds), spans = _median(lambda: call(run), spans)
    run = runner_for(executable.main, with_op_times)
    _, operators = _median(lambda: call(run), operators)
    spans = [span._replace(start=span.start - start) for span in spans]
    return Profile(executable.summary, seconds, spans, operators)


def _median(
    call: Callable[[], tuple[float, float]], records: list[Any]
) -> tuple[tuple[float, float], list[Any]]:
    """The start and length of the median of several calls, and what it added to `records`."""
    samples: list[tuple[tuple[float, float], list[Any]]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while not samples or (len(samples) < _MAX_SAMPLES and time.perf_counter() < deadline):
        records.clear()
        samples.append((call(), records.copy()))
    samples.sort(key=lambda sample: sample[0][1])
    return samples[(len(samples) - 1) // 2]
