"""Opens the plugin's runtime adapter for a partition, and calls it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offramp._errors import EngineError, OfframpError, PluginError
from offramp._ir import data_sizes
from offramp._ir.executable import Step
from offramp._ir.values import Value, storage_dtype
from offramp._ir.weights import Weights
from offramp._plugin import discovery
from offramp._plugin.delegate import Delegate, DeviceBuffer, RunSettings, RuntimeAdapter
from offramp._plugin.discovery import Plugin, blame
from offramp._runtime.arrays import Boundary, empty
from offramp._runtime.device_state import overrides
from offramp._runtime.float_range import checked

MAX_THREADS = 1024
# Beyond this, the small operators of most models lose more to synchronization than they gain.
_MAX_DEFAULT_THREADS = 8


def check_threads(threads: int | None) -> None:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise OfframpError(f"threads must be None or an int from 1 to {MAX_THREADS}: {threads!r}")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    return min(usable_cpus(), _MAX_DEFAULT_THREADS)


def is_concurrent(backend: str) -> bool:
    """Whether replicas of its adapters may run at the same time."""
    try:
        plugin = discovery.plugin(backend)
        with blame(plugin.package, "loading its runtime"):
            return getattr(plugin.adapter(), "concurrent", False) is True
    except OfframpError:  # The call that needs this backend reports it.
        return False


def require_installed(step: Step) -> None:
    """Raises `PluginError` unless a plugin provides the step's backend. Imports none."""
    if step.backend not in discovery.names():
        raise PluginError(
            f"the program needs the backend {step.backend[:80]!r}, which is not installed. "
            f"Install the package {step.package[:80]!r} from its source, with `pip install "
            "DIRECTORY`; Offramp's own plugins are under plugins/ in its repository, not on PyPI. "
            f"The installed backends are {', '.join(discovery.names())}"
        )


def settings_for(
    plugin: Plugin,
    threads: int | None,
    simulate: bool,
    shared: dict[str, Any],
    common: dict[Any, Any] | None = None,
) -> RunSettings:
    """How a backend runs here: on its engine, else on its stand-in if `simulate` allows that."""
    here = plugin.availability()
    if not here.native and not (simulate and here.stand_in):
        reason = f": {here.reason.rstrip('.')}" if here.reason else ""
        offer = f". Pass simulate=True to run on its {here.stand_in}" if here.stand_in else ""
        raise EngineError(f"backend {plugin.name!r} cannot run on this machine{reason}{offer}")
    return RunSettings(
        threads=threads or default_threads(),
        simulate=not here.native,
        shared=shared,
        options=plugin.run_options(),
        common={} if common is None else common,
    )


def delegate_for(step: Step, weights: Weights) -> Delegate:
    """The step as its plugin sees it."""
    plugin = discovery.plugin(step.backend)
    if step.payload_version > plugin.backend.payload_version:
        raise PluginError(
            f"the program's {step.backend} payload has version {step.payload_version}, which is "
            f"newer than {plugin.package} {plugin.version} reads "
            f"({plugin.backend.payload_version}); upgrade that package"
        )
    with blame(plugin.package, "reading its options"):
        options = plugin.options(step.options)
    return Delegate(
        payload=step.payload,
        payload_version=step.payload_version,
        weights=weights,
        options=options,
        inputs=step.inputs,
        outputs=step.outputs,
        compiled=step.compiled,
        symbols={symbol.name: symbol for symbol in step.symbols}
        | data_sizes.declared(data_sizes.in_shapes(step.inputs)),
    )


def open_step(step: Step, weights: Weights, settings: RunSettings) -> RuntimeAdapter:
    """A new adapter for the step. The caller closes it."""
    return open_delegate(step, delegate_for(step, weights), settings)


def open_delegate(step: Step, delegate: Delegate, settings: RunSettings) -> RuntimeAdapter:
    plugin = discovery.plugin(step.backend)
    with blame(plugin.package, f"loading partition {step.partition}"):
        return plugin.adapter()(delegate, settings)


class _Allocating(RuntimeAdapter):
    """Gives an adapter's `run_into` its outputs, and returns them as `run` would."""

    def __init__(
        self,
        adapter: RuntimeAdapter,
        values: Sequence[Value],
        boundary: Boundary,
        destinations: dict[Value, DeviceBuffer],
    ) -> None:
        self._run_into: Callable[..., object] = adapter.run_into
        self._boundary, self._destinations = boundary, destinations
        self._types = [(value, storage_dtype(value.dtype)) for value in values]
        self.has_full_range = adapter.has_full_range

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
        shapes: Any = self._boundary.shapes(sizes)
        destinations = self._destinations
        outputs = tuple(
            destinations.pop(value) if value in destinations else np.empty(shape, dtype)
            for (value, dtype), shape in zip(self._types, shapes, strict=True)
        )
        returned = self._run_into(inputs, outputs, sizes)
        if returned is not None and _has_other_arrays(returned, outputs):
            raise TypeError("run_into must write its results into `outputs`, not return new arrays")
        return outputs


def _has_other_arrays(returned: Any, outputs: Sequence[Any]) -> bool:
    """Whether `run_into` returned its results as `run` does, which leaves `outputs` unwritten."""
    items = returned if isinstance(returned, list | tuple) else [returned]
    arrays = [item for item in items if isinstance(item, np.ndarray) and item.size]
    given = [output for output in outputs if isinstance(output, np.ndarray)]
    return bool(arrays) and not any(np.may_share_memory(a, b) for a in arrays for b in given)


class StepRunner:
    """Calls an adapter, and checks what it returns. `destinations` is a `DeviceState`'s."""

    def __init__(
        self,
        step: Step,
        adapter: RuntimeAdapter,
        destinations: dict[Value, DeviceBuffer] | None = None,
    ) -> None:
        plugin = discovery.plugin(step.backend)
        self._step = step
        self._package = package = plugin.package
        writes_into = overrides(adapter, "run_into")
        self._outputs = Boundary(
            step.outputs,
            lambda problem: PluginError(
                f"{package} returned {problem} from partition {step.partition}. Either that "
                "plugin has a fault, or the program's file was edited"
            ),
            passes=(DeviceBuffer,) if writes_into else (),
        )
        if writes_into:
            destinations = {} if destinations is None else destinations
            adapter = _Allocating(adapter, step.outputs, self._outputs, destinations)
        self._adapter = checked(step, adapter)
        # A vendor's engine never gets an empty batch. Statically empty tensors are refused earlier.
        self._may_be_empty = (
            plugin.is_vendor
            and bool(step.outputs)
            and all(value.is_dynamic for value in step.outputs)
        )

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        try:
            if self._may_be_empty and all(0 in shape for shape in self._outputs.shapes(sizes)):
                return [empty(value, sizes) for value in self._step.outputs]
            outputs = self._adapter.run(inputs, sizes)
        except (Exception, SystemExit):
            with blame(self._package, f"running partition {self._step.partition}"):
                raise
        return self._outputs.check(outputs, sizes)
