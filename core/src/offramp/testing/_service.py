"""The requests that a worker process serves. A backend travels as its name and settings."""

import functools
import logging
import warnings
from typing import Any, TypeAlias

import torch
import torch.fx.config

from offramp._errors import OfframpError
from offramp._plugin import run_options
from offramp._plugin.discovery import backend
from offramp.testing import _catalog, _reproducer
from offramp.testing._grids.groups import BY_SCHEME
from offramp.testing._machine import engine_and_reason
from offramp.testing._quantized import QuantizedTrial
from offramp.testing._results import MODEL, PROBE, QUANTIZED, SCENARIO
from offramp.testing._sample import Sample
from offramp.testing._scenario_trial import SavedTrial, ScenarioTrial
from offramp.testing._script import rerun_script
from offramp.testing._trial import Trial, Unexportable

# A backend's name, its options, the run options, and the engine that the run reports.
Spec: TypeAlias = tuple[str, dict[str, Any], run_options.RunOptions, str]

_samples = functools.lru_cache(1)(_catalog.samples_of)


@functools.lru_cache(64)
def _trial(operator: str, names: tuple[str, ...]) -> Trial:
    samples = [_samples(operator)[name] for name in names]
    if operator.startswith(QUANTIZED):
        return QuantizedTrial(samples, operator.removeprefix(QUANTIZED) in BY_SCHEME)
    if operator == f"{MODEL}saved":
        return SavedTrial(samples)
    is_scenario = operator.startswith((SCENARIO, MODEL, PROBE))
    return ScenarioTrial(samples) if is_scenario else Trial(samples)


@functools.cache
def start(with_opinfo: bool) -> None:
    """Set the process up and do the slow imports, outside any request's time limit."""
    warnings.simplefilter("ignore")
    logging.disable()
    # Source lines would all be the kit's own, and they take a good part of an export's time.
    torch.fx.config.do_not_emit_stack_traces = True
    torch.set_num_threads(1)
    if with_opinfo:
        _catalog.opinfos()
    # The first export imports much of PyTorch's compiler.
    Trial([Sample(torch.neg, (torch.ones(1),))])


operators = _catalog.operator_names


def samples(operator: str) -> dict[str, tuple[str, int]]:
    """Each sample's description, and its number of elements."""
    return {
        name: (str(sample), sum(x.numel() for x in sample.tensors()))
        for name, sample in _samples(operator).items()
    }


def export(operator: str, names: tuple[str, ...]) -> str:
    """Why the samples do not export as one module. Empty if they do."""
    try:
        _trial(operator, names)
    except Unexportable as error:
        return str(error)
    return ""


def run(operator: str, names: tuple[str, ...], spec: Spec) -> list[tuple[str, ...]]:
    with run_options.using(spec[2]):
        # A crash may take the driver with it, and the simulator must not pass for the engine.
        engine, reason = engine_and_reason(spec[0])
        if engine != spec[3]:
            raise OfframpError(f"{spec[0]} changed from {spec[3]} to {engine} in the run: {reason}")
        findings = _trial(operator, names).run(backend(spec[0], **spec[1]))
    return [tuple(found) for found in findings]


def reproduce(operator: str, names: tuple[str, ...], spec: Spec) -> str:
    chosen, trial = backend(spec[0], **spec[1]), _trial(operator, names)
    script = _reproducer.script(trial, chosen, spec[2]) if type(trial) is Trial else ""
    return script or rerun_script(chosen, spec[2], operator)
