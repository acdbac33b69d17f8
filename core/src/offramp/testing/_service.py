"""The requests that a worker process serves. A backend travels as its name and settings."""

import functools
import logging
import warnings
from typing import Any, TypeAlias

import torch
import torch.fx.config

from offramp._plugin import run_options
from offramp._plugin.discovery import backend
from offramp.testing import _catalog, _reproducer
from offramp.testing._grids.groups import BY_SCHEME
from offramp.testing._quantized import QuantizedTrial
from offramp.testing._results import QUANTIZED, SCENARIO
from offramp.testing._sample import Sample
from offramp.testing._scenario_trial import ScenarioTrial
from offramp.testing._trial import Trial, Unexportable

Spec: TypeAlias = tuple[str, dict[str, Any], run_options.RunOptions]

_samples = functools.lru_cache(1)(_catalog.samples_of)


@functools.lru_cache(64)
def _trial(operator: str, names: tuple[str, ...]) -> Trial:
    samples = [_samples(operator)[name] for name in names]
    if operator.startswith(QUANTIZED):
        return QuantizedTrial(samples, operator.removeprefix(QUANTIZED) in BY_SCHEME)
    return ScenarioTrial(samples) if operator.startswith(SCENARIO) else Trial(samples)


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
        findings = _trial(operator, names).run(backend(spec[0], **spec[1]))
    return [tuple(found) for found in findings]


def reproduce(operator: str, names: tuple[str, ...], spec: Spec) -> str:
    chosen, trial = backend(spec[0], **spec[1]), _trial(operator, names)
    script = _reproducer.script(trial, chosen) if type(trial) is Trial else ""
    return script or _reproducer.rerun_script(chosen, operator)
